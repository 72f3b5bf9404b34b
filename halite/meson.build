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
    'appender.c',
    'aside.c',
    'batch.c',
    'block.c',
    'bytes.c',
    'codec.c',
    'duplicates.c',
    'error.c',
    'freeze.c',
    'io.c',
    'libvirt-file.c',
    'load.c',
    'machine.c',
    'memory.c',
    'metadata.c',
    'pack.c',
    'pagewalk.c',
    'plan.c',
    'ram.c',
    'reader.c',
    'record.c',
    'save.c',
    'team.c',
    'trace-file.c',
    'trace.c',
    'uffd.c',
    'util.c',
    'verify.c',
    'window.c',
    'writer.c',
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
