/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* MAC addresses, IP addresses and ranges of ports, and their texts. */
#ifndef HALITE_NET_ADDRESS_H
#define HALITE_NET_ADDRESS_H

#include <netinet/in.h>

#include "halite/base/glib.h"

enum {
    MAX_ADDRESSES = 32,
    MAX_PORT_RANGES = 32
};

struct mac {
    uint8_t bytes[6];
};

struct ip_address {
    uint8_t length; /* 4 or 16; 0 for no address. */
    uint8_t bytes[16];
};

struct ip_set {
    unsigned count;
    struct ip_address addresses[MAX_ADDRESSES];
};

/* TCP and UDP ports. An empty one stands for all traffic. */
struct port_set {
    unsigned count;
    struct {
        uint16_t first, last;
    } ranges[MAX_PORT_RANGES];
};

/* Returned by value, so that ip_format(address).text can be an argument. */
struct address_text {
    char text[INET6_ADDRSTRLEN];
};

/* All zero if the text is none. */
struct mac mac_parse(const char *text);
struct address_text mac_format(struct mac mac);
bool mac_equal(struct mac a, struct mac b);

struct ip_address ip_from_bytes(const void *bytes, size_t length);
struct ip_address ip_parse(const char *text);
struct address_text ip_format(struct ip_address address);
/* Not unspecified, loopback, multicast or broadcast. */
bool ip_is_unicast(struct ip_address address);
bool ip_is_link_local(struct ip_address address);
/* The one that IPv6 derives from a MAC. */
struct ip_address ip_link_local(struct mac mac);

bool ip_set_has(const struct ip_set *set, struct ip_address address);
/* Unless it is there, is not unicast, or the set is full. */
void ip_set_add(struct ip_set *set, struct ip_address address);
void ip_set_merge(struct ip_set *set, const struct ip_set *more);

/* Takes "22", "80,443,8000-8099", and "any" or "" for the empty set. */
bool port_set_parse(const char *text, struct port_set *set);
bool port_set_has(const struct port_set *set, uint16_t port);

#endif
