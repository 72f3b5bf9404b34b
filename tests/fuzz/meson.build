# Each target is a libFuzzer program when scripts/fuzz configures the build. Otherwise it is a test
# that replays the seeds, and the inputs under findings/ that once broke something.
is_fuzzing = '-fsanitize=fuzzer-no-link' in get_option('c_args')

fuzz_targets = {
  'catalogue': [],
  'chunk-map': 'golden-remote.c',
  'image': survey_sources,
  'libvirt-header': [],
  'manifest': 'golden-remote.c',
  'packet': [],
  'pagewalk': [],
  'protocol': [],
  'qcow2': [],
  'qemu-stream': [],
  'read-order': 'golden-remote.c',
  'remote-index': 'golden-remote.c',
  's3-reply': [],
  'trace-file': [],
}

seeds = custom_target(
  'seeds',
  output: 'seeds',
  command: [find_program('seeds.py'), halite_cli, '@OUTPUT@'],
  env: {'PYTHONPATH': meson.project_source_root()},
  depend_files: meson.project_source_root() / 'workloads/qemu_stream.py',
)

foreach name, sources : fuzz_targets
  program = executable(
    'fuzz-' + name,
    ['fuzz-' + name + '.c', sources, is_fuzzing ? [] : 'replay.c'],
    c_args: '-DGOLDEN_DIR="@0@"'.format(meson.project_source_root() / 'tests/golden'),
    dependencies: [libmanage_dep, librestore_dep],
    link_args: is_fuzzing ? '-fsanitize=fuzzer' : [],
    build_by_default: false,
  )
  if not is_fuzzing
    test(
      'fuzz-' + name,
      program,
      args: [seeds.full_path() / name, meson.current_source_dir() / 'findings' / name],
      depends: seeds,
      suite: 'unit',
      timeout: 120,
    )
  endif
endforeach
