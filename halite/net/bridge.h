/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Linux bridges and their ports, through netlink. Devices go by their names. */
#ifndef HALITE_NET_BRIDGE_H
#define HALITE_NET_BRIDGE_H

#include <linux/if_bridge.h>
#include <net/if.h>

#include "halite/net/address.h"

struct link {
    int index;
    uint32_t mtu;
    struct mac mac;
    bool is_up;
    int bridge_index; /* 0 unless it is a port of a Linux bridge. */
    bool is_forwarding, is_isolated;
    bool is_about_to_forward; /* Listening or learning, which the kernel ends by a timer. */
};

bool link_query(const char *name, struct link *link, struct halite_error *err);

/* Adds the addresses that the host has on a device. */
void link_find_addresses(int index, struct ip_set *addresses);
/* Adds those that its neighbour cache has for a MAC there. */
void link_find_neighbour(int index, struct mac mac, struct ip_set *addresses);

/* Makes the tap, or else opens another queue of it. It goes with its last fd. */
int tap_open(const char *name, struct halite_error *err);

/*
 * A socket that reads the frames on a guest's tap, and writes frames to the guest. With
 * `is_for_relay` it reads only what the guest sends, and nothing whose VLAN tag it would lose.
 */
int tap_capture(const char *name, bool is_for_relay, struct halite_error *err);

/* A port's VLANs, as struct bridge_vlan_info. */
GArray *bridge_find_vlans(int port_index, struct halite_error *err);

struct port_settings {
    struct mac mac;
    bool is_isolated;
    const GArray *vlans;
};

/* The bridge learns nothing from this port, so nothing leads there once it is not wanted. */
bool bridge_add_port(const char *bridge, const char *port, const struct port_settings *settings,
                     struct halite_error *err);

/* Sends a MAC's frames to this port, even while they come from another; or ends that. */
bool bridge_divert(const char *port, struct mac mac, bool diverts, struct halite_error *err);

/*
 * Has a new port forward at once, as an edge port does. STP still blocks it if it finds a loop, so
 * this is for a port that cannot make one. If it fails, the port only forwards later.
 */
void bridge_skip_forward_delay(const char *port);

/* Waits for STP, for as long as that can take with its default timers. */
bool bridge_await_forwarding(const char *port, struct halite_error *err);

#endif
