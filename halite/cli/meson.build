cli_common_sources = files('cli.c', 'json.c')
cli_sources = files('main.c')
cli_deps = [libhalite_dep, dependency('json-c')]

subdir('image')
subdir('domain')
subdir('history')
subdir('clone')
subdir('transfer')

halite_cli = executable('halite', cli_sources, dependencies: cli_deps, install: true)
