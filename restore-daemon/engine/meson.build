librestore_sources += files(
  'blocks.c',
  'dispatch.c',
  'engine.c',
  'failure.c',
  'faults.c',
  'fetch.c',
  'frames.c',
  'hugetlb.c',
  'pace.c',
  'parcel.c',
  'pool.c',
  'stage.c',
)
