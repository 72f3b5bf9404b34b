libhalite_sources += files(
  'bytes.c',
  'error.c',
  'fds.c',
  'io.c',
  'output.c',
  'threads.c',
  'util.c',
  'window.c',
)
