libhalite_sources += files(
  'aside.c',
  'freeze.c',
  'save.c',
)
