libstore_sources += files(
  'chunks.c',
  'directory.c',
  'manifest.c',
  'objects.c',
  'references.c',
  'remote.c',
)
libstore_deps += dependency('nettle', include_type: 'system')
