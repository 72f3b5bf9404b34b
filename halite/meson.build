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
subdir('read')
subdir('write')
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

# The management code. A library apart, so that QEMU links none of it.
libmanage_sources = []
subdir('text')
subdir('job')
subdir('net')
subdir('convert')
subdir('disk')
subdir('catalogue')
subdir('remote/storage')
subdir('remote')
subdir('virt')
subdir('ops')
subdir('service')

glib_dep = dependency('glib-2.0', include_type: 'system')
libmanage_deps = [libhalite_dep, glib_dep, dependency('json-c')]
libmanage_deps += dependency('libcurl', version: '>=7.88', include_type: 'system')
foreach name : ['libnbd', 'libnl-3.0', 'libseccomp', 'libsodium', 'libvirt', 'libvirt-qemu', 'libxml-2.0']
  libmanage_deps += dependency(name, include_type: 'system')
endforeach
libmanage = static_library('halite-manage', libmanage_sources, dependencies: libmanage_deps)
libmanage_dep = declare_dependency(link_with: libmanage, dependencies: libmanage_deps)

# nbdkit unloads its plugin while our threads run.
shared_module(
  'nbdkit-halite-plugin',
  'service/nbdkit-plugin.c',
  name_prefix: '',
  dependencies: [libmanage_dep, dependency('nbdkit').partial_dependency(compile_args: true)],
  link_args: ['-Wl,--exclude-libs,ALL', '-Wl,-z,nodelete'],
  install: true,
  install_dir: import('fs').parent(get_option('prefix') / get_option('bindir')) / 'lib/halite',
  install_tag: 'runtime',
)
