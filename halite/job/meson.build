libmanage_sources += files(
  'interrupt.c',
  'lock.c',
  'program.c',
  'progress.c',
  'relay.c',
  'service-socket.c',
  'runner.c',
)
