halited = executable(
  'halited',
  files(
    'custodian.c',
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
