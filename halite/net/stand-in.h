/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Stands in for one NIC of a parked guest: frames and the time go in, frames and a report come out.
 * It has two sides, a port of its own on the guest's bridge, and the guest's tap while there is
 * one. On both, a frame starts with a virtio-net header. See docs/internals/parking.md.
 */
#ifndef HALITE_NET_STAND_IN_H
#define HALITE_NET_STAND_IN_H

#include "halite/net/packet.h"

enum {
    VNET_HEADER_BYTES = 10,
    MAX_HELD_FRAMES = 256,
    MAX_HELD_BYTES = 256 * 1024,
    MAX_HELD_S = 120 /* About as long as TCP tries to connect. */
};

enum stand_in_mode {
    STAND_IN_WATCH,   /* The guest runs. Its traffic and its addresses are noted. */
    STAND_IN_PROBE,   /* The same, after asking it for its addresses anew. */
    STAND_IN_PARKED,  /* Answers for it, renews its lease, and holds what should wake it. */
    STAND_IN_WAKING,  /* Holds all that is for it. Going back to parked drops that. */
    STAND_IN_DELIVER, /* Passes on what is held, and whatever else is for it. */
    STAND_IN_RELAY,   /* Carries its traffic both ways, for as long as STP blocks its own port. */
};

enum stand_in_side {
    SIDE_BRIDGE,
    SIDE_GUEST
};

struct stand_in_config {
    enum stand_in_mode mode;
    struct mac mac, host_mac;
    struct ip_set addresses, host_addresses;
    struct port_set ports;
    struct dhcp_lease lease; /* Without an address, none is renewed. */
};

/* Times are monotonic, and 0 for never. */
struct stand_in_report {
    int64_t traffic_us; /* The latest on the guest's tap. */
    int64_t wanted_us;  /* When `cause` came. */
    struct packet cause;
    struct ip_set learned;
    struct ip_set lost; /* Its addresses that others have now, and for which it does not answer. */
};

struct stand_in {
    void (*send)(struct stand_in *stand_in, enum stand_in_side to, const uint8_t *frame,
                 size_t length);
    struct stand_in_config config;
    struct stand_in_report report;
    GQueue held;
    size_t held_bytes;
    int64_t renewal_us; /* When stand_in_renew() is due, or 0. */
    uint32_t retry_s, dhcp_id;
};

/* It starts as zeros, but for `send`. */
void stand_in_configure(struct stand_in *stand_in, const struct stand_in_config *config,
                        int64_t now_us);
void stand_in_receive(struct stand_in *stand_in, enum stand_in_side from, const uint8_t *frame,
                      size_t length, int64_t now_us);
void stand_in_renew(struct stand_in *stand_in, int64_t now_us);
void stand_in_clear(struct stand_in *stand_in);

#endif
