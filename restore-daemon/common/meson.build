librestore_sources += files(
  'protocol.c',
  'share.c',
)
