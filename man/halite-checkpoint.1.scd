halite-checkpoint(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-checkpoint - save a domain's memory and disks while it runs on

# SYNOPSIS

*halite checkpoint* [_OPTIONS_] _DOMAIN_ _FILE_

# DESCRIPTION

Captures the guest's memory and disks in one short pause, whose length it prints,
and writes _FILE_ while the guest runs on. _FILE_ is a libvirt save file.

Each writable disk, qcow2 or raw, is frozen, and the domain and its definition
move to a new qcow2 overlay. The checkpoint consists of _FILE_ and the frozen
disks with their backing files. Writing to those, as *virsh blockcommit* does,
ends it.

*halite-restore*(1) returns to the instant any number of times. *virsh restore*
does so once, on a second overlay that is made for it.

If a step fails, or the command is interrupted or killed, the domain runs on with
the disks that it had, and no file is left.

It needs to write in the directories of the disks, which usually takes root.

# OPTIONS

*--trace-ms* _N_
	How long the guest's accesses decide the order of the image, in milliseconds.
	The default is 2000.

*--overlay-dir* _DIR_
	Where overlays go. By default they go beside each disk, or beside _FILE_ for a
	disk that is a block device.

*--force*
	Replace _FILE_.

*--json*
	Print an object with *file*, *pause-us*, *disks* (each with *target*, *frozen*
	and *overlay*) and *save* (as in *halite-status*(1)).

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# LONG CHAINS

Each checkpoint adds an image to each disk's chain, and is refused if libvirt
could not handle the result. That is beyond 200 images, or with libvirt 10.8 to
11.10, beyond 22 to 25. *virsh blockpull* _DOMAIN_ _DISK_ *--wait* shortens a
chain, and keeps every checkpoint.

Those versions let other commands make a longer chain, and then fail with
"nesting too deep". They cannot shorten it, and a restart of libvirtd kills the
guest. The way out:

. Shut the guest down.
. Find the disk's top image with *virsh domblklist*, and copy the chain's data
  into it: *qemu-img rebase -f qcow2 -b ''* _TOP_
. With *virsh edit*, remove that disk's <backingStore> element, if it has one.

No frozen image is written, so checkpoints from within the limit still restore.

# SEE ALSO

*halite*(1), *halite-restore*(1), *halite-save*(1)
