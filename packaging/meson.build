prefix = get_option('prefix')
datadir = prefix / get_option('datadir')
bindir = prefix / get_option('bindir')
# QEMU finds its modules from its own place, whatever libdir is.
moduledir = import('fs').parent(bindir) / 'lib/halite'
paths = {'bindir': bindir, 'datadir': datadir, 'moduledir': moduledir}
# systemd looks here under both /usr and /usr/local, whatever libdir is.
unitdir = prefix / 'lib/systemd/system'

foreach template, place : {
  'apparmor/halite-libvirtd.in': [datadir / 'halite/apparmor', 'rw-r--r--'],
  'apparmor/halite-qemu.in': [datadir / 'halite/apparmor', 'rw-r--r--'],
  'halite-setup.in': [get_option('sbindir'), 'rwxr-xr-x'],
  'systemd/halite-checkpoint@.service.in': [unitdir, 'rw-r--r--'],
  'systemd/halite-serve.service.in': [unitdir, 'rw-r--r--'],
  'systemd/halited.service.in': [unitdir, 'rw-r--r--'],
}
  configure_file(
    input: template,
    output: '@BASENAME@',
    configuration: paths,
    install_dir: place[0],
    install_mode: place[1],
    install_tag: 'runtime',
  )
endforeach

install_data(
  'systemd/halite-checkpoint@.timer',
  'systemd/halite-serve.socket',
  'systemd/halited.socket',
  install_dir: unitdir,
  install_tag: 'runtime',
)
install_data(
  'completion.bash',
  rename: 'halite',
  install_dir: datadir / 'bash-completion/completions',
  install_tag: 'runtime',
)

install_data(
  'keep-modules',
  install_dir: moduledir,
  install_mode: 'rwxr-xr-x',
  install_tag: 'runtime',
)
meson.add_install_script(
  'install-qemu',
  meson.project_build_root(),
  bindir,
  moduledir,
  install_tag: 'runtime',
)
