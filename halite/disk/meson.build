libmanage_sources += files(
  'chain.c',
  'copy.c',
  'digest.c',
  'layer-file.c',
  'model.c',
  'overlay.c',
  'qemu-img.c',
  'scrub.c',
  'stamp.c',
  'view.c',
)
