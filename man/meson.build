scdoc = find_program('scdoc', native: true)

pages = [
  'halite.1',
  'halited.8',
  'halite-setup.8',
  'halite-s3.7',
  'halite-adopt.1',
  'halite-checkpoint.1',
  'halite-clone.1',
  'halite-convert.1',
  'halite-delete.1',
  'halite-disable.1',
  'halite-doctor.1',
  'halite-enable.1',
  'halite-export-disk.1',
  'halite-inspect.1',
  'halite-list.1',
  'halite-park.1',
  'halite-prune.1',
  'halite-pull.1',
  'halite-push.1',
  'halite-recover.1',
  'halite-rename.1',
  'halite-restore.1',
  'halite-save.1',
  'halite-schedule.1',
  'halite-serve.1',
  'halite-status.1',
  'halite-trace.1',
  'halite-verify.1',
  'halite-wake.1',
]

foreach page : pages
  custom_target(
    page,
    input: page + '.scd',
    output: page,
    command: scdoc,
    feed: true,
    capture: true,
    install: true,
    install_dir: get_option('mandir') / 'man' + page.split('.')[-1],
    install_tag: 'man',
  )
endforeach
