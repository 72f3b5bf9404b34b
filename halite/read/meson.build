libhalite_sources += files(
  'ancestors.c',
  'fd-server.c',
  'load.c',
  'lookup.c',
  'queue-threads.c',
  'queue-uring.c',
  'queue.c',
  'reader.c',
  'retry.c',
  'source-peer.c',
  'source.c',
  'verify.c',
)
