# Other programs' formats. A library apart, so that QEMU links none of it.
libconvert_deps = [libhalite_dep, dependency('json-c')]
libconvert = static_library(
  'halite-convert',
  files(
    'device-state.c',
    'export.c',
    'guest.c',
    'import.c',
    'libvirt-file.c',
    'lineage.c',
    'page-store.c',
    'physical-map.c',
    'saved-file.c',
    'spool.c',
    'stream-cursor.c',
    'stream-read.c',
    'trace-merge.c',
  ),
  dependencies: libconvert_deps,
)
libconvert_dep = declare_dependency(link_with: libconvert, dependencies: libconvert_deps)
