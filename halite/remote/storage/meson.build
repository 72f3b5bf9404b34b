libmanage_sources += files(
  'bandwidth.c',
  'directory.c',
  'remote-kind.c',
  'remote.c',
  's3-bucket.c',
  's3-credentials.c',
  's3-profile.c',
  's3-reply.c',
  's3-request.c',
  's3-settings.c',
  's3-signature.c',
  's3-upload.c',
)
