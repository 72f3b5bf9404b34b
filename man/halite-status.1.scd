halite-status(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-status - show saves, restores and parked domains

# SYNOPSIS

*halite status* [_OPTIONS_] [_DOMAIN_...]

# DESCRIPTION

For each _DOMAIN_, or for all that run with Halite, shows the restore that
started it and its latest save or trace: the state, whether it is lazy and if not
why, the progress, the number of faults and how long they waited, and how much
restored memory is still compressed. For a clone, it
shows how much memory that shares, and how much is private, QEMU's own included.

While a guest waits for its memory, QEMU's monitor may be waiting too. Run as root
on the domain's host, the command then asks the restore itself, and shows its
progress and why it waits. A restore from a bucket shows as failed once nothing has been
fetching its memory for 5 seconds; *halite-recover*(1) finishes it.

Run as root on the host, it shows each disk that is still being fetched from a remote, how
far that is, and why if it is failing.

It also lists the domains whose latest run ended because of a damaged or unreadable
image, with the cause. That comes from libvirt's log, so it needs to run on the
domain's host and, for qemu:///system, as root. Where *virsh start* or *virsh
restore* itself fails, virsh prints the cause, and newer libvirt does not log it.

For a domain that has a schedule, running or not, it shows how the last run went and when the next is due.

For root it lists parked domains too. For those and for running ones, it shows what last woke
them, and why they wait to be parked or woken.

# OPTIONS

*--wait*
	First wait until each domain's lazy work is over, or its restore has failed
	or lost a block. Use it after *virsh restore*. On a busy host, decompressing
	restored memory can take minutes.

*--json*
	Print an object whose *domains* is a list. Each element has *name*, *uuid*, and
	the members that the QMP command *query-halite* returns, among them *save* and
	*restore*. A clone also has *template* and, for root on its host, *memory* with
	*shared*, *shared-bytes* and *private-bytes*. If a domain has stopped because of its
	image, there is also *stopped*, a list whose elements have *name* and *cause*. If a
	domain has a schedule, there is *schedules*, as in *halite-schedule*(1).

	While disks are being fetched, there is *disks*, a list whose elements have *checkpoint*,
	*target*, *url*, *file*, *fetched-bytes*, *total-bytes* and, if that is failing, *cause*.

	If a domain is parked, there is *parked*, whose elements have *name*, *uuid* and
	*parking*. A running domain can have *parking* too. That has *parked*, *wakes*,
	*wake\_ms* (their sum) and *failed\_wakes*; while it is parked, *since*,
	*image\_bytes* and *addresses*; and where they apply, *after\_seconds*, *ports*, *last\_wake*
	(with *time*, *cause* and *elapsed\_ms*), and the texts *waiting*, *warning*, *error* and *lost*.
	The last is there after a damaged image has cost the guest its memory, until you remove the file that it names.

*--prometheus*
	Print the METRICS in Prometheus's text format, as for node\_exporter's textfile
	collector. The exit status is then 1 only on an error.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# METRICS

All but the first have the label *domain*, and are left out where they do not apply.

*halite\_domains*
	How many run with Halite or are parked, by the label *state*.

*halite\_parked*, *halite\_parked\_image\_bytes*
	Whether it is parked, and the size of its managed save.

*halite\_wake\_seconds\_sum*, *halite\_wake\_seconds\_count*, *halite\_last\_wake\_seconds*
	The time from the first packet until it was delivered.

*halite\_wake\_failures\_total*
	Attempts to wake it that failed.

*halite\_restore\_faults\_total*, *halite\_restore\_fault\_mean\_seconds*, *halite\_restore\_lost\_blocks*
	Of the restore that started it.

*halite\_packed\_bytes*
	Restored memory that is still compressed.

*halite\_last\_checkpoint\_age\_seconds*, *halite\_last\_push\_age\_seconds*
	For any domain with checkpoints in the catalogue, running or not.

# EXIT STATUS

1 if a restore that it shows has failed, has lost a block or keeps its guest waiting,
if a disk cannot be fetched, if a schedule has failed, if a parked domain cannot be woken, or on an error; 2 for misuse; else 0.

# SEE ALSO

*halite*(1), *halite-doctor*(1), *halite-recover*(1)
