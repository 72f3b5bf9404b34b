libmanage_sources += files(
  'batch.c',
  'finish.c',
  'identity.c',
  'start.c',
  'template.c',
)
