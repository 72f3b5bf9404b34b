halite-trace(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-trace - record a running domain's accesses for its next save

# SYNOPSIS

*halite trace* [_OPTIONS_] _DOMAIN_

# DESCRIPTION

Records the order in which the guest touches its memory. QEMU keeps the trace,
and the next *virsh save* or *virsh managedsave* lays the image out in that
order. Trace while the guest does the work that it will do after the restore.

The guest runs on, but its first access to each part of memory is slower.

# OPTIONS

*--trace-ms* _N_
	How long to record, in milliseconds. The default is 2000.

*--wait*
	Return only when the guest has its huge pages back.

*--json*
	Print an object with *domain*, *uuid* and *traced\_bytes*.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# SEE ALSO

*halite*(1), *halite-save*(1)
