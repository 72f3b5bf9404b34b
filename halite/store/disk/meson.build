libstore_sources += files('digest.c', 'view.c')
libstore_deps += dependency('libnbd', include_type: 'system')
