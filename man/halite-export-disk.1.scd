halite-export-disk(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-export-disk - write a checkpoint's disk to a file, or serve it over NBD

# SYNOPSIS

*halite export-disk* [_OPTIONS_] _CHECKPOINT_ _TARGET_ _FILE_

*halite export-disk* [_OPTIONS_] _CHECKPOINT_ _TARGET_ *--socket* _PATH_

# DESCRIPTION

Gets the disk _TARGET_, such as _vda_, out of a checkpoint. _CHECKPOINT_ is
_DOMAIN_@_NAME_, _URL_/_DOMAIN_@_NAME_ or a checkpoint file. No domain is touched,
nothing is added to the catalogue, and this host mounts no file system of the guest's.

_FILE_ is a sparse raw image with mode 0600. It appears only once all of it has been
checked against the checkpoint's digest or the remote's hashes.

With *--socket*, the disk is served read-only over NBD, to any number of clients, until
the command is interrupted. It prints a line once clients can connect. From a _URL_,
only the 4 MiB chunks that they read are fetched, and the last 32 are kept in memory.
A chunk that is damaged or cannot be fetched is a read error. That takes *nbdkit*(1),
which reads a bucket as _nobody_ if root runs the command. A local disk is checked
first, as far as *halite-restore*(1) would check it.

# OPTIONS

*--socket* _PATH_
	The Unix socket to make, with mode 0600. It is removed at the end.

*--force*
	Replace _FILE_ if it exists, unless a guest or this disk uses it.

*--key-file* _FILE_
	The key that the checkpoints at _URL_ are encrypted with. See *halite-push*(1).

*--json*
	Print an object with *target* and *capacity\_bytes*, and with *file*, or else
	*socket* and its NBD *uri*.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# EXAMPLES

Get one file back from a bucket:

```
halite export-disk s3://fleet/guests/db@monday vda --socket /tmp/db.sock &
guestfish --ro --format=raw -a 'nbd://?socket=/tmp/db.sock' -i \\
    download /etc/fstab fstab
```

# SEE ALSO

*halite*(1), *halite-restore*(1), *halite-s3*(7), *nbdcopy*(1)
