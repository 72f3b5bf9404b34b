libhalite_sources += files(
  'aside.c',
  'freeze.c',
  'packed-ram.c',
  'parent.c',
  'save.c',
)
