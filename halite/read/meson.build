libhalite_sources += files(
  'load.c',
  'reader.c',
  'source-threads.c',
  'source-uring.c',
  'source.c',
  'verify.c',
)
