librestore_sources += files(
  'shared-status.c',
  'client.c',
  'image-lock.c',
  'learning.c',
  'life.c',
  'misses.c',
  'pipe.c',
  'worker-client.c',
  'restore.c',
  'fault-relay.c',
  'template-client.c',
)
