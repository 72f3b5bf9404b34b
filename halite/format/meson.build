libhalite_sources += files(
  'block.c',
  'codec.c',
  'extent-map.c',
  'block-refs.c',
  'metadata.c',
  'record.c',
  'ticket.c',
  'unpack.c',
)
