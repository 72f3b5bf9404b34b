project(
  'halite',
  'c',
  version: '0.1.0',
  license: 'LGPL-2.1-or-later',
  meson_version: '>=1.0.0',
  default_options: ['c_std=c11', 'warning_level=2', 'buildtype=debugoptimized'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-DHALITE_VERSION="@0@"'.format(meson.project_version()),
  cc.get_supported_arguments(
    '-Wshadow',
    '-Wformat=2',
    '-Wmissing-prototypes',
    '-Wstrict-prototypes',
    '-Wvla',
    '-fstack-protector-strong',
  ),
  language: 'c',
)
root_include = include_directories('.')

subdir('halite')
subdir('restore-daemon')
subdir('halite/cli')
subdir('man')
subdir('packaging')
subdir('tests')
