halite-wake(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-wake - start a parked domain now

# SYNOPSIS

*halite wake* [_OPTIONS_] _DOMAIN_

# DESCRIPTION

Does what a packet for a parked guest does: checks its managed save, resumes it and sets
its clock. It waits up to two minutes for the host to have the memory. It also resumes a
managed save that *halite-park*(1) has not made, and does nothing for a domain that runs.

Unlike *virsh start*, it never boots a domain. If the managed save is missing or
damaged, the command fails and changes nothing.

A domain with *--after* is parked again once it is idle.

# OPTIONS

*--json*
	Print an object with *domain*, *uuid* and *parking*, as for *halite-park*(1).

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# SEE ALSO

*halite*(1), *halite-park*(1), *halite-status*(1)
