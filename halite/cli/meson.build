cli_sources = files('cli.c', 'main.c')
cli_deps = [libhalite_dep, dependency('json-c')]

# On images.
cli_sources += files(
  'convert.c',
  'image-file.c',
  'inspect.c',
  'json-output.c',
  'progress-bar.c',
  'sizes.c',
  'survey.c',
  'survey-json.c',
  'survey-map.c',
  'survey-text.c',
  'verify.c',
)
cli_deps += libconvert_dep

# On libvirt domains.
subdir('domain')

halite_cli = executable('halite', cli_sources, dependencies: cli_deps, install: true)
