libmanage_sources += files(
  'delete.c',
  'list.c',
)
