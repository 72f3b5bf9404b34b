libstore_sources += files(
  'cache.c',
  'chunks.c',
  'crew.c',
  'directory.c',
  'encryption.c',
  'keys.c',
  'locks.c',
  'manifest.c',
  'mirror.c',
  'objects.c',
  'references.c',
  'remote-image.c',
  'remote.c',
  'remote-kind.c',
  'sweep.c',
)
libstore_deps += [
  dependency('libsodium', include_type: 'system'),
  dependency('nettle', include_type: 'system'),
]
