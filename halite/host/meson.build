libhalite_sources += files(
  'collapse.c',
  'control.c',
  'guard.c',
  'lease.c',
  'numa.c',
  'pagemap.c',
  'populated.c',
  'ram.c',
  'uffd.c',
)
