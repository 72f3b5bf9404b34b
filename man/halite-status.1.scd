halite-status(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-status - show the progress of saves and restores

# SYNOPSIS

*halite status* [_OPTIONS_] [_DOMAIN_...]

# DESCRIPTION

For each _DOMAIN_, or for all that run with Halite, shows the restore that
started it and its latest save or trace: the state, whether it is lazy and if not
why, the progress, the number of faults and how long they waited.

# OPTIONS

*--json*
	Print an object whose *domains* is a list. Each element has *name*, *uuid*, and
	the members that the QMP command *query-halite* returns, among them *save* and
	*restore*.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# SEE ALSO

*halite*(1), *halite-doctor*(1)
