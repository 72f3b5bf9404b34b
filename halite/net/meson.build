libmanage_sources += files('address.c', 'bridge.c', 'packet.c', 'stand-in.c')
