/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Every byte is read through a decoder, which knows where the frame ends. Lengths and checksums
 * within the frame are ignored: with offloading, they need not be filled in yet.
 */
#include "halite/net/packet.h"

#include <net/ethernet.h>
#include <net/if_arp.h>
#include <netinet/icmp6.h>
#include <netinet/ip.h>
#include <netinet/ip_icmp.h>
#include <netinet/tcp.h>

#include "halite/base/bytes.h"

enum {
    ARP_BYTES = 28,
    IPV4_BYTES = 20,
    IPV6_BYTES = 40,
    TCP_BYTES = 20,
    UDP_BYTES = 8,
    ICMP_BYTES = 8,
    IPV6_FRAGMENT_OFFSET = 0xfff8,
    ON_LINK_HOPS = 255,
    PING_ID = 0x6861,

    DHCP_CLIENT_PORT = 68,
    DHCPV6_CLIENT_PORT = 546,
    DHCP_AT_ID = 4,
    DHCP_AT_CLIENT_ADDRESS = 12,
    DHCP_AT_MAC = 28,
    DHCP_AT_COOKIE = 236,
    DHCP_BYTES = 240,
    BOOTP_LEAST_BYTES = 300,
    DHCP_OPTION_ADDRESS = 50,
    DHCP_OPTION_LEASE_TIME = 51,
    DHCP_OPTION_TYPE = 53,
    DHCP_OPTION_CLIENT_ID = 61,
    DHCP_OPTION_END = 255,
    DHCP_REQUEST = 3,
    DHCP_ACK = 5,
    DHCP_NAK = 6,
};

#define BE16(value) (uint8_t)((value) >> 8), (uint8_t)(value)

static const uint8_t arp_for_ipv4[] = { BE16(ARPHRD_ETHER), BE16(ETHERTYPE_IP), ETH_ALEN, 4 };
static const uint8_t dhcp_cookie[] = { 99, 130, 83, 99 };
static const struct ip_address all_nodes = { 16, { 0xff, 2, [15] = 1 } };

static uint16_t load_be16(const uint8_t *at)
{
    return at[0] << 8 | at[1];
}

static uint32_t load_be32(const uint8_t *at)
{
    return (uint32_t)load_be16(at) << 16 | load_be16(at + 2);
}

static enum packet_kind parse_arp(struct halite_decoder *in, struct packet *packet)
{
    const uint8_t *arp = halite_get_bytes(in, ARP_BYTES);

    if (!arp || memcmp(arp, arp_for_ipv4, sizeof(arp_for_ipv4)) != 0) {
        return NET_CHATTER;
    }
    /* An announcement is a request for the sender's own address. */
    bool asks = load_be16(arp + 6) == ARPOP_REQUEST && memcmp(arp + 14, arp + 24, 4) != 0;

    packet->source = ip_from_bytes(arp + 14, 4);
    packet->target = asks ? ip_from_bytes(arp + 24, 4) : packet->source;
    return asks ? NET_SOLICITATION : NET_ADVERTISEMENT;
}

static enum packet_kind parse_dhcp(struct halite_decoder *in, struct packet *packet)
{
    const uint8_t *fixed = halite_get_bytes(in, DHCP_BYTES), *code;
    uint8_t type = 0;

    if (!fixed || memcmp(fixed + DHCP_AT_COOKIE, dhcp_cookie, sizeof(dhcp_cookie)) != 0) {
        return NET_CHATTER;
    }
    packet->dhcp_id = load_be32(fixed + DHCP_AT_ID);
    while ((code = halite_get_bytes(in, 1)) && *code != DHCP_OPTION_END) {
        const uint8_t *length = *code ? halite_get_bytes(in, 1) : NULL;
        const uint8_t *value = length ? halite_get_bytes(in, *length) : NULL;

        if (value && *code == DHCP_OPTION_TYPE && *length == 1) {
            type = *value;
        } else if (value && *code == DHCP_OPTION_LEASE_TIME && *length == 4) {
            packet->lease_s = load_be32(value);
        }
    }
    return type == DHCP_ACK ? NET_DHCP_ACK : type == DHCP_NAK ? NET_DHCP_NAK : NET_CHATTER;
}

static enum packet_kind parse_icmpv6(struct halite_decoder *in, struct packet *packet, uint8_t hops)
{
    const uint8_t *icmp = halite_get_bytes(in, ICMP_BYTES), *target = halite_get_bytes(in, 16);

    switch (icmp ? icmp[0] : 0) {
    case ICMP6_ECHO_REQUEST:
        return NET_TRAFFIC;
    case ICMP6_ECHO_REPLY:
        packet->target = packet->source;
        return load_be16(icmp + 4) == PING_ID ? NET_ADVERTISEMENT : NET_CHATTER;
    case MLD_LISTENER_QUERY:
        return NET_MLD_QUERY;
    case ND_NEIGHBOR_SOLICIT:
    case ND_NEIGHBOR_ADVERT:
        if (target && hops == ON_LINK_HOPS) {
            packet->target = ip_from_bytes(target, 16);
            return icmp[0] == ND_NEIGHBOR_SOLICIT ? NET_SOLICITATION : NET_ADVERTISEMENT;
        }
        return NET_CHATTER;
    default:
        return NET_CHATTER;
    }
}

static enum packet_kind parse_transport(struct halite_decoder *in, struct packet *packet)
{
    bool is_tcp = packet->protocol == IPPROTO_TCP;

    if (!is_tcp && packet->protocol != IPPROTO_UDP) {
        return NET_TRAFFIC;
    }
    const uint8_t *header = halite_get_bytes(in, is_tcp ? TCP_BYTES : UDP_BYTES);

    if (!header || (is_tcp && header[13] & TH_RST)) {
        return NET_CHATTER;
    }
    packet->source_port = load_be16(header);
    packet->destination_port = load_be16(header + 2);
    if (!is_tcp && packet->destination_port == DHCP_CLIENT_PORT) {
        return parse_dhcp(in, packet);
    }
    return !is_tcp && packet->destination_port == DHCPV6_CLIENT_PORT ? NET_CHATTER : NET_TRAFFIC;
}

static enum packet_kind parse_ipv4(struct halite_decoder *in, struct packet *packet,
                                   struct ip_address *destination)
{
    const uint8_t *ip = halite_get_bytes(in, IPV4_BYTES);
    size_t header_bytes = ip ? (ip[0] & 15) * 4 : 0;

    if (header_bytes < IPV4_BYTES || ip[0] >> 4 != 4 ||
        !halite_get_bytes(in, header_bytes - IPV4_BYTES)) {
        return NET_CHATTER;
    }
    packet->protocol = ip[9];
    packet->source = ip_from_bytes(ip + 12, 4);
    *destination = ip_from_bytes(ip + 16, 4);
    if (load_be16(ip + 6) & IP_OFFMASK) {
        return NET_TRAFFIC;
    }
    if (packet->protocol == IPPROTO_ICMP || packet->protocol == IPPROTO_IGMP) {
        const uint8_t *icmp = halite_get_bytes(in, ICMP_BYTES);

        return icmp && packet->protocol == IPPROTO_ICMP && icmp[0] == ICMP_ECHO ? NET_TRAFFIC
                                                                                : NET_CHATTER;
    }
    return parse_transport(in, packet);
}

static enum packet_kind parse_ipv6(struct halite_decoder *in, struct packet *packet,
                                   struct ip_address *destination)
{
    const uint8_t *ip = halite_get_bytes(in, IPV6_BYTES);

    if (!ip || ip[0] >> 4 != 6) {
        return NET_CHATTER;
    }
    packet->protocol = ip[6];
    packet->source = ip_from_bytes(ip + 8, 16);
    *destination = ip_from_bytes(ip + 24, 16);
    while (packet->protocol == IPPROTO_HOPOPTS || packet->protocol == IPPROTO_ROUTING ||
           packet->protocol == IPPROTO_DSTOPTS || packet->protocol == IPPROTO_FRAGMENT) {
        bool is_fragment = packet->protocol == IPPROTO_FRAGMENT;
        const uint8_t *extension = halite_get_bytes(in, 8);

        if (!extension || !halite_get_bytes(in, is_fragment ? 0 : extension[1] * 8)) {
            return NET_CHATTER;
        }
        packet->protocol = extension[0];
        if (is_fragment && load_be16(extension + 2) & IPV6_FRAGMENT_OFFSET) {
            return NET_TRAFFIC;
        }
    }
    return packet->protocol == IPPROTO_ICMPV6 ? parse_icmpv6(in, packet, ip[7])
                                              : parse_transport(in, packet);
}

struct packet packet_parse(const uint8_t *frame, size_t length)
{
    struct halite_decoder in = { .at = frame, .left = length };
    struct packet packet = { .kind = NET_CHATTER };
    struct ip_address destination = { 0 };
    const uint8_t *type = halite_get_bytes(&in, ETH_HLEN) ? frame + 2 * ETH_ALEN : NULL;

    if (!type) {
        return packet;
    }
    memcpy(&packet.destination_mac, frame, ETH_ALEN);
    memcpy(&packet.source_mac, frame + ETH_ALEN, ETH_ALEN);
    if (load_be16(type) == ETHERTYPE_VLAN && halite_get_bytes(&in, sizeof(packet.vlan_tag))) {
        memcpy(packet.vlan_tag, type, sizeof(packet.vlan_tag));
        type += sizeof(packet.vlan_tag);
    }
    if (load_be16(type) == ETHERTYPE_ARP) {
        packet.kind = parse_arp(&in, &packet);
    } else if (load_be16(type) == ETHERTYPE_IP) {
        packet.kind = parse_ipv4(&in, &packet, &destination);
    } else if (load_be16(type) == ETHERTYPE_IPV6) {
        packet.kind = parse_ipv6(&in, &packet, &destination);
    }
    if (packet.kind == NET_TRAFFIC && (frame[0] & 1 || !ip_is_unicast(destination))) {
        packet.kind = NET_CHATTER;
    }
    return packet;
}

static void put(struct built_packet *out, const void *bytes, size_t length)
{
    g_assert(length <= sizeof(out->bytes) - out->length);
    memcpy(out->bytes + out->length, bytes, length);
    out->length += length;
}

#define PUT(out, ...)                                                                              \
    put(out, (const uint8_t[]){ __VA_ARGS__ }, sizeof((const uint8_t[]){ __VA_ARGS__ }))

static uint32_t add_words(uint32_t sum, const uint8_t *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        sum += i % 2 ? bytes[i] : bytes[i] << 8;
    }
    return sum;
}

static void store_checksum(uint8_t *at, uint32_t sum)
{
    while (sum >> 16) {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    memcpy(at, (const uint8_t[]){ BE16(~sum) }, 2);
}

/* `answered`, which may be NULL, gives the VLAN. */
static struct built_packet begin(struct mac from, struct mac to, const struct packet *answered,
                                 uint16_t type)
{
    struct built_packet out = { 0 };

    put(&out, &to, ETH_ALEN);
    put(&out, &from, ETH_ALEN);
    if (answered && answered->vlan_tag[0]) {
        put(&out, answered->vlan_tag, sizeof(answered->vlan_tag));
    }
    PUT(&out, BE16(type));
    return out;
}

static struct mac mac_of_group(struct ip_address group)
{
    const uint8_t *b = group.bytes;

    return (struct mac){ { 0x33, 0x33, b[12], b[13], b[14], b[15] } };
}

static void put_arp(struct built_packet *out, uint16_t operation, struct mac sender_mac,
                    struct ip_address sender, struct mac target_mac, struct ip_address target)
{
    put(out, arp_for_ipv4, sizeof(arp_for_ipv4));
    PUT(out, BE16(operation));
    put(out, &sender_mac, ETH_ALEN);
    put(out, sender.bytes, 4);
    put(out, &target_mac, ETH_ALEN);
    put(out, target.bytes, 4);
}

static void put_icmpv6(struct built_packet *out, struct ip_address source,
                       struct ip_address destination, const struct built_packet *icmp)
{
    /* MLD goes one hop, with a router alert. */
    static const uint8_t alert[] = { IPPROTO_ICMPV6, 0, 5, 2, 0, 0, 1, 0 };
    size_t alert_bytes = icmp->bytes[0] == MLD_LISTENER_REPORT ? sizeof(alert) : 0;
    uint32_t sum = add_words(IPPROTO_ICMPV6 + icmp->length, icmp->bytes, icmp->length);

    PUT(out, 0x60, 0, 0, 0, BE16(alert_bytes + icmp->length),
        alert_bytes ? IPPROTO_HOPOPTS : IPPROTO_ICMPV6, alert_bytes ? 1 : ON_LINK_HOPS);
    put(out, source.bytes, 16);
    put(out, destination.bytes, 16);
    sum = add_words(sum, out->bytes + out->length - 32, 32);
    put(out, alert, alert_bytes);
    put(out, icmp->bytes, icmp->length);
    store_checksum(out->bytes + out->length - icmp->length + 2, sum);
}

struct built_packet packet_build_advertisement(struct mac mac, const struct packet *solicitation)
{
    enum {
        SOLICITED = 0x40,
        OVERRIDE = 0x20
    };
    struct ip_address target = solicitation->target, asker = solicitation->source;
    struct mac asker_mac = solicitation->source_mac;
    struct built_packet out, icmp = { 0 };

    if (target.length == 4) {
        out = begin(mac, asker_mac, solicitation, ETHERTYPE_ARP);
        put_arp(&out, ARPOP_REPLY, mac, target, asker_mac, asker);
        return out;
    }
    /* One that checks for duplicates has no address yet. */
    bool is_direct = ip_is_unicast(asker);

    out = begin(mac, is_direct ? asker_mac : mac_of_group(all_nodes), solicitation, ETHERTYPE_IPV6);
    PUT(&icmp, ND_NEIGHBOR_ADVERT, 0, 0, 0, (is_direct ? SOLICITED : 0) | OVERRIDE, 0, 0, 0);
    put(&icmp, target.bytes, 16);
    PUT(&icmp, ND_OPT_TARGET_LINKADDR, 1);
    put(&icmp, &mac, ETH_ALEN);
    put_icmpv6(&out, target, is_direct ? asker : all_nodes, &icmp);
    return out;
}

struct built_packet packet_build_mld_report(struct mac mac, struct ip_address address)
{
    const uint8_t *b = address.bytes;
    struct ip_address group = { 16, { 0xff, 2, [11] = 1, 0xff, b[13], b[14], b[15] } };
    struct built_packet out = begin(mac, mac_of_group(group), NULL, ETHERTYPE_IPV6), icmp = { 0 };

    PUT(&icmp, MLD_LISTENER_REPORT, 0, 0, 0, 0, 0, 0, 0);
    put(&icmp, group.bytes, 16);
    put_icmpv6(&out, ip_link_local(mac), group, &icmp);
    return out;
}

/* All but the end of its options. `present` is the address that the client has, if any. */
static struct built_packet begin_dhcp_request(struct mac mac, struct ip_address present,
                                              uint32_t id)
{
    struct built_packet dhcp = { DHCP_AT_COOKIE,
                                 { 1, ARPHRD_ETHER, ETH_ALEN, 0, BE16(id >> 16), BE16(id) } };

    memcpy(dhcp.bytes + DHCP_AT_CLIENT_ADDRESS, present.bytes, 4);
    memcpy(dhcp.bytes + DHCP_AT_MAC, &mac, ETH_ALEN);
    put(&dhcp, dhcp_cookie, sizeof(dhcp_cookie));
    PUT(&dhcp, DHCP_OPTION_TYPE, 1, DHCP_REQUEST);
    return dhcp;
}

static void end_dhcp(struct built_packet *dhcp)
{
    PUT(dhcp, DHCP_OPTION_END);
    dhcp->length = MAX(dhcp->length, BOOTP_LEAST_BYTES);
}

struct built_packet packet_build_dhcp_reboot(struct mac mac, struct ip_address address,
                                             uint16_t lease_s, uint32_t id)
{
    struct built_packet dhcp = begin_dhcp_request(mac, (struct ip_address){ 0 }, id);

    PUT(&dhcp, DHCP_OPTION_ADDRESS, 4);
    put(&dhcp, address.bytes, 4);
    PUT(&dhcp, DHCP_OPTION_LEASE_TIME, 4, 0, 0, BE16(lease_s));
    end_dhcp(&dhcp);
    return dhcp;
}

struct built_packet packet_build_dhcp_request(struct mac mac, const struct dhcp_lease *lease,
                                              uint32_t id)
{
    static const struct mac everyone = { { 0xff, 0xff, 0xff, 0xff, 0xff, 0xff } };
    struct built_packet out = begin(mac, everyone, NULL, ETHERTYPE_IP);
    struct built_packet dhcp = begin_dhcp_request(mac, lease->address, id);

    if (lease->client_id_bytes) {
        PUT(&dhcp, DHCP_OPTION_CLIENT_ID, lease->client_id_bytes);
        put(&dhcp, lease->client_id, lease->client_id_bytes);
    }
    end_dhcp(&dhcp);
    PUT(&out, 0x45, 0, BE16(IPV4_BYTES + UDP_BYTES + dhcp.length), 0, 0, 0, 0, IPDEFTTL,
        IPPROTO_UDP, 0, 0);
    put(&out, lease->address.bytes, 4);
    put(&out, &everyone, 4);
    store_checksum(out.bytes + ETH_HLEN + 10, add_words(0, out.bytes + ETH_HLEN, IPV4_BYTES));
    PUT(&out, BE16(DHCP_CLIENT_PORT), BE16(DHCP_SERVER_PORT), BE16(UDP_BYTES + dhcp.length), 0, 0);
    put(&out, dhcp.bytes, dhcp.length);
    return out;
}

struct built_packet packet_build_arp_probe(struct mac from, struct mac to, struct ip_address target)
{
    struct built_packet out = begin(from, to, NULL, ETHERTYPE_ARP);

    put_arp(&out, ARPOP_REQUEST, from, (struct ip_address){ 0 }, (struct mac){ 0 }, target);
    return out;
}

struct built_packet packet_build_ping(struct mac from, struct ip_address source)
{
    struct built_packet out = begin(from, mac_of_group(all_nodes), NULL, ETHERTYPE_IPV6);
    struct built_packet icmp = { ICMP_BYTES, { ICMP6_ECHO_REQUEST, 0, 0, 0, BE16(PING_ID) } };

    put_icmpv6(&out, source, all_nodes, &icmp);
    return out;
}
