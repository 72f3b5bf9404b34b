libmanage_sources += files(
  'chain.c',
  'check.c',
  'digest.c',
  'layer-file.c',
  'model.c',
  'nbd.c',
  'overlay.c',
  'qemu-img.c',
  'raw-file.c',
  'scrub.c',
  'stamp.c',
  'stub.c',
)
