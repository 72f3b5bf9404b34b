halited = executable(
  'halited',
  files(
    'uffd-holder.c',
    'open-blocker.c',
    'listener.c',
    'log.c',
    'main.c',
    'sandbox.c',
    'supervisor.c',
    'template.c',
    'template-lookup.c',
    'worker.c',
  ),
  dependencies: [librestore_dep, dependency('libseccomp')],
  install: true,
)
