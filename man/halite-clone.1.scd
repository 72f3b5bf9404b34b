halite-clone(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-clone - start new domains from a checkpoint or a running guest, sharing memory

# SYNOPSIS

*halite clone* [_OPTIONS_] [_URL_/]_DOMAIN_@_NAME_ | _FILE_ _NAME_...

*halite clone* [_OPTIONS_] *--count* _N_ [_URL_/]_DOMAIN_@_NAME_ | _FILE_ [_STEM_]

*halite clone* [_OPTIONS_] *--live* _DOMAIN_ _NAME_...

*halite clone* [_OPTIONS_] *--finish* _NAME_...

# DESCRIPTION

Each clone continues from the checkpoint, its _template_, as a domain of its own. Through
*halited*(8), the memory that clones have not written is held once.

A clone's definition is the machine as it ran at the checkpoint, so it keeps that CPU model
and those devices. It gets:

- a new name, UUID, generation id and vsock address, and new MAC addresses;
- a qcow2 overlay on each frozen disk;
- copies of the UEFI variables and the TPM state;
- its own sockets and files for serial ports, channels and displays. They are beside the
  template's, and have the clone's name and the start of its UUID: _web.log_ gives
  _ci-1.3f9a1c02.log_;
- free ports for displays, serial ports and forwards, which *virsh dumpxml* shows.

A clone that fails, or whose hook does, is removed with its files; the others stay. An
interrupt removes the clones that are not finished. A checkpoint in the catalogue that has
clones can be replaced, or deleted with *--force*, and then goes with the last of them.
If the template is in the catalogue, a clone's first checkpoint
there stores only what differs from it.

The command has to run on libvirt's own host and, for qemu:///system, as root.

# STEPS IN THE GUEST

These steps need the guest agent, with *guest-exec*, and a Linux guest with _/bin/sh_ and *ip*.
If the checkpoint shows that the agent cannot take them, the command refuses before it makes
anything. A clone fails with any step but *clock*. Its links are down from before its first
instruction until the steps up to *clock* are done.

*entropy*
	Adds 64 random bytes and reseeds the kernel's generator, which takes *perl* or
	*python3*.

*hostname*
	Sets the clone's name, as a DNS label, also in _/etc/hostname_, and for loopback in
	_/etc/hosts_ and cloud-init's template of that. So that cloud-init does not bring the
	template's name and MACs back, _/etc/cloud/cloud.cfg.d/99\_halite\_clone.cfg_ keeps it
	from setting the host name and the network.

*machine-id*
	Sets the machine id to the clone's UUID.

*ssh-keys*
	Replaces OpenSSH's host keys with new ones of the default size, and removes their
	certificates and any DSA key. If there is another type too, the RSA key is made in the
	background, and OpenSSH from 9.8 on offers it after its next restart.

*mac*
	Binds each NIC's driver again, which reads the new MAC and drops what was set on the
	interface by hand. Puts that MAC in place of the old one in the files of netplan,
	systemd-networkd, NetworkManager, ifupdown, udev and _/etc/sysconfig_. Removes stored
	leases, DUIDs and NetworkManager's secret key. The interfaces keep their names, by
	_/etc/udev/rules.d/70-halite-clone.rules_.

*services*
	Restarts the network's manager, and sshd unless that reads its keys for each connection.
	journald follows 3 s later, or at once if there is a hook; *journalctl --merge* shows what it
	wrote until then. This step is listed only if it fails.

*clock*
	Sets the clock to the host's.

*lease*
	Runs *ifup*, *dhcpcd*, *dhclient* or *udhcpc* where no manager does. Waits up to 3 minutes
	for an IPv4 address on each NIC that had one, or for IPv6 on a NIC that had only that. It
	fails, with the links still down, if the guest's files set a static address that the hook
	does not replace; user-mode networking is exempt.

*hook*
	Runs _/etc/halite/clone-hook_ _NAME_ _UUID_ _TEMPLATE_ if the guest has it, for up to
	10 minutes. Its output goes to _/run/halite-clone-hook.log_. With a static address, it
	runs before the links come up.

# OPTIONS

*--count* _N_
	Make _N_ clones, up to 1000, named _STEM_-1, _STEM_-2 and so on. Names that are
	taken are passed over. The default _STEM_ is the name of the template's domain.

*--live*
	Fork _DOMAIN_, which is running or paused. The command takes a checkpoint of it, with
	the usual pause, and the domain moves to a new overlay. That checkpoint serves only
	these clones: it is not traced, pushed or restored. Once libvirt knows none of them,
	none is saved and their overlays are gone, *halite-serve*(1) deletes it and merges the overlay. A name that
	is taken is refused before the pause. Also works with *--count*.

*--ephemeral*
	Make transient domains, whose files are removed when they stop. The files of
	one that has been saved, migrated, checkpointed or defined stay. Those of one that has
	been forked go with its last fork.

*--private*
	Give each clone its own memory, in huge pages, and share none.

*--paused*
	Leave the clones paused, with their links down and their guests unchanged. This needs
	no agent.

*--finish*
	Resume clones that were made with *--paused*, and take the steps in their guests.
	One that fails is not removed, and one without a usable agent is not resumed.

*--allow-duplicate-identity*
	Accept clones whose steps fail or cannot be taken, except for a hook that fails. They may
	share keys, random numbers and addresses with the template and each other. Where the agent
	cannot run a script, each NIC is unplugged and plugged again, which needs ACPI hot-plug and
	waits for all memory. If the guest does not give up a NIC, that stays cut off until the
	clone is shut down and started. User-mode networking is left alone in a domain that has no
	channel for an agent.

*--keep-clock*
	Leave the guests' clocks as they were saved.

*--overlay-dir* _DIR_
	Where the overlays go. The default is where the template's do.

*--trust-disks*
	Accept the frozen disks without checking that they hold what they did.

*--disks* *auto*|*lazy*|*pull*
	For a template at a _URL_, as for *halite-restore*(1). Memory from a bucket arrives
	after the start too, and is shared as usual. It stays out of the catalogue until
	*halite-pull*(1) brings it there.

*--disk-dir* _DIR_, *--trust-definition*, *--key-file* _FILE_
	For a template at a _URL_. See *halite-pull*(1).

*--wait*
	Return only when the clones no longer need the image.

*--json*
	Print an object with *template*, *ephemeral*, *not\_unique*, *clones* and
	*failed*. Each clone has *name*, *uuid*, *state*, *shared*, *renewed*,
	*failed\_steps*, *addresses*, *notes*, *files*, *start\_ms* and *finish\_ms*; each
	failure has *name*, *renewed*, *failed\_steps* and *error*. *--live* adds the parent's
	*pause-us*. *--finish* leaves out what concerns the template and the
	start.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# EXIT STATUS

1 if any clone has failed, or on another error; 2 for misuse; else 0.

# SEE ALSO

*halite*(1), *halite-checkpoint*(1), *halite-status*(1), *halited*(8)
