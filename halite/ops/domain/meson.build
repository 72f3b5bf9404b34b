libmanage_sources += files(
  'doctor.c',
  'enable.c',
  'save.c',
  'status.c',
)
