libhalite_sources += files(
  'appender.c',
  'batch.c',
  'duplicates.c',
  'layout.c',
  'pack.c',
  'plan.c',
  'writer.c',
)
