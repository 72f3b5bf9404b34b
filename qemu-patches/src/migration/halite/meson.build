system_ss.add(when: halite, if_true: files(
  'collapse.c',
  'devices.c',
  'eager.c',
  'incoming.c',
  'lazy.c',
  'object.c',
  'outgoing.c',
  'qmp.c',
  'save.c',
))
specific_ss.add(when: ['CONFIG_SYSTEM_ONLY', halite],
                if_true: files('cpu.c', 'guest.c'))
