libmanage_sources += files(
  'old-state.c',
  'restore.c',
  'source.c',
)
