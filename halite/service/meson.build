libmanage_sources += files(
  'clones.c',
  'fetcher.c',
  'guest.c',
  'memory-queue.c',
  'park.c',
  'parking.c',
  'ports.c',
  'schedules.c',
  'service.c',
  'stand-ins.c',
  'wake.c',
  'work.c',
)
