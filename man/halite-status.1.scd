halite-status(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-status - show the progress of saves and restores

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

It also lists the domains whose latest run ended because of a damaged or unreadable
image, with the cause. That comes from libvirt's log, so it needs to run on the
domain's host and, for qemu:///system, as root. Where *virsh start* or *virsh
restore* itself fails, virsh prints the cause, and newer libvirt does not log it.

For a domain that has a schedule, running or not, it shows how the last run went and when the next is due.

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

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# EXIT STATUS

1 if a restore that it shows has failed, has lost a block or keeps its guest waiting,
if a schedule has failed, or on an error; 2 for misuse; else 0.

# SEE ALSO

*halite*(1), *halite-doctor*(1), *halite-recover*(1)
