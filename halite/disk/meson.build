libmanage_sources += files(
  'copy.c',
  'digest.c',
  'layer-file.c',
  'model.c',
  'scrub.c',
  'stamp.c',
  'view.c',
)
