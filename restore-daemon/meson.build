librestore_deps = [libhalite_dep, dependency('liburing')]

librestore = static_library(
  'halite-restore',
  files(
    'client.c',
    'engine.c',
    'faults.c',
    'fetch.c',
    'lease.c',
    'pool.c',
    'protocol.c',
    'restore.c',
    'shelf.c',
    'source-threads.c',
    'source-uring.c',
    'source.c',
  ),
  dependencies: librestore_deps,
  # As for libhalite.
  install: true,
  install_tag: 'devel',
)
librestore_dep = declare_dependency(link_with: librestore, dependencies: librestore_deps)

subdir('halited')
