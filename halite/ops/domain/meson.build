libmanage_sources += files(
  'examination.c',
  'findings.c',
)
