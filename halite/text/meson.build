libmanage_sources += files(
  'json-file.c',
  'json.c',
  'sizes.c',
  'times.c',
)
