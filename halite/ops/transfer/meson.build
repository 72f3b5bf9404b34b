libmanage_sources += files(
  'delete.c',
  'fetcher.c',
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
