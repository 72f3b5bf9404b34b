libmanage_sources += files('clones.c', 'fetcher.c', 'schedules.c', 'service.c', 'work.c')
