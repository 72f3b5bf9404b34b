libhalite_sources += files(
  'machine.c',
  'memory.c',
  'pagewalk.c',
  'trace-file.c',
  'trace.c',
)
