/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A lease that the host takes out in a guest's name, from the dnsmasq on one of its own bridges.
 * dnsmasq pings a new address for 3 s before it offers it, and meanwhile serves no one; but it
 * offers a client's own lease at once. The host looks for another user of the address instead.
 * If any of this fails, the guest only gets its lease later. For any thread.
 */
#ifndef HALITE_NET_RESERVATION_H
#define HALITE_NET_RESERVATION_H

#include "halite/net/address.h"

struct dhcp_range {
    const char *bridge;
    struct ip_address first, last; /* IPv4. */
    GHashTable *taken;             /* The texts of the addresses that the server has given away. */
};

/* Chooses an address, and asks by ARP whether anyone has it. NULL if none is free. */
struct reservation *reservation_probe(const struct dhcp_range *range);

/* Unless someone has answered, asks for a short lease on it. */
void reservation_request(const struct reservation *reservation, struct mac mac);

void reservation_free(struct reservation *reservation);

#endif
