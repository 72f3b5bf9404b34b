libhalite_sources += files(
  'block.c',
  'codec.c',
  'metadata.c',
  'record.c',
  'unpack.c',
)
