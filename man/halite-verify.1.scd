halite-verify(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-verify - check every byte of an image or a checkpoint

# SYNOPSIS

*halite verify* [_OPTIONS_] _IMAGE_|_DOMAIN_@_NAME_|_URL_[/_DOMAIN_@_NAME_]...

# DESCRIPTION

Checks every checksum, decompresses every block and compares it with the index,
on all processors. The first 20 damaged blocks are named on standard error.

For a checkpoint, it also reads each frozen disk as the guest would, and compares
that with the disk's digest. So a disk that was copied or merged passes, and one
that was written or damaged, in any of its layers, does not.

It also looks for the other files that a restore needs: CD-ROMs, read-only disks, and
the kernel, initrd, firmware and fw_cfg files, also those on a <qemu:commandline>. For a plain save, one that is missing is only
a warning.

Damage is recorded. Every checkpoint that shares a file with the damaged one is then
read whole before it is restored, cloned or built on, until it is found intact. For a
checkpoint file the record is an extended attribute of each image of the disk; on a
file system without those, the top image gets a new modification time.

A disk without a digest is checked by the sizes and times of its files. Where that
cannot be done, as for a block device after a reboot, there is a warning and no failure.

_IMAGE_ is a Halite image, a libvirt save file that holds one, or *-* for
standard input. libvirt's own header and XML have no checksum. A memory file in the
catalogue stands for its checkpoint. Of a partial image that a deleted checkpoint has left
there, the blocks are checked.

What *halite-push*(1) has put at _URL_ is fetched, and checked against its hashes. What
several checkpoints share is fetched once.

# OPTIONS

*--no-disks*
	Check only memory, and look for no other file.

*--share* _PERCENT_
	Read only about so much of what is at _URL_, going on from where this host's last such run on the
	same operand ended. With 10, any ten runs in a row read all that was there throughout. Each run
	also reads every manifest and list of chunks, and whatever has been found damaged before. A memory
	image is read whole or not at all. A run that cannot reach the remote does not count.

*--bwlimit* _SIZE_
	As for *halite-push*(1).

*--json*
	Print JSON, the stable form for scripts. See JSON below.

*-q*, *--quiet*
	Say nothing of intact images.

*--key-file* _FILE_
	The key that the checkpoints at _URL_ are encrypted with. See *halite-push*(1).

*-c*, *--connect* _URI_
	The libvirt that knows _DOMAIN_. Without one, the catalogue's names are used.

*-h*, *--help*
	Show a summary of the options.

# JSON

The object has *results*, with an element for each operand:

*name*, *intact*, *error*
	The operand as given; whether all is well; and if not, the first failure.

*image\_bytes*, *block\_count*, *damaged\_block\_count*
	These are absent for a _URL_, if there is no image, or if it cannot be opened.

*share\_percent*
	Only with *--share*.

*disks*
	For each disk, *target*; *checked\_by*, which is *digest*, *time* or null; and *error*,
	or null.

# ENVIRONMENT

*TMPDIR*
	Where a pipe or a compressed file is copied. The default is _/var/tmp_.

# EXIT STATUS

0 if everything is intact, 1 if something is not or cannot be read, 2 for misuse.

# SEE ALSO

*halite*(1), *halite-inspect*(1)
