libmanage_sources += files(
  'cleanup.c',
  'disk-source.c',
  'external-users.c',
  'merge.c',
)
