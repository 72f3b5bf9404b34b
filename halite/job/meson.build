libmanage_sources += files(
  'interrupt.c',
  'lock.c',
  'parallel-for.c',
  'program.c',
  'progress.c',
  'relay.c',
  'service-socket.c',
  'runner.c',
)
