halite-recover(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-recover - finish a restore from another copy of its image

# SYNOPSIS

*halite recover* [_OPTIONS_] _DOMAIN_ _FILE_|_URL_/_DOMAIN_@_NAME_

# DESCRIPTION

A guest whose image cannot be read in mid-restore waits for the memory that it
lacks, and goes on by itself once storage is back. If storage will not be back,
this command gives the guest the rest of its memory from _FILE_, and returns when
the guest has it all.

_FILE_ must be a copy of the very image that the guest was restored from. It may
be compressed, or *-* for standard input. It is checked in full first. QEMU needs
no access to it. If the command is interrupted, the restore goes back to the first
image.

The command does not use QEMU's monitor, which may be waiting for memory too. Run
it on the domain's host, as root; for qemu:///session, with *--pid*.

The copy may also be a checkpoint that has been pushed. That is checked as it is read.
If a restore from a bucket has stopped fetching, or its credentials have expired, give the
same _URL_ again.

# OPTIONS

*--pid*
	_DOMAIN_ is the process id of a QEMU, and libvirt is not used.

*--json*
	Print an object with QEMU's *pid*, and *file*.

*--key-file* _FILE_
	The key that the checkpoints at _URL_ are encrypted with. See *halite-push*(1).

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# SEE ALSO

*halite*(1), *halite-status*(1)
