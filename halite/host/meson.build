libhalite_sources += files(
  'collapse.c',
  'control.c',
  'guard.c',
  'huge.c',
  'lease.c',
  'mover.c',
  'numa.c',
  'pagemap.c',
  'populated.c',
  'ram.c',
  'uffd.c',
)
