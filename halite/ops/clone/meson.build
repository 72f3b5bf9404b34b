libmanage_sources += files(
  'batch.c',
  'clone.c',
  'finish.c',
  'identity.c',
  'start.c',
  'template.c',
)
