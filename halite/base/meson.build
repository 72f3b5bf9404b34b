libhalite_sources += files(
  'bytes.c',
  'error.c',
  'fds.c',
  'io.c',
  'output.c',
  'team.c',
  'util.c',
  'window.c',
)
