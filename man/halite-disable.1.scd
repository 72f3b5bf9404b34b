halite-disable(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-disable - put a domain's definition back as it was

# SYNOPSIS

*halite disable* [_OPTIONS_] _DOMAIN_

# DESCRIPTION

Undoes *halite-enable*(1), from the domain's next boot. Other changes made since,
including a different emulator, stay.

A save file names its own emulator, so files saved with Halite still restore for
as long as Halite is installed.

# OPTIONS

*--json*
	Print the same object as *halite-enable*(1).

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# SEE ALSO

*halite*(1), *halite-enable*(1), *halite-convert*(1)
