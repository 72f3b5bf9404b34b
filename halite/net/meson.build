libmanage_sources += files('address.c', 'bridge.c', 'packet.c', 'reservation.c', 'stand-in.c')
