halite-rename(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-rename - give a checkpoint another name

# SYNOPSIS

*halite rename* [_OPTIONS_] _DOMAIN_@_NAME_ _NEW-NAME_

# DESCRIPTION

Renames a checkpoint in the catalogue. No file is copied, and its clones run on.
_NEW-NAME_ follows the rules in *halite-checkpoint*(1), and may start with _DOMAIN_@.

A remote keeps the name that the checkpoint was pushed under. The next push
adds the new name there and reuses the data; *halite-delete*(1) removes the old one.

# OPTIONS

*--force*
	Replace the checkpoint that has _NEW-NAME_, in one step. That one is deleted as by
	*halite delete --force*, so its files stay until its last clone is gone.

*--json*
	Print an object with *domain*, *uuid*, *name*, *description*, *created*,
	*parent*, *state*, *old\_name* and *replaced*.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# SEE ALSO

*halite*(1), *halite-clone*(1), *halite-delete*(1), *halite-list*(1)
