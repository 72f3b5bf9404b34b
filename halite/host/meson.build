libhalite_sources += files(
  'collapse.c',
  'control.c',
  'guard.c',
  'huge.c',
  'lease.c',
  'memfile.c',
  'mover.c',
  'numa.c',
  'pagemap.c',
  'populated.c',
  'ram.c',
  'uffd.c',
)
