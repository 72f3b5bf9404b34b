# The tests of incremental images link these too.
lineage_sources = files('libvirt-file.c', 'lineage.c')
libmanage_sources += lineage_sources + files(
  'device-state.c',
  'export.c',
  'import.c',
  'page-store.c',
  'physical-map.c',
  'saved-file.c',
  'spool.c',
  'stream-read.c',
  'trace-merge.c',
)
