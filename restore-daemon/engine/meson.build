librestore_sources += files(
  'engine.c',
  'faults.c',
  'fetch.c',
  'pool.c',
  'shelf.c',
)
