libmanage_sources += files('clones.c', 'fetcher.c', 'service.c', 'work.c')
