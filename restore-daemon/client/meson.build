librestore_sources += files(
  'client.c',
  'restore.c',
)
