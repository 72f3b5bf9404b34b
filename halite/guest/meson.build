libhalite_sources += files(
  'machine.c',
  'memory.c',
  'page-set.c',
  'pagewalk.c',
  'trace-aging.c',
  'trace-file.c',
  'trace.c',
)
