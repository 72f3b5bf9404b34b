# The plugin holds only what needs QEMU's internals; libhalite and the restore
# engine do the rest, on threads that never take the BQL.  Its own functions
# need the BQL unless they say otherwise.

assert(have_vhost_user or not halite.found(), 'Halite needs vhost-user')

system_ss.add(when: halite, if_true: files(
  'back-ends.c',
  'checkpoint-file.c',
  'clone.c',
  'collapse.c',
  'daemon.c',
  'devices.c',
  'disk-guard.c',
  'disks.c',
  'eager.c',
  'incoming.c',
  'job.c',
  'lazy.c',
  'libvirt.c',
  'nics.c',
  'object.c',
  'order.c',
  'outgoing.c',
  'prepare.c',
  'qmp.c',
  'restore-info.c',
  'save.c',
  'snapshot.c',
  'vhost-user.c',
))
specific_ss.add(when: ['CONFIG_SYSTEM_ONLY', halite],
                if_true: files('backing.c', 'guest.c', 'obstacles.c', 'vcpu.c'))
block_ss.add(when: halite, if_true: files('lazy-disk.c'))
