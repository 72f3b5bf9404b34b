system_ss.add(when: halite, if_true: files('object.c'))
