/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Ethernet frames: bytes in, a struct out, and the few kinds that a stand-in sends. No I/O. */
#ifndef HALITE_NET_PACKET_H
#define HALITE_NET_PACKET_H

#include "halite/net/address.h"

enum {
    DHCP_SERVER_PORT = 67,
    MAX_CLIENT_ID_BYTES = 255,
    MAX_BUILT_BYTES = 600
};

enum packet_kind {
    NET_CHATTER,       /* Malformed, not IP, for a group, or something that awaits no answer. */
    NET_TRAFFIC,       /* Any other unicast IP packet. */
    NET_SOLICITATION,  /* An ARP request or a neighbour solicitation for `target`. */
    NET_ADVERTISEMENT, /* An answer to one, or to packet_build_ping(), that claims `target`. */
    NET_MLD_QUERY,
    NET_DHCP_ACK,
    NET_DHCP_NAK,
};

struct packet {
    enum packet_kind kind;
    struct mac source_mac, destination_mac;
    uint8_t vlan_tag[4]; /* All zero if it has none. */
    struct ip_address source, target;
    uint8_t protocol;
    uint16_t source_port, destination_port; /* 0 unless it is the start of TCP or UDP. */
    uint32_t dhcp_id, lease_s;
};

struct packet packet_parse(const uint8_t *frame, size_t length);

struct built_packet {
    size_t length;
    uint8_t bytes[MAX_BUILT_BYTES];
};

struct dhcp_lease {
    struct ip_address address;
    bool is_guess; /* The address may be static. */
    uint8_t client_id_bytes;
    uint8_t client_id[MAX_CLIENT_ID_BYTES];
};

/* The answer of `mac` to a NET_SOLICITATION. */
struct built_packet packet_build_advertisement(struct mac mac, const struct packet *solicitation);
/* Joins the group in which neighbours ask for this IPv6 address. */
struct built_packet packet_build_mld_report(struct mac mac, struct ip_address address);
/* Asks for this address: RFC 2131's INIT-REBOOT. Not a frame, but only what UDP is to carry. */
struct built_packet packet_build_dhcp_reboot(struct mac mac, struct ip_address address,
                                             uint16_t lease_s, uint32_t id);
/* Asks any server to extend the lease: RFC 2131's REBINDING. */
struct built_packet packet_build_dhcp_request(struct mac mac, const struct dhcp_lease *lease,
                                              uint32_t id);
/* Asks whether `to` has an IPv4 address, and changes no ARP cache: RFC 5227's probe. */
struct built_packet packet_build_arp_probe(struct mac from, struct mac to,
                                           struct ip_address target);
/* An IPv6 echo request to all nodes, which answer from the address that best matches `source`. */
struct built_packet packet_build_ping(struct mac from, struct ip_address source);

#endif
