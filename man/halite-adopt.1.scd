halite-adopt(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-adopt - bring a checkpoint file into the catalogue

# SYNOPSIS

*halite adopt* [_OPTIONS_] _FILE_

# DESCRIPTION

Checks a file from *halite-checkpoint*(1) and its frozen disks, and copies it into
its domain's catalogue. _FILE_ keeps working, so its disks are never merged or
deleted, unless *--move* is given. Adopt all of a domain's files before you delete
any of them from the catalogue.

# OPTIONS

*--name* _NAME_, *--description* _TEXT_
	As for *halite-checkpoint*(1). The default name is the time of _FILE_.

*--move*
	Remove _FILE_, and give its disks to the catalogue. A copy of _FILE_ stops
	working once they are merged.

*--trust-disks*
	Do not check that the frozen disks are unchanged.

*--json*
	Print an object with *domain*, *uuid*, *name*, *description*, *created*,
	*parent* and *state*.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# SEE ALSO

*halite*(1), *halite-checkpoint*(1), *halite-list*(1)
