libmanage_sources += files(
  'clone-list.c',
  'cookie.c',
  'digests.c',
  'frozen.c',
  'history.c',
  'media.c',
  'open.c',
  'presence.c',
  'recorded.c',
  'recovery.c',
  'report.c',
  'saved.c',
)
