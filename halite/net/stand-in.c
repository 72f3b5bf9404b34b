/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/net/stand-in.h"

enum {
    FIRST_RENEWAL_S = 2,
    LAST_RETRY_S = 64,
    LEAST_RENEWAL_S = 10,
    MOST_RENEWAL_S = 24 * 3600,
    MAX_PROBED_SUBNETS = 2 /* The guest's tap queues 1000 frames. */
};

struct held_frame {
    int64_t arrived_us;
    size_t length;
    uint8_t bytes[];
};

static int64_t after(int64_t now_us, uint32_t seconds)
{
    return now_us + (int64_t)seconds * G_USEC_PER_SEC;
}

static void send_built(struct stand_in *s, enum stand_in_side to, struct built_packet packet)
{
    uint8_t frame[VNET_HEADER_BYTES + MAX_BUILT_BYTES] = { 0 };

    memcpy(frame + VNET_HEADER_BYTES, packet.bytes, packet.length);
    s->send(s, to, frame, VNET_HEADER_BYTES + packet.length);
}

/* Lets go of the frames that arrived by then. */
static void release(struct stand_in *s, int64_t until_us, bool delivers)
{
    for (struct held_frame *held;
         (held = g_queue_peek_head(&s->held)) && held->arrived_us <= until_us;
         g_free(g_queue_pop_head(&s->held))) {
        if (delivers) {
            s->send(s, SIDE_GUEST, held->bytes, held->length);
        }
        s->held_bytes -= held->length;
    }
}

static void expire(struct stand_in *s, int64_t now_us)
{
    release(s, now_us - after(0, MAX_HELD_S), false);
}

static void hold(struct stand_in *s, const uint8_t *frame, size_t length, int64_t now_us)
{
    expire(s, now_us);
    if (s->held.length < MAX_HELD_FRAMES && length <= MAX_HELD_BYTES - s->held_bytes) {
        struct held_frame *held = g_malloc(sizeof(*held) + length);

        *held = (struct held_frame){ now_us, length };
        memcpy(held->bytes, frame, length);
        g_queue_push_tail(&s->held, held);
        s->held_bytes += length;
    }
}

void stand_in_clear(struct stand_in *s)
{
    release(s, INT64_MAX, false);
    s->report.wanted_us = 0;
}

/* For a guest without an agent or a lease, to which the host has not spoken lately. */
static void probe(struct stand_in *s)
{
    const struct stand_in_config *config = &s->config;
    unsigned subnets = 0;

    s->report.learned.count = 0;
    for (unsigned i = 0; i < config->host_addresses.count; i++) {
        struct ip_address address = config->host_addresses.addresses[i];

        if (address.length == 16) {
            send_built(s, SIDE_GUEST, packet_build_ping(config->host_mac, address));
        } else if (subnets++ < MAX_PROBED_SUBNETS) {
            for (address.bytes[3] = 1; address.bytes[3]; address.bytes[3]++) {
                send_built(s, SIDE_GUEST,
                           packet_build_arp_probe(config->host_mac, config->mac, address));
            }
        }
    }
}

/* Switches that snoop would otherwise keep neighbour solicitations away. */
static void join_groups(struct stand_in *s)
{
    for (unsigned i = 0; i < s->config.addresses.count; i++) {
        struct ip_address address = s->config.addresses.addresses[i];

        if (address.length == 16) {
            send_built(s, SIDE_BRIDGE, packet_build_mld_report(s->config.mac, address));
        }
    }
}

void stand_in_configure(struct stand_in *s, const struct stand_in_config *config, int64_t now_us)
{
    enum stand_in_mode old = s->config.mode;

    s->config = *config;
    if (config->mode == old) {
        return;
    }
    s->renewal_us = 0;
    if (config->mode == STAND_IN_PROBE) {
        probe(s);
    } else if (config->mode == STAND_IN_PARKED) {
        stand_in_clear(s);
        join_groups(s);
        s->retry_s = FIRST_RENEWAL_S;
        s->renewal_us = config->lease.address.length ? after(now_us, FIRST_RENEWAL_S) : 0;
    } else if (config->mode >= STAND_IN_DELIVER) {
        expire(s, now_us);
        release(s, INT64_MAX, true);
    }
}

void stand_in_renew(struct stand_in *s, int64_t now_us)
{
    s->dhcp_id = (uint32_t)now_us;
    s->retry_s = MIN(2 * s->retry_s, LAST_RETRY_S);
    s->renewal_us = after(now_us, s->retry_s);
    send_built(s, SIDE_BRIDGE,
               packet_build_dhcp_request(s->config.mac, &s->config.lease, s->dhcp_id));
}

/* After a third of the lease, since the woken guest may wait half of it before it renews. */
static void take_dhcp_answer(struct stand_in *s, const struct packet *answer, int64_t now_us)
{
    s->dhcp_id = 0;
    s->retry_s = FIRST_RENEWAL_S;
    s->renewal_us =
        answer->kind == NET_DHCP_NAK
            ? 0
            : after(now_us, CLAMP(answer->lease_s / 3, LEAST_RENEWAL_S, MOST_RENEWAL_S));
    if (answer->kind == NET_DHCP_NAK && !s->config.lease.is_guess) {
        ip_set_add(&s->report.lost, s->config.lease.address);
    }
}

/* Not the source of other packets, which their sender may only be forwarding. */
static struct ip_address find_claim(const struct packet *packet)
{
    return packet->kind == NET_SOLICITATION    ? packet->source
           : packet->kind == NET_ADVERTISEMENT ? packet->target
                                               : (struct ip_address){ 0 };
}

static void act_for_guest(struct stand_in *s, const struct packet *packet, const uint8_t *frame,
                          size_t length, int64_t now_us)
{
    const struct stand_in_config *config = &s->config;
    bool is_for_guest = mac_equal(packet->destination_mac, config->mac);
    bool is_dhcp = packet->kind == NET_DHCP_ACK || packet->kind == NET_DHCP_NAK;
    bool wakes = is_for_guest && packet->kind == NET_TRAFFIC &&
                 (!config->ports.count || port_set_has(&config->ports, packet->destination_port));
    /* A later fragment has no port. */
    bool may_follow = packet->kind == NET_TRAFFIC && s->report.wanted_us;

    if (ip_set_has(&config->addresses, find_claim(packet))) {
        ip_set_add(&s->report.lost, find_claim(packet));
    }
    if (packet->kind == NET_SOLICITATION && ip_set_has(&config->addresses, packet->target) &&
        !ip_set_has(&s->report.lost, packet->target)) {
        send_built(s, SIDE_BRIDGE, packet_build_advertisement(config->mac, packet));
    } else if (packet->kind == NET_MLD_QUERY) {
        join_groups(s);
    } else if (is_dhcp && s->renewal_us && s->dhcp_id && packet->dhcp_id == s->dhcp_id) {
        take_dhcp_answer(s, packet, now_us);
    } else if (wakes || (is_for_guest && (may_follow || config->mode == STAND_IN_WAKING))) {
        hold(s, frame, length, now_us);
    }
    if (wakes && !s->report.wanted_us) {
        s->report.wanted_us = now_us;
        s->report.cause = *packet;
    }
}

/* An idle guest still keeps its time and its leases. */
static bool is_housekeeping(const struct packet *packet, uint16_t remote_port)
{
    enum {
        NTP_PORT = 123,
        DHCPV6_PORT = 547
    };

    return packet->protocol == IPPROTO_UDP &&
           (remote_port == DHCP_SERVER_PORT || remote_port == NTP_PORT ||
            remote_port == DHCPV6_PORT);
}

static void observe(struct stand_in *s, const struct packet *packet, int64_t now_us)
{
    bool is_from_guest = mac_equal(packet->source_mac, s->config.mac);
    uint16_t remote_port = is_from_guest ? packet->destination_port : packet->source_port;

    if (is_from_guest) {
        ip_set_add(&s->report.learned, find_claim(packet));
    }
    /* Where only some ports wake it, a ping does not keep it awake either. */
    if (packet->kind == NET_TRAFFIC && !is_housekeeping(packet, remote_port) &&
        (is_from_guest || (mac_equal(packet->destination_mac, s->config.mac) &&
                           (remote_port || !s->config.ports.count)))) {
        s->report.traffic_us = now_us;
    }
}

void stand_in_receive(struct stand_in *s, enum stand_in_side from, const uint8_t *frame,
                      size_t length, int64_t now_us)
{
    if (length < VNET_HEADER_BYTES) {
        return;
    }
    struct packet packet = packet_parse(frame + VNET_HEADER_BYTES, length - VNET_HEADER_BYTES);
    enum stand_in_mode mode = s->config.mode;
    bool is_from_guest = mac_equal(packet.source_mac, s->config.mac);

    if (from == SIDE_GUEST) {
        observe(s, &packet, now_us);
        if (mode == STAND_IN_RELAY && is_from_guest) {
            s->send(s, SIDE_BRIDGE, frame, length);
        }
    } else if (is_from_guest) {
        return;
    } else if (mode == STAND_IN_PARKED || mode == STAND_IN_WAKING) {
        act_for_guest(s, &packet, frame, length, now_us);
    } else if ((mode >= STAND_IN_DELIVER && mac_equal(packet.destination_mac, s->config.mac)) ||
               (mode == STAND_IN_RELAY && packet.destination_mac.bytes[0] & 1)) {
        s->send(s, SIDE_GUEST, frame, length);
    }
}
