cli_sources += files(
  'arrival.c',
  'departure.c',
  'pull.c',
  'push.c',
  'relocation.c',
  'ties.c',
)
