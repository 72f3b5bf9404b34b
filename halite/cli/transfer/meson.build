cli_sources += files(
  'arrival.c',
  'departure.c',
  'fetcher.c',
  'images.c',
  'inventory.c',
  'pull.c',
  'push.c',
  'relocation.c',
  'removal.c',
  'site.c',
  'summons.c',
  'ties.c',
)
