libhalite_deps = [
  dependency('threads'),
  dependency('liblz4'),
  dependency('liburing'),
  dependency('libxxhash'),
  dependency('libzstd'),
  dependency('nettle'),
  dependency('zlib'),
]

# A folder includes only those before it; scripts/check-layout holds the code to that.
libhalite_sources = []
subdir('base')
subdir('guest')
subdir('format')
subdir('host')
subdir('write')
subdir('read')
subdir('capture')

libhalite = static_library(
  'halite',
  libhalite_sources,
  include_directories: root_include,
  dependencies: libhalite_deps,
  # Installing it makes meson write a whole archive, which QEMU's build needs, not a thin one.
  install: true,
  install_tag: 'devel',
)
libhalite_dep = declare_dependency(
  link_with: libhalite,
  include_directories: root_include,
  dependencies: libhalite_deps,
)

subdir('convert')
subdir('store')
subdir('cli')
