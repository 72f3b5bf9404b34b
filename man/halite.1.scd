halite(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite - checkpoint QEMU/KVM guests so that they come back fast

# SYNOPSIS

*halite* [*-c* _URI_] _COMMAND_ [_OPTIONS_] ...

*halite* *--help* | *--version*

# DESCRIPTION

Halite stores a guest's memory compressed, in the order in which the guest uses
it, and restores it while the guest already runs. Saving and restoring happen in
*qemu-system-x86_64-halite*, with help from *halited*(8). This program works on
the images, and on libvirt domains.

# COMMANDS ON IMAGES

These take a bare image or a libvirt save file; the first two also _DOMAIN_@_NAME_.

*halite-inspect*(1)
	Describe an image.

*halite-verify*(1)
	Check every byte of an image, and a checkpoint's disks.

*halite-convert*(1)
	Convert between Halite's format and others.

# COMMANDS ON LIBVIRT DOMAINS

A _DOMAIN_ is a name, an id or a UUID. _DOMAIN_@_NAME_ is a checkpoint in its
catalogue, unless there is a file of that name.

All commands but *enable*, *disable*, *trace* and *status* must run on the domain's host.
Under qemu:///session, only *recover* needs root; nothing can be parked, and a restore
pulls its disks first. The user has to be in the group _kvm_ to reach *halited*(8).

*halite-enable*(1), *halite-disable*(1)
	Make a domain use Halite, or put it back. After that, *virsh save*, *restore*
	and *managedsave* work as before.

*halite-trace*(1), *halite-save*(1)
	Record the order of a guest's accesses; do that and save it.

*halite-checkpoint*(1), *halite-restore*(1)
	Capture memory and disks while the guest runs on; return to that instant.

*halite-clone*(1)
	Start new domains from a checkpoint or a running guest, sharing memory.

*halite-park*(1), *halite-wake*(1)
	Save an idle domain until traffic comes for it; start it sooner.

*halite-list*(1), *halite-rename*(1), *halite-delete*(1), *halite-prune*(1)
	Show the catalogue of checkpoints and their clones; rename one; delete by name, or by age.

*halite-adopt*(1)
	Bring a checkpoint file into the catalogue.

*halite-push*(1), *halite-pull*(1)
	Copy a checkpoint, with its disks, to a directory or to S3; bring it to any host.

*halite-export-disk*(1)
	Write a checkpoint's disk to a file, or serve it over NBD.

*halite-schedule*(1)
	Checkpoint, push and prune a domain at set times.

*halite-serve*(1)
	Do the work that outlasts a command. It starts by itself.

*halite-status*(1), *halite-doctor*(1)
	Show saves, restores, schedules and parked domains; check the host and a domain.

*halite-recover*(1)
	Finish a restore from another copy of its image, when storage has failed.

# REMOTES

A _URL_ names a remote: a directory, a file:// URL, or s3://_BUCKET_/_PATH_; see
*halite-s3*(7). For commands other than *push* and *pull*, a directory needs a slash in its
name, as in _./backup_. A remote whose last folder has an "@" in its name needs a final slash.

_URL_/_DOMAIN_@_NAME_ is a checkpoint there. For *inspect*, *restore*, *clone* and *export-disk*, the _URL_
alone will do if it has only one checkpoint.

# FOR SCRIPTS

*-c*, *--connect* _URI_
	The libvirt to use. As with *virsh*(1), it may come before the command.

*--json*
	Every command takes this, and then prints one JSON object and nothing else on
	standard output. Warnings and errors stay text, on standard error. Members may
	be added, and are never changed. Keys are in snake case and end in their unit,
	as in *size\_bytes*; times are RFC 3339, in UTC. Hyphens are found only in what
	comes from QMP, in the keys of *doctor*, in *pause-us*, and in the *memory* and
	*disks* of *status*.

*--wait*
	*checkpoint*, *restore*, *clone*, *trace* and *status* return only when the lazy work is
	over: the guest has its disks and all its memory, in huge pages where it can, and no
	longer needs its image. They do not wait for what *halite enable --unpack on-demand*
	keeps compressed.

# ENVIRONMENT

*LIBVIRT\_DEFAULT\_URI*
	The libvirt to use when *--connect* is not given.

*HALITE\_CATALOGUE*
	Where checkpoints are kept. The default is _/var/lib/halite_, or for
	qemu:///session, _~/.local/share/halite_. Another directory has to be added to
	Halite's AppArmor rules too; see *halite-setup*(8).

*HALITE\_CACHE\_DIR*, *HALITE\_CACHE\_SIZE*
	Where memory from a bucket is cached, and how much. See *halite-s3*(7).

*AWS\_ACCESS\_KEY\_ID*, *AWS\_PROFILE*, *AWS\_ENDPOINT\_URL* and others
	For s3:// URLs, as for the AWS CLI.

# EXIT STATUS

0 for success, 1 for failure, 2 for misuse.

# EXAMPLE

```
halite enable web
virsh start web
virsh save web web.sav
virsh restore web.sav
halite status web
```

# SEE ALSO

*halited*(8), *halite-setup*(8), *halite-s3*(7), *virsh*(1)

The manual, in _/usr/share/doc/halite_ or in the _docs_ folder of the source.
