libmanage_sources += files(
  'doctor-domain.c',
  'doctor.c',
  'enable.c',
  'findings.c',
  'save.c',
  'status.c',
)
