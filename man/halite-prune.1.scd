halite-prune(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-prune - delete the checkpoints that no rule keeps

# SYNOPSIS

*halite prune* [_OPTIONS_] _DOMAIN_[@_PATTERN_] | _URL_[/_DOMAIN_@_PATTERN_]

# DESCRIPTION

Deletes, as *halite-delete*(1) does, each checkpoint that no rule keeps and that has
no clone. With _PATTERN_, a *glob*(7), the rules apply only to the names that match,
and all others stay.

A rule with a count of 0 is as if it had not been given. Without a rule it deletes no
checkpoint. It then finishes or undoes what a killed command has left, and frees what
could not be freed before, such as a deleted checkpoint whose last clone has gone.

With _URL_, the rules apply separately to each domain, and to each host that pushed it,
since two hosts may have domains with one UUID. A host is known by its name, its machine
id and its catalogue's directory; if one of those changes, the older checkpoints are kept
as another host's. Checkpoints that name no host count as one more host's.

If the remote lacks its index, or a checkpoint that the index lists, as an unfinished copy
does, nothing is deleted and the exit status is 1. Any push writes a lost index again, and
*halite-delete*(1) removes the entry of a lost checkpoint.

# OPTIONS

*--keep-last* _N_
	Keep the newest _N_.

*--keep-hourly*, *--keep-daily*, *--keep-weekly*, *--keep-monthly*, *--keep-yearly* _N_
	Keep the newest checkpoint of each of the last _N_ such periods that have one.
	Periods are in local time, and weeks start on Monday. One checkpoint can count
	for several rules.

*--release-hold* _HOLD_
	First end this hold at _URL_, by the name that *halite-list*(1) shows. May be repeated.
	A hold keeps a disk there, even after its checkpoint has been deleted, until the host
	that runs a guest on it has fetched it all. It never expires. Release it only if that
	host is gone for good, or *halite-status*(1) there lists no such disk: otherwise *the
	guest loses its disk*. Run as root, it refuses one that this host still needs.

*--dry-run*
	Only say which checkpoints would go.

*--json*
	As for *halite-delete*(1).

*--key-file* _FILE_
	The key that the checkpoints at _URL_ are encrypted with. See *halite-push*(1).

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# SEE ALSO

*halite*(1), *halite-delete*(1), *halite-list*(1), *halite-schedule*(1)
