halite-delete(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-delete - delete checkpoints, and keep all others exact

# SYNOPSIS

*halite delete* [_OPTIONS_] [_URL_/]_DOMAIN_@_NAME_...

# DESCRIPTION

Deletes any checkpoints of one domain, which may be running or shut off. If one of
the names is wrong, or names a checkpoint that has a clone and *--force* is not given,
none is deleted.

What other checkpoints and the guest need of the deleted memory and disks is kept, and
disk images are merged where they can be. After the last checkpoint, the domain is back
on the disks that it began with; a clone or a pulled domain stays on an overlay. Until
then, the original disk keeps its old data.

A clone's managed save can need its template's memory, and may have been moved or be on
another host. So while the overlay of a persistent clone exists, its template loses only its
name, as with *--force*, and the command names that overlay.

Merging needs room beside the disks. If it fails, the checkpoints are gone, nothing
else is lost, the exit status is 1, and *halite-prune*(1) tries again. If you have moved
a disk's files, the command names the overlays that it could not merge.

Before libvirt 12.1, AppArmor keeps a running guest from committing into the disk
beneath. One overlay therefore stays after the last delete, until *halite-prune*(1) finds
the domain shut off.

# IMAGES THAT ARE LEFT ALONE

Halite writes and deletes only disk images that the catalogue has on record, and never
goes by a file's name. While one of the following needs an image, that image and all
beneath it stay as they are, and the reason is printed. Afterwards, *halite-prune*(1)
frees them.

Another domain of the same libvirt, its managed save or its catalogue
	Until that is gone.

A libvirt snapshot, or an internal snapshot or a backup's bitmap in the image
	Until that is deleted.

A checkpoint file
	Until the file and its unused overlay are removed, or the file is adopted with
	*halite adopt --move*.

Another overlay that Halite has made, such as a saved clone's
	Until you remove that overlay. The same holds for anyone's overlay that is in the
	image's directory or in one of libvirt's pools.

This domain's save or managed save, even if libvirt has forgotten it
	Until a guest runs on those disks again.

A block job
	Until the job ends.

A QEMU or one of its tools, while the domain is not running here
	Until that closes the image.

The last writes to a disk that has left the domain, or of a domain that is undefined
	Until you remove that overlay.

Halite cannot see an overlay of yours that is anywhere else and that no domain of this
libvirt uses. If it lies on an image that Halite made, it either reads the same or fails
to open, since no such image is ever given other contents. But the disk that the domain
began with is written again after the last delete, so keep any overlay on that one in a
pool.

# REMOTES

With _URL_, the command deletes what *halite-push*(1) has put there. It then waits for
pushes that are under way, on any host, and frees what no other checkpoint needs.
It removes only what Halite is known to have written there, and frees nothing while the
remote looks like an unfinished copy. It also removes the entry of a checkpoint whose
reference file has been lost.

What a guest is still being restored from stays until a later *halite-prune*(1). A pull
of a checkpoint that is being deleted fails, and leaves nothing behind.

# OPTIONS

*--force*
	Accept a checkpoint in the catalogue that has clones. They run on, and its name is
	free at once. *halite-list*(1) shows it as _NAME_~_ID_ until its last clone is gone,
	and *halite-serve*(1) then frees its space.

*--dry-run*
	Only say which checkpoints would go.

*--json*
	Print an object with *domain*, *uuid*, *dry\_run* and *deleted*; unless it is a
	dry run, also *freed\_bytes* and *notes*. For _URL_, *url* takes the place of
	*domain*, *uuid* and *notes*.

*--key-file* _FILE_
	The key that the checkpoints at _URL_ are encrypted with. See *halite-push*(1).

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# SEE ALSO

*halite*(1), *halite-list*(1), *halite-prune*(1)
