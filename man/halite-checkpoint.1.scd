halite-checkpoint(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-checkpoint - save a domain's memory and disks while it runs on

# SYNOPSIS

*halite checkpoint* [_OPTIONS_] _DOMAIN_ [_FILE_]

# DESCRIPTION

Captures the guest's memory and disks in one short pause, whose length it prints,
and stores them while the guest runs on. *halite-restore*(1) returns to that instant
any number of times.

Each writable disk is frozen, and the domain and its definition move to a new qcow2
overlay. Writing to a frozen disk or its backing files, as *virsh blockcommit* does,
destroys the checkpoint. Halite's QEMU refuses to start on a frozen disk, as it would
from an old copy of the definition.

Without _FILE_, the checkpoint goes into the domain's catalogue. It stores only the
memory that differs from the checkpoint that the domain is based on. Pages are
compared by content, so this also works after a restore or a restart of QEMU. If that
checkpoint cannot be read, all of memory is stored, with a warning. Memory that is
still compressed after a restore is copied as it is where possible, and stays compressed
in QEMU.

If a step fails, or the command is interrupted, the domain runs on with the disks
that it had, and no file is left.

The command needs to write in the directories of the disks, which usually takes root.

# WHAT A CHECKPOINT HOLDS

A qcow2 or raw disk, in a file or a pool's volume
	It is frozen.

A block device, such as a logical volume
	It is frozen, and its overlays are files; see *--overlay-dir*.

A read-only disk or a CD-ROM
	It is left alone. The catalogue records its digest if it is in local files. If it
	has been deleted or replaced under the guest, as *virt-install* deletes its
	cloud-init image, the catalogue keeps a copy of what the guest has open.

A shareable, transient, encrypted, network or passthrough disk, or one with snapshot='no'
	The checkpoint is refused, unless *--skip-disk* leaves the disk out.

UEFI variables (<nvram> or <varstore>) and TPM state
	They are saved with the machine.

A paused domain
	It stays paused, and is restored paused.

A shut-off domain
	Only the catalogue takes it. The checkpoint holds the disks, UEFI variables, TPM
	state and definition, and is restored shut off.

A transient domain
	It can be checkpointed, and has no definition to update.

A domain that has an internal snapshot is refused, because that snapshot could not be
reached from a new overlay, and a revert to it would write to a frozen disk. So is a
domain whose kernel or other file to boot from is missing, or one of whose writable
images has been deleted or replaced under the guest.

# CHECKPOINT FILES

_FILE_ is a self-contained libvirt save file, and needs the frozen disks where they
are. Each frozen disk gets these overlays:

```
db.qcow2 (frozen)
  db.halite-Ab12Cd.qcow2    the guest that ran on
  db.halite-Ef34Gh.qcow2    named in FILE, for virsh restore
  db.halite-Ij56Kl.qcow2    one more for each halite restore
```

*virsh restore* takes _FILE_ once, and only while the domain is not running. It fails
before the guest runs if the overlay that _FILE_ names has been written, or if a frozen
disk or a file beneath it has changed, even if only in its modification time.

*virsh restore* does not change the domain's definition, so the next boot fails
and names both overlays. To continue from the restored guest's overlay, make it the disk's
<source> with *virsh edit*, and remove the disk's <backingStore>. To go back to the
definition's overlay, *touch*(1) it. *halite-restore*(1) needs neither step.

Taking and restoring a checkpoint file are refused while another command on the
domain's checkpoints is under way. Overlays that restores of a file have abandoned are
yours to remove; *halite-prune*(1) names those that are in its way.

# OPTIONS

*--name* _NAME_
	Its name in the catalogue: up to 128 bytes, without spaces, "@" or "/", and not
	starting with "-" or ".". The default is the time in UTC, such as 2026-03-01T09-30-00Z.

*--replace*
	Replace the checkpoint that has the *--name*, if there is one. It keeps the name until
	the new one is whole, and is then deleted as by *halite delete --force*, so its clones
	run on. If it has memory, the domain must be running, unless *--disks-only* is given.

*--description* _TEXT_
	A note for *halite-list*(1).

*--skip-disk* _TARGET_
	Leave this disk out of a checkpoint in the catalogue. A restore keeps it as it
	then is, so the guest must not have had it mounted. May be repeated.

*--disks-only*
	Leave out the memory of a domain that runs. The guest is not paused. Its agent,
	*qemu-ga*(8), runs its fsfreeze hook, flushes the file systems, and holds writes back until
	the disks are frozen. A restore boots the domain from them.

	libvirt thaws the file systems itself, even if this command is killed. If libvirtd is restarted in that
	moment, the command waits 2 minutes for it, and thaws them. If both die, the next command on the domain's checkpoints does, such as *halite prune* _DOMAIN_.
	The agent gets 300 s, and *virsh guest-agent-timeout* is at its default afterwards. Without an agent that answers, or if the guest is paused or has been
	frozen by another program, the command fails and changes nothing.

*--no-quiesce*
	With *--disks-only*, do without the agent. The disks are then as after a power cut.

*--no-digest*
	Do not read the frozen disks, which the first checkpoint does in full. They can
	then be checked only by their files' sizes and times.

*--wait*
	Return only when the guest has its huge pages back. The checkpoint is complete
	when the command returns, also without this.

*--trace-ms* _N_
	How long the guest's accesses decide the order of the image, in milliseconds.
	The default is 2000.

*--overlay-dir* _DIR_
	Where overlays go. By default they go beside each disk, or for a block device,
	beside _FILE_ or in the catalogue.

*--force*
	Replace _FILE_. Without _FILE_, accept a domain that *virsh save* has shut off;
	Halite's QEMU then refuses to restore that save.

*--json*
	Print an object with *domain*, *uuid*, *file*, *pause-us*, *disks* (each with *target*, *frozen*
	and *overlay*) and *save* (as in *halite-status*(1)). For the catalogue, it also
	has *name*, *description*, *created*, *parent* and *state*.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# LONG CHAINS

Each checkpoint adds an image to each disk's chain. The catalogue keeps a chain
within 22 images by itself. A checkpoint to a file is refused if libvirt
could not handle the result. That is beyond 200 images, or with libvirt 10.8 to
11.10, beyond 25, and down to 22 if one of the lowest has bitmaps or encryption.
*virsh blockpull* _DOMAIN_ _DISK_ *--wait* shortens a
chain, and keeps every checkpoint.

Those versions let other commands make a longer chain, and then fail with
"nesting too deep". The domain can then be neither started nor restored, libvirt
cannot shorten the chain, and a restart of libvirtd kills the guest. To get out of this:

. Shut the guest down.
. Find the disk's top image with *virsh domblklist*, and copy the chain's data
  into it: *qemu-img rebase -f qcow2 -b ''* _TOP_
. With *virsh edit*, remove that disk's <backingStore> element, if it has one.

No frozen image is written, so checkpoints from within the limit still restore.

# SEE ALSO

*halite*(1), *halite-list*(1), *halite-prune*(1), *halite-restore*(1), *halite-save*(1)
