halite-pull(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-pull - bring pushed checkpoints into this host's catalogue

# SYNOPSIS

*halite pull* [_OPTIONS_] _URL_ [_DOMAIN_[@_NAME_]]

# DESCRIPTION

Fetches the checkpoints that *halite-push*(1) has put in _URL_: all of them,
those of one domain, or one. Only what this host lacks is fetched, and every byte
is checked. Each checkpoint appears whole or not at all, and one that fails does
not stop the others.

No domain is defined or changed. *halite restore* _DOMAIN_@_NAME_ then does that,
with this host's paths and its QEMU. Networks and bridges keep their names, and
must exist here.

What is pulled is not trusted. If its definition would give the guest anything
else of this host, such as a file, a device or an argument for QEMU, that is shown
and the checkpoint is refused. The files and sockets of its consoles are moved into
the catalogue's directory.

# OPTIONS

*--disk-dir* _DIR_
	Where disks go. The default is in the catalogue.

*--trust-definition*
	Accept such a definition, which is to trust its author as root. Consoles stay
	where they were if this host has their directories.

*--json*
	Print an object whose *checkpoints* lists those that are now here. Each has
	*domain*, *uuid*, *name*, *description*, *created*, *parent*, *state*, *is\_new*,
	*fetched\_bytes* and *notes*.

*--key-file* _FILE_
	The key that the checkpoints at _URL_ are encrypted with. See *halite-push*(1).

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# SEE ALSO

*halite*(1), *halite-push*(1), *halite-restore*(1), _docs/transfer.md_
