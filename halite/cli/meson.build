cli_sources = files('main.c')
cli_deps = [libhalite_dep, dependency('json-c')]

# On images.
# The fuzzers link these too.
survey_sources = files(
  'cli.c',
  'image-file.c',
  'json-output.c',
  'progress-bar.c',
  'sizes.c',
  'survey.c',
  'survey-json.c',
  'survey-map.c',
  'survey-text.c',
)
cli_sources += survey_sources + files('convert.c', 'convert-xml.c', 'inspect.c', 'verify.c')
cli_deps += libconvert_dep

# On libvirt domains.
subdir('domain')

halite_cli = executable('halite', cli_sources, dependencies: cli_deps, install: true)
