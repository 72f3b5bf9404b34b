criterion = dependency('criterion', required: false, disabler: true)

# One program for each module, named test-MODULE.c.
unit_tests = [
]

foreach name : unit_tests
  program = executable(
    'test-' + name,
    'test-' + name + '.c',
    dependencies: [libhalite_dep, criterion],
    build_by_default: false,
  )
  test(name, program, suite: 'unit', timeout: 300)
endforeach

# Those linked with libconvert too, and their other sources.
convert_tests = {
  'libvirt-file': [],
  'pagewalk': [],
  'sizes': files('../../halite/cli/sizes.c'),
  'trace-file': [],
}

foreach name, sources : convert_tests
  program = executable(
    'test-' + name,
    ['test-' + name + '.c', sources],
    dependencies: [libconvert_dep, criterion],
    build_by_default: false,
  )
  test(name, program, suite: 'unit', timeout: 300)
endforeach
