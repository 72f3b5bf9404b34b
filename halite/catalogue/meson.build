libmanage_sources += files(
  'catalogue.c',
  'entries.c',
  'image-file.c',
  'overlays.c',
  'record.c',
  'retention.c',
  'suspects.c',
)
