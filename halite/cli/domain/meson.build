cli_sources += files(
  'checkpoint.c',
  'cookie.c',
  'definition.c',
  'destination.c',
  'disks.c',
  'doctor.c',
  'enable.c',
  'interrupt.c',
  'monitor.c',
  'options.c',
  'relay.c',
  'restore.c',
  'save.c',
  'status.c',
  'suitability.c',
  'trace.c',
  'virt.c',
  'xml.c',
)
foreach name : ['glib-2.0', 'libvirt', 'libvirt-qemu', 'libxml-2.0']
  cli_deps += dependency(name, include_type: 'system')
endforeach
