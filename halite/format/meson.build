libhalite_sources += files(
  'block.c',
  'codec.c',
  'holding.c',
  'loans.c',
  'metadata.c',
  'record.c',
  'ticket.c',
  'unpack.c',
)
