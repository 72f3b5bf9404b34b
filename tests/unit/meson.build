criterion = dependency('criterion', required: false, disabler: true)

is_tsan = get_option('b_sanitize') == 'thread'
if is_tsan
  criterion = declare_dependency(
    sources: files('tsan/runner.c'),
    include_directories: [root_include, include_directories('tsan')],
  )
endif

test_guest = static_library(
  'test-guest',
  'fixture.c',
  dependencies: [librestore_dep, criterion],
  build_by_default: false,
)

# One program for each module, in the module's folder, and whether it is for ThreadSanitizer too.
core_tests = {
  'format/test-damage': false,
  'engine/test-engine': true,
  'engine/test-packed': true,
  'engine/test-stage': false,
  'format/test-format': true,
  'base/test-io': false,
  'host/test-marks': false,
  'host/test-idle-time': false,
  'host/test-mover': false,
  'host/test-template': false,
  'read/test-fd-server': false,
  'read/test-queue': true,
  'read/test-source-peer': true,
  'client/test-restore': true,
  'client/test-packed-save': true,
  'capture/test-save': true,
  'write/test-similar': true,
  'write/test-incremental': true,
}

with_ancestors = ['client/test-packed-save', 'write/test-incremental']

foreach name, threaded : core_tests
  program = executable(
    name.split('/')[1],
    [name + '.c', name in with_ancestors ? lineage_sources : []],
    c_args: '-DGOLDEN_DIR="@0@"'.format(meson.project_source_root() / 'tests/golden'),
    link_with: test_guest,
    dependencies: [librestore_dep, glib_dep, criterion],
    build_by_default: false,
  )
  if threaded or not is_tsan
    test(name, program, suite: threaded ? ['unit', 'threads'] : 'unit', timeout: 300)
  endif
endforeach
if is_tsan
  subdir_done()
endif

# Those linked with the management code. Some run QEMU's tools on disk images.
foreach name : [
  'catalogue/test-catalogue',
  'convert/test-libvirt-file',
  'disk/test-digest',
  'disk/test-stub',
  'guest/test-page-set',
  'guest/test-pagewalk',
  'guest/test-trace-aging',
  'guest/test-trace-file',
  'net/test-stand-in',
  'remote/test-s3-credentials',
  'remote/test-s3-settings',
  'remote/test-transfer',
  'schedule/test-schedule',
  'text/test-sizes',
  'text/test-times',
]
  program = executable(
    name.split('/')[1],
    name + '.c',
    c_args: '-DGOLDEN_DIR="@0@"'.format(meson.project_source_root() / 'tests/golden'),
    dependencies: [libmanage_dep, criterion],
    build_by_default: false,
  )
  test(name, program, suite: 'unit', timeout: 300)
endforeach
