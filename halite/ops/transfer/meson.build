libmanage_sources += files(
  'delete.c',
  'fetch-job.c',
  'images.c',
  'inventory.c',
  'location.c',
  'operand.c',
  'pull.c',
  'pulled-media.c',
  'push.c',
  'relocation.c',
  'remote-memory.c',
  'restore.c',
)
