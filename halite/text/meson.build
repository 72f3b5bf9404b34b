libmanage_sources += files(
  'json.c',
  'sizes.c',
)
