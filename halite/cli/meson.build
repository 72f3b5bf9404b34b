# The fuzzers link these too.
survey_sources = files(
  'print.c',
  'progress-bar.c',
  'survey-map.c',
  'survey-print.c',
)
cli_sources = survey_sources + files(
  'adopt.c',
  'checkpoint.c',
  'clone.c',
  'command.c',
  'convert.c',
  'delete.c',
  'doctor.c',
  'enable.c',
  'export-disk.c',
  'inspect.c',
  'list.c',
  'main.c',
  'park.c',
  'prometheus.c',
  'pull.c',
  'push.c',
  'recover.c',
  'rename.c',
  'restore.c',
  'save.c',
  'schedule.c',
  'serve.c',
  'status.c',
  'verify.c',
)

halite_cli = executable('halite', cli_sources, dependencies: [libmanage_dep, librestore_dep], install: true)
