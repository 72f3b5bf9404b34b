halite-park(1)
; SPDX-License-Identifier: LGPL-2.1-or-later

# NAME

halite-park - save and stop a domain until traffic comes for it

# SYNOPSIS

*halite park* [_OPTIONS_] _DOMAIN_

# DESCRIPTION

Makes a managed save of the domain, and returns once traffic would wake it.
Meanwhile *halite-serve*(1) has a port on each of the domain's bridges, named
_park_ and ten digits. There it answers ARP and neighbour discovery for the guest, and
renews its DHCP lease. At the first packet for the guest it starts the domain, sets the
clock through the guest agent, and delivers the packets that it has held.

The command first waits up to 5 seconds for the guest to be quiet, so that no request is
left unanswered. A guest that has traffic until the end, or during the save, is woken again at
once. On a bridge with STP, as that of libvirt's default network, the command also waits
until the new port forwards. Waking does not wait for STP.

It takes root and qemu:///system. The domain must be persistent and run with Halite, and each
of its interfaces whose link is up must be on a Linux bridge. If the command fails, the
guest runs on. If it is interrupted, the service completes the parking.

*virsh start* resumes a parked guest too. That, *virsh managedsave-remove* and *virsh
undefine --managed-save* end the parking.

# OPTIONS

The first three are kept in the domain's metadata, and apply until they are given again.

*--after* _TIME_
	Do not park it now, but whenever it has been idle this long, such as *90s*, *10m* or
	*2h*. *never* ends that, and does not wake it.

	A guest is idle while it uses at most 5% of a processor, 2 disk requests and 64 KiB
	a second, and has no unicast traffic but its own DHCP and NTP. It is not parked while
	it is paused, has a console open or a job running, or has no known address.
	It wakes with *unpack=on-demand*, unless *halite-enable*(1) has set *--unpack*.

*--port* _PORTS_
	Wake it only for these TCP and UDP ports, such as *22,8000-8099*; up to 32 numbers or
	ranges. It may be repeated. The default, *any*, includes ping and other IP protocols.

*--address* _IP_
	Answer for this address too, on the first interface. It may be repeated. With
	*auto*, the default, there are only the addresses that Halite finds.

*--json*
	Print an object with *domain*, *uuid* and *parking*, which is as in *halite-status*(1), or
	null if there is nothing to say.

*-c*, *--connect* _URI_
	The libvirt to use. The default is that of *virsh*(1): *LIBVIRT\_DEFAULT\_URI* if it is set.

*-h*, *--help*
	Show a summary of the options.

# METADATA

```
<park:policy xmlns:park="urn:halite:park:1"
             after="10m" ports="22,443" addresses="192.0.2.10"/>
```

A clone inherits *after* and *ports*. For a domain that has got this element in another way, as from *virsh
define*, run *halite status* once to put it into effect.

# SEE ALSO

*halite*(1), *halite-wake*(1), *halite-status*(1), *halite-serve*(1)
