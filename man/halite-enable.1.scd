halite-enable(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-enable - make a domain save and restore with Halite

# SYNOPSIS

*halite enable* [_OPTIONS_] _DOMAIN_

# DESCRIPTION

Checks that Halite's QEMU can run the domain, then edits its persistent
definition: the emulator becomes Halite's QEMU, *-object halite* is added to its
command line, and the previous emulator is noted in the metadata. The machine
type and the devices stay as they are. If a check fails, nothing is changed.
It warns of a domain whose saves or checkpoints will fail, or will not be lazy.

The checks cover the machine type, the devices, the sound system, the display, and the
format and protocol of every image in each disk's chain. Over a remote connection they
cover only what libvirt knows.

libvirt marks the domain as tainted: *custom-argv*, and *custom-monitor* or *custom-ga-command*
once Halite has spoken to its QEMU or its guest agent. That is only a note in its log.

A host that the domain migrates to needs Halite too, at the same path.

The change takes effect when the domain next boots. A domain that is running, or
is restored from an earlier save or checkpoint, keeps its old QEMU and settings until
then. To apply it without a reboot, give the new definition to *virsh restore --xml*.

Running it again changes only what the options name, and the emulator.

# OPTIONS

*--codec* auto|lz4|zlib|zstd|none
	How saves are compressed. The default is auto.

*--restore* auto|lazy|eager
	Whether the guest runs before its memory has been read. The default, auto, is
	lazy where that is safe. With lazy, the guest starts at once even if its image cannot
	be protected from writers, and is lost if the image is overwritten in mid-restore; a
	restore that cannot be lazy fails.

*--unpack* auto|on-demand
	When a restored guest's unused memory is decompressed. With auto, the default, that is
	done while a processor is idle. With on-demand, memory stays compressed until the guest
	touches it, so that the host holds more guests, each with slower first accesses.
	Shared, hugetlb and preallocated RAM never stay compressed. *halite-status*(1) shows
	how much does.

*--emulator* _PATH_
	Halite's QEMU. The default is the *qemu-system-x86_64-halite* beside *halite*,
	or else the one on the *PATH*.

*--json*
	Print an object with *domain*, *uuid*, *enabled* and *emulator*.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# SEE ALSO

*halite*(1), *halite-disable*(1), *halite-doctor*(1)
