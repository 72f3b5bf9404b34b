halite-restore(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-restore - bring a domain back from a save or a checkpoint

# SYNOPSIS

*halite restore* [_OPTIONS_] [_URL_/]_DOMAIN_@_NAME_ | _FILE_

# DESCRIPTION

A file from *virsh save* or *halite-save*(1) is restored as *virsh restore* does it.
Restoring a file trusts its author as root, because its XML names the emulator to run.

For a checkpoint, the command checks that the frozen disks still hold the same data,
makes a new overlay on each, and restores the guest on those. The UEFI variables and
TPM state are written back to their files when the guest runs, or at once with
*--paused*.

The domain's definition gets the checkpoint's disks, network interfaces and other
attachable devices. Those that were attached since are removed from it, their files
stay, and each change is printed. Settings, such as the title, the memory size, the
vCPUs, the medium in a CD-ROM drive and those of *halite-enable*(1), stay as they were last
defined. They apply from the next boot: the restored guest runs with the checkpoint's.
A disk that the checkpoint left out stays in use.

A domain that has been undefined is defined again. A checkpoint of a shut-off domain
leaves it shut off, unless *--running* or *--paused* boots it. One that was taken with
*--disks-only* is booted. If the guest is restored
running and has a guest agent, its clock is set.

With _URL_, the checkpoint is first pulled, as by *halite-pull*(1). It is refused if its
domain has another name on this host; pull it, and restore it by that name. From
s3://_BUCKET_/_PATH_, the guest runs while its memory and its disks arrive through
*halite-serve*(1); see *--disks* and *halite-s3*(7). Commands that read a disk wait
until it is there, and so does *--wait*.

# WHAT BECOMES OF THE PRESENT STATE

With _DOMAIN_@_NAME_, what the guest has written since its last checkpoint is kept as the
checkpoint before-restore-_DATE_, with the UEFI variables and TPM state. The command
prints its name, and makes none if nothing has changed. This is an ordinary checkpoint
of a shut-off domain, which you can restore, push or delete, and it counts for the rules
of a prune that has no pattern. It is made for an undefined domain too, and leaves out
the disks that the restored checkpoint left out.

*--force* discards that data instead, and says how much it was. The data is kept
all the same with *--no-verify* or *--trust-disks*, or while the memory is still in a bucket.

With _FILE_, the disks that the domain had before stay, and their names are printed.
Without *--force*, a domain that has UEFI variables or TPM state is first kept as a
before-restore checkpoint, since the restore overwrites those.

If the restore fails, the domain keeps its disks, UEFI variables, TPM state and
definition, and a guest that was running is resumed. Should that fail too, as for want
of a CD-ROM that was deleted under it, the guest stays in its managed save for
*virsh start*. A transient domain is left defined for that purpose.

# CHECKS

Before it restores a checkpoint, the command checks that:

- the frozen disks hold the same data, and their chains are not too long;
- libvirt accepts the new definition;
- the domain has no internal snapshot, for _DOMAIN_@_NAME_;
- the domain still has its name, for _FILE_, since libvirt restores a file under no other.

A disk is read in full if the size or time of one of its files has changed, and
otherwise only in part. For a block device the command goes by the kernel's count of
writes, which starts again when the host reboots or the volume is activated again. A
checkpoint without a digest then needs *--trust-disks*.

Before *--force* discards anything, the command verifies every byte of the image and, in
the catalogue, of the disks.

Before it replaces a running guest, it also checks that:

- the host has the files, directories, networks and secrets that the checkpoint names;
  passed-through devices are not checked;
- libvirt and QEMU can run the machine;
- a copy of the machine starts.

That copy is the transient domain halite-test-start-_UUID_, which is paused and lives for
a moment. It has the checkpoint's arguments for QEMU, and libvirt runs its hooks for it.
It lacks what only one guest can have, such as host devices, sockets and huge pages, and a
failure for want of something that the running guest holds does not count.

The running guest is then stopped with a managed save, which is removed once the restore
has worked. The restore is refused if that save fails. Only a guest that has crashed, or
that cannot get its own memory, is powered off instead. To do without the test and the
save, as where a hook supplies something only when the domain starts, *virsh destroy* the
guest first.

# OPTIONS

*--as* _NAME_
	Make a separate domain of that name, and leave the original alone, running or not. It gets
	its own UUID, MACs, overlays, sockets and ports, as by *halite-clone*(1), but nothing is
	changed inside the guest. So all its network links are down, in its definition too;
	*virsh domif-setlink* raises one. It has no schedule, and is not parked when idle.
	A checkpoint without memory is booted, without the disks that
	were left out of it and without storage that it would share with the original. One with memory
	is refused if it has such disks or storage, or a device of the host's.

	It counts as a clone of the checkpoint, which is kept until it is undefined. Its overlays, which the
	command names, are yours to remove then.

*--force*
	Discard the running guest, and with _DOMAIN_@_NAME_ what it has written since
	its last checkpoint, after the checks above. This is for checkpoints only, because
	a save does not hold the disks as they were. It is also needed to return to
	_DOMAIN_@_NAME_ after a *virsh save*, which then cannot be restored.

*--no-verify*
	With *--force*, check only the two ends of the image and a part of the disks.
	That saves reading them all, but if the image is damaged, the running guest's
	memory is lost. Its disks are kept as without *--force*.

*--keep-clock*
	Leave the guest's clock as it was saved.

*--paused*, *--running*
	The state to leave the domain in. The default is the state that it had.

*--overlay-dir* _DIR_
	Where the overlays go. The default is where the checkpoint put its own.

*--trust-disks*
	Accept, without checking them, frozen disks whose size or modification time has
	changed, as after a copy, and block devices that were frozen before the host last booted. If their
	contents have changed, the guest will corrupt its file systems. The disks that
	the domain had are kept as without *--force*.

*--wait*
	Return only when the guest has all its memory. With *halite enable --unpack
	on-demand*, that memory may still be compressed.

*--json*
	Print an object with *domain*, *uuid*, *name* or *file*, *disks* (each with
	*target* and *overlay*), *kept* (the name of the checkpoint that was made, or
	null), *notes* and *clock\_set*.

*--disks* *auto*|*lazy*|*pull*
	For _URL_, whether the guest starts before its disks have arrived. With *auto*, it does
	for a disk in a bucket that has over 64 MiB of data and no earlier checkpoint on this
	host, if this host can write a hold there, which keeps deletes off. With *lazy*, it does
	wherever that is possible, even without a hold. The key and the credentials are then
	kept in the catalogue, for root alone, until the disk is complete.

*--disk-dir* _DIR_, *--trust-definition*
	For _URL_, as for *halite-pull*(1).

*--key-file* _FILE_
	The key that the checkpoints at _URL_ are encrypted with. See *halite-push*(1).

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# SEE ALSO

*halite*(1), *halite-checkpoint*(1), *halite-pull*(1), *halite-status*(1)
