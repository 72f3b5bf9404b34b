libhalite_sources += files(
  'appender.c',
  'batch.c',
  'block-reuse.c',
  'borrow.c',
  'compare.c',
  'duplicates.c',
  'hashes.c',
  'layout.c',
  'pack.c',
  'plan.c',
  'similar.c',
  'writer.c',
)
