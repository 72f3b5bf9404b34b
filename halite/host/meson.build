libhalite_sources += files(
  'collapse.c',
  'lease.c',
  'pagemap.c',
  'populated.c',
  'ram.c',
  'uffd.c',
)
