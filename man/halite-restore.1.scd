halite-restore(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-restore - bring a domain back from a save or a checkpoint

# SYNOPSIS

*halite restore* [_OPTIONS_] _FILE_

# DESCRIPTION

A file from *virsh save* or *halite-save*(1) is restored as *virsh restore* does.

For a file from *halite-checkpoint*(1), it checks that the frozen disks have not
been written since, makes a new overlay on each, restores the guest on those, and
points the domain's definition at them. It never deletes the overlays that the
domain had before, and prints their names.

# OPTIONS

*--force*
	If the domain is running, power it off first. This is for checkpoints only: a
	save does not hold the disks as they were.

*--paused*, *--running*
	The state to leave the domain in. The default is the state that it had.

*--overlay-dir* _DIR_
	Where the overlays go. The default is where the checkpoint put its own.

*--trust-disks*
	Accept frozen disks whose size or modification time has changed, as after a
	copy. If their contents have changed, the guest will corrupt its file systems.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# SEE ALSO

*halite*(1), *halite-checkpoint*(1), *halite-status*(1)
