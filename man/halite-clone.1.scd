halite-clone(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-clone - start new domains from a checkpoint, sharing its memory

# SYNOPSIS

*halite clone* [_OPTIONS_] [_URL_/]_DOMAIN_@_NAME_ | _FILE_ _NAME_...

*halite clone* [_OPTIONS_] *--count* _N_ [_URL_/]_DOMAIN_@_NAME_ | _FILE_ [_STEM_]

*halite clone* [_OPTIONS_] *--finish* _NAME_...

# DESCRIPTION

Each clone goes on from the checkpoint as a domain of its own, with a new UUID,
MACs, generation id, overlays, sockets and ports, and its own copy of the UEFI
variables and TPM state. Through *halited*(8), the memory that clones have not
written is held once.

A clone's links are down until its NICs have been unplugged and plugged again,
which gives the guest its new MACs. A guest that has an agent also gets entropy,
the time, its host name, a machine id and a lease. It then runs
*/etc/halite/clone-hook*, if it has one, with the clone's name, its UUID and the
template as arguments. The command says what it could not renew, and warns if
nothing has reseeded the guest.

A clone that fails, or whose hook does, is removed with its files; the others
stay. A checkpoint in the catalogue cannot be deleted while it has clones.

# OPTIONS

*--count* _N_
	Make _N_ clones, up to 1000, named _STEM_-1, _STEM_-2 and so on. Names that are
	taken are passed over. The default _STEM_ is the name of the template's domain.

*--ephemeral*
	Make transient domains, whose files are removed when they stop. The files of
	one that has been saved, migrated, checkpointed or defined stay.

*--private*
	Give each clone its own memory, in huge pages.

*--paused*
	Leave the clones paused, with their links down and their guests unchanged.

*--finish*
	Resume such clones, and renew what is in their guests. One that fails stays.

*--watch*
	Wait for the ephemeral clones with these UUIDs to stop, and remove their
	files. *--ephemeral* starts this by itself.

*--keep-clock*
	Leave the guests' clocks as they were saved.

*--overlay-dir* _DIR_
	Where the overlays go. The default is where the template's do.

*--trust-disks*
	Accept the frozen disks without checking that they hold what they did.

*--disk-dir* _DIR_, *--trust-definition*, *--key-file* _FILE_
	For a template at a _URL_, which is pulled first. See *halite-pull*(1).

*--wait*
	Return only when the clones no longer need the image.

*--json*
	Print an object with *template*, *ephemeral*, *not\_unique*, *clones* and
	*failed*. Each clone has *name*, *uuid*, *state*, *shared*, *renewed*,
	*addresses*, *notes*, *files*, *start\_ms* and *finish\_ms*; each failure has
	*name* and *error*. *--finish* leaves out what concerns the template and the
	start.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# EXIT STATUS

1 if any clone has failed, or on another error; 2 for misuse; else 0.

# SEE ALSO

*halite*(1), *halite-checkpoint*(1), *halite-status*(1), *halited*(8)
