librestore_sources += files(
  'protocol.c',
)
