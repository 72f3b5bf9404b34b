halited = executable(
  'halited',
  files(
    'keeper.c',
    'listener.c',
    'log.c',
    'main.c',
    'sandbox.c',
    'supervisor.c',
    'template.c',
    'usher.c',
    'worker.c',
  ),
  dependencies: [librestore_dep, dependency('libseccomp')],
  install: true,
)
