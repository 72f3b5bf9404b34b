libmanage_sources += files(
  'capture.c',
  'destination.c',
  'increment.c',
  'take.c',
)
