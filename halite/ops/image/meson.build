libmanage_sources += files(
  'convert.c',
  'describe.c',
  'survey.c',
  'verify.c',
)
