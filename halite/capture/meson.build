libhalite_sources += files(
  'aside.c',
  'freeze.c',
  'parent.c',
  'save.c',
)
