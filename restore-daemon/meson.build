librestore_sources = []
subdir('common')
subdir('engine')
subdir('client')

librestore = static_library(
  'halite-restore',
  librestore_sources,
  dependencies: libhalite_dep,
  # As for libhalite.
  install: true,
  install_tag: 'devel',
)
librestore_dep = declare_dependency(link_with: librestore, dependencies: libhalite_dep)

subdir('halited')
