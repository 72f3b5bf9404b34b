libmanage_sources += files(
  'convert-xml.c',
  'survey.c',
)
