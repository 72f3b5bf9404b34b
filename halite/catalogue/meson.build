libmanage_sources += files(
  'catalogue.c',
  'entries.c',
  'graph.c',
  'image-file.c',
  'integrity.c',
  'last-push.c',
  'memory.c',
  'overlays.c',
  'read-only.c',
  'record.c',
  'retention.c',
  'suspects.c',
)
