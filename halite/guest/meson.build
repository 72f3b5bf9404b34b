libhalite_sources += files(
  'machine.c',
  'memory.c',
  'page-set.c',
  'pagewalk.c',
  'trace-file.c',
  'trace.c',
)
