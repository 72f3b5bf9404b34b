halite-list(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-list - show the checkpoints and clones of a domain, or of all

# SYNOPSIS

*halite list* [_OPTIONS_] [_DOMAIN_|_URL_]

# DESCRIPTION

Shows the catalogue as a tree, each checkpoint beneath the one that it came from. Only
side branches are indented. An asterisk marks the one that the domain's present state is
based on.

SIZE is what a checkpoint added: its memory, and the overlays that it froze. FREES
is about what deleting it alone would give back, which is less where others need
its data.

The clones of those checkpoints follow, as far as libvirt knows them. Without _DOMAIN_, the
clones of checkpoint files come last. A name such as _warm~3f9a1c02_ is that of a checkpoint
which was deleted or replaced, or was taken by *halite clone --live*. It is kept only for
its clones, and no command takes it.

The catalogue goes by a domain's UUID, so it follows *virsh domrename*. A domain that
libvirt no longer knows is listed under its last name. This command
changes nothing, and waits for no other.

With _URL_, it shows what *halite-push*(1) has put there. A directory needs a slash in
its name, as in _./backup_. MEMORY is the size of the checkpoint's own image, without
what that takes from earlier ones. Any _holds_ follow: each keeps a disk there while some
host runs a guest on it. See *--release-hold* in *halite-prune*(1).

# OPTIONS

*--json*
	Print an object with *domains*. Each has *domain*, *uuid*, *state*, *current*,
	*template* (null unless it is a clone),
	*size\_bytes* and *checkpoints*, oldest first. Each of those has *name*,
	*description*, *created*, *parent*, *state*, *size\_bytes*, *frees\_bytes*,
	*file* (its memory, or null), *disks* (each with *target*, and *layers* from the
	top), *left\_out*, *deleted* and *clones* (each with *name*, *uuid*, *state* and
	*ephemeral*). Without an operand there are also *files*: the checkpoint files that have
	clones, each with its path as *name*, and *clones*.
	For _URL_, the object also has *url* and *holds* (each with *name*, *host* and
	*created*), and a checkpoint has
	*host*, which pushed it, and *memory\_bytes*, and its disks *capacity\_bytes*, in place
	of what describes this host.

*--key-file* _FILE_
	The key that the checkpoints at _URL_ are encrypted with. See *halite-push*(1).

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# EXIT STATUS

1 if a domain's catalogue or a checkpoint at _URL_ cannot be read, or on another error;
2 for misuse; else 0. What can be read is listed all the same, also with *--json*.

# SEE ALSO

*halite*(1), *halite-checkpoint*(1), *halite-delete*(1)
