halite-serve(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-serve - do the work that outlasts a command

# SYNOPSIS

*halite serve*

# DESCRIPTION

The service fetches the memory and the disks of guests that are restored from a bucket, starts
the runs of *halite-schedule*(1), parks and wakes guests for *halite-park*(1),
and removes the files of ephemeral clones when they stop. After the last clone of a deleted
checkpoint or of *halite clone --live*, it does what *halite-delete*(1) would have done,
which can include a block job on the running domain. You need not start it, and
it ends when it has nothing left to do.

For root and the catalogue _/var/lib/halite_, systemd starts it: through
*halite-serve.socket* when a command has work for it, again after a failure, and
once at boot. Without systemd, and for another user or another
*HALITE\_CATALOGUE*, the command starts it. There is one for each user and catalogue.

Its work is on disk. If it is killed or the host reboots, it goes on when it is
next started, and any *halite* command starts it if there is work.

Each restore has a worker, *halite-fetch*, which runs as _nobody_ and is started
again if it dies. Stopping, restarting or upgrading the service leaves the workers
running, so their guests go on.

Each disk has a worker too, *halite-disk*. It runs *nbdkit*(1), which reads the bucket as
_nobody_ and serves the disk to QEMU until all of it is there.

The packets of parked guests are read by *halite-park*, which also runs as _nobody_.
While the service is stopped, parked guests stay parked, and *virsh start* resumes them.

# OPTIONS

*--worker* _KIND_
	Only for the service itself, which starts its workers with this.

*--json*, *-c*, *--connect* _URI_
	Ignored. Each clone's record names its libvirt.

*-h*, *--help*
	Show a summary of the options.

# FILES

_/run/halite-serve/default/_
	The socket, and a file for each restore under way, which holds its key and
	credentials. Only root has access. Another catalogue has a hash in place of
	_default_, and another user has *XDG\_RUNTIME\_DIR* in place of _/run_.

_log_, in that directory
	The service's messages, unless systemd has started it. Then they are in the journal.

_/var/cache/halite/fetch.log_
	Why fetching fails. See *halite-s3*(7).

_/var/lib/halite/fetches/_
	A file for each disk that is being fetched, which holds its key and credentials. Only
	root can read them.

_/run/halite-disks/_
	The sockets on which QEMU reads those disks.

_/var/lib/halite/clones/_
	The files that are to go with each ephemeral clone.

_/var/lib/halite/deleted/_
	The checkpoints that are to go with their last clone.

_/var/lib/halite/parking/_
	The addresses and bridges of each parked guest, and what last woke it.

# SEE ALSO

*halite*(1), *halite-restore*(1), *halite-clone*(1), *halite-status*(1), *halite-setup*(8)
