halite-setup(8)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-setup - connect an installed Halite to systemd and AppArmor

# SYNOPSIS

*halite-setup* [*--remove*]

# DESCRIPTION

Enables and starts *halited.socket*, creating the group _kvm_ if there is none.
It also enables *halited.service*, so that guests which resume at boot find it
running. It does the same for *halite-serve.socket* and *halite-serve.service*.

Where libvirt has AppArmor profiles, it makes them include Halite's rules, and
reloads the daemons' profiles. Domains get the rules when they next start.

The package and _scripts/install_ run it. Run it again after installing libvirt
or AppArmor. It needs root.

# OPTIONS

*--remove*
	Stop and disable both services, stop periodic checkpoints, and take the rules out again.

*-h*, *--help*
	Show a summary of the options.

# FILES

_PREFIX/share/halite/apparmor/_
	Halite's rules for the profiles of QEMU and libvirtd.

_/etc/apparmor.d/abstractions/libvirt-qemu.d/halite_
	Includes the rules for QEMU.

_/etc/apparmor.d/local/abstractions/libvirt-qemu_
	Gets a line that does the same, if libvirt does not read that directory, as
	on Debian 12.

_/etc/apparmor.d/local/usr.sbin.libvirtd_, _/etc/apparmor.d/local/usr.sbin.virtqemud_
	Each gets a line that lets the daemon run Halite's QEMU.

# SEE ALSO

*halited*(8), *halite-serve*(1), *halite-doctor*(1)
