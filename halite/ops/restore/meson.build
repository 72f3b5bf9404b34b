libmanage_sources += files(
  'last-state.c',
  'return.c',
  'revert.c',
)
