cli_sources += files(
  'agent.c',
  'batch.c',
  'clone.c',
  'finish.c',
  'footprint.c',
  'identity.c',
  'ledger.c',
  'mark.c',
  'nics.c',
  'start.c',
  'template.c',
  'watch.c',
)
