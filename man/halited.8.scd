halited(8)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halited - serve the memory of guests that are being restored

# SYNOPSIS

*halited* [*--socket* _PATH_] [*--group* _GROUP_] [*--user* _USER_] [*--max-workers* _N_]

# DESCRIPTION

When Halite's QEMU restores a guest lazily, it hands the image and the guest's
userfaultfd to *halited*, which answers the guest's page faults and reads the
rest in the background. Each guest gets a worker process, which gives up its
privileges and runs under seccomp. If a worker dies or hangs, QEMU takes over.

*halited* also does two things that an unprivileged QEMU cannot. It passes it
_/dev/userfaultfd_, and it keeps writers off the image, so that a save to the same
file waits until the guest no longer needs it. That is the job of a second process
for each guest, *halite-blocker*, which ends with the restore. Without the daemon,
the domains of _qemu:///system_ save and restore correctly but not lazily.

Where libvirt sends a save file through a pipe, as it does from version 12.1,
*halited* gets the file itself from *libvirt_iohelper* for the QEMU at the other
end. That takes *CAP_SYS_PTRACE*; without it such a restore is not lazy.

For the clones of *halite-clone*(1), a process for each image, *halite-template*,
holds the memory that they share. It ends with the last of them. A clone's managed
save holds only what differs from that image, so it cannot be started without
*halited*, which passes QEMU the image from the catalogue.

While a KVM guest is saved or restored lazily, a process named *halite-uffd* holds
its userfaultfd, so that killing QEMU cannot hang a kernel older than Linux 6.15.

It stays in the foreground and logs to standard error. It accepts a socket from
systemd; it starts at boot, and *halited.socket* starts it on demand.

# OPTIONS

*--socket* _PATH_
	Where to listen, unless systemd passes a socket. The default is _/run/halite/halited.sock_.

*--group* _GROUP_
	The group of the socket, whose mode is 0660. Only root, the daemon's own user
	and members of this group are served. The default is _kvm_, if it exists and
	*halited* runs as root. To use another group under systemd, set *SocketGroup=* in
	*halited.socket* too.

*--user* _USER_
	The user that workers run as, if *halited* runs as root. The default is _nobody_.

*--max-workers* _N_
	How many guests to serve at once. The default is 256.

*--help*, *--version*
	Show a summary of the options, or the version.

# ENVIRONMENT

*HALITE_CATALOGUE*
	The catalogue's root, as for *halite*(1). The default is _/var/lib/halite_. The
	managed saves of clones whose template is under another root hold all of their
	memory.

# SEE ALSO

*halite*(1), *halite-doctor*(1), *halite-setup*(8)
