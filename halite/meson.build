libhalite_deps = [
  dependency('threads'),
  dependency('liblz4'),
  dependency('libxxhash'),
  dependency('libzstd'),
  dependency('zlib'),
]

libhalite = static_library(
  'halite',
  files(
    'bytes.c',
    'error.c',
    'io.c',
    'libvirt-file.c',
    'machine.c',
    'memory.c',
    'pagewalk.c',
    'trace-file.c',
    'trace.c',
    'util.c',
  ),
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
subdir('cli')
