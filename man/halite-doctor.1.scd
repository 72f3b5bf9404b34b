halite-doctor(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-doctor - check that saves and restores will be lazy

# SYNOPSIS

*halite doctor* [_OPTIONS_] [_DOMAIN_]

# DESCRIPTION

Checks the kernel, userfaultfd, *halited*(8), libvirt and its save format,
AppArmor, Halite's QEMU and, if one is named, the domain. For a running domain it
has QEMU try what a lazy save needs. For one with a managed save, it judges the
machine in that save, which is the one that will start. It also says whether the
guest's clock can be set after a restore, and whether the domain is fit to be a template for
*halite-clone*(1). For that it runs a script in the guest, through its agent. It changes nothing.

It names any file that the domain or one of its checkpoints needs and that is missing,
any that has been deleted or replaced under the running guest, and the checkpoints
that are suspect because they share a file with a damaged one.

Each line is *ok*, a *warning*, or a *problem* with its fix. A problem keeps
checkpoints or restores from working, or from being lazy.

# OPTIONS

*--json*
	Print an object with *lazy-save*, *lazy-restore*, *can-checkpoint* and
	*checks*, a list whose elements have *check*, *result* and *detail*.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# EXIT STATUS

0 if there is no problem, 1 if there is, 2 for misuse.

# SEE ALSO

*halite*(1), *halite-enable*(1), *halite-setup*(8)
