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
not stop the others. An interrupted pull keeps the checkpoints and media that are
complete, and starts the rest again.

If an earlier checkpoint's disk is here, the command reads all of that disk, fetches the
4 MiB chunks that differ from it, and stores only the differences, in an overlay. It also
reads the media that it reuses. It builds on no disk or memory that is known to be damaged.

A checkpoint that this host has already is fetched again if a file of it is missing, a disk has
been changed, or it has failed *halite-verify*(1). The new copy is called pulled-_NAME_, and the old one stays
until you delete it. *halite restore* and *halite clone* of a _URL_ do the same.

A disk that *halite-serve*(1) is still fetching for a guest is waited for. If that fetch is
failing, it is first given this _URL_ and these credentials, provided that the disk is there.
Where this host cannot put a hold, which keeps a delete from removing the disk, the fetch moves
only if the disk's checkpoint is among those pulled. The first remote keeps its hold; see
*--release-hold* in *halite-prune*(1).

No domain is defined or changed. *halite restore* _DOMAIN_@_NAME_ then does that,
with this host's paths and its QEMU. Networks and bridges keep their names, and
must exist here.

What is pulled is not trusted. Once its definition has this host's paths, it may have only
devices and back ends that stay inside QEMU, on a network or a bridge. Any other path, host
device, secret, security label, emulator or argument for QEMU is printed, and the checkpoint
is refused. That includes a disk that was left out of the checkpoint, and UEFI firmware or
variables that are not in raw format.

# WHERE THINGS GO

_ROOT_ is the catalogue's directory, _/var/lib/halite_ by default.

Memory, with the images that it refers to
	In the catalogue.

A frozen disk
	In a new qcow2 file, in the catalogue or in *--disk-dir*.

UEFI variables and TPM state
	In libvirt's usual directories, from the first restore.

The definition
	In the catalogue. A transient domain has none, and stays transient.

Read-only disks, the kernel, the initrd, and firmware from outside _/usr/share_
	In _ROOT/media_, named by the content that they had at the time of the push. These
	files are shared, and outlast checkpoints, since the domain goes on using them. When
	*halite-delete*(1) or *halite-prune*(1) leaves nothing of a domain that has been
	undefined, it removes those that no other domain, snapshot or checkpoint names.

Firmware in _/usr/share_
	Only its name travels, so it must exist here.

A console's file or listening socket
	In _ROOT/consoles_; the path is printed. Console logs are never removed, as with libvirt's own.

# OPTIONS

*--disk-dir* _DIR_
	Where disks go. The default is in the catalogue.

*--trust-definition*
	Accept such a definition, which is to trust its author as root. Consoles stay
	where they were if this host has their directories.

*--bwlimit* _SIZE_
	As for *halite-push*(1).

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

*halite*(1), *halite-push*(1), *halite-restore*(1), *halite-s3*(7)
