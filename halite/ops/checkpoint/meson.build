libmanage_sources += files(
  'adopt.c',
  'capture.c',
  'checkpoint.c',
  'destination.c',
  'incremental.c',
)
