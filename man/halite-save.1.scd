halite-save(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-save - trace a domain, then save and stop it

# SYNOPSIS

*halite save* [_OPTIONS_] _DOMAIN_ _FILE_

# DESCRIPTION

Traces the guest as *halite-trace*(1) does, then has libvirt save it as *virsh
save* does. The domain stops, and its disks must stay as they are until it is
restored. Halite remembers this, also after *virsh save*: its commands leave the disks
alone until a guest has run on them, unless you give *--force*.

A domain that is paused or cannot be traced is saved without a trace.

A domain that libvirt could not save, or restore afterwards, is refused.
If the save fails or is interrupted, the domain runs on.

# OPTIONS

*--trace-ms* _N_
	How long to trace, in milliseconds; 0 for no trace. The default is 2000.

*--force*
	Replace _FILE_. The old file stays until the new one is complete.

*--json*
	Print an object with *domain*, *uuid*, *file* and *size\_bytes*.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# SEE ALSO

*halite*(1), *halite-restore*(1), *halite-checkpoint*(1)
