/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A stand-in, whatever frames it gets in whatever mode, stays within its bounds, speaks only for
 * its guest, and delivers only frames that are for it. The input is steps: a byte that gives the
 * mode and the side, two of length, and a frame.
 */
#include "halite/base/bytes.h"
#include "halite/net/stand-in.h"
#include "tests/fuzz/fuzz.h"

static void check_sent(struct stand_in *s, enum stand_in_side to, const uint8_t *frame,
                       size_t length)
{
    struct packet packet = packet_parse(frame + VNET_HEADER_BYTES, length - VNET_HEADER_BYTES);
    enum stand_in_mode mode = s->config.mode;

    if (to == SIDE_GUEST) {
        require(mode >= STAND_IN_DELIVER || mode == STAND_IN_PROBE);
        require(mode != STAND_IN_DELIVER || mac_equal(packet.destination_mac, s->config.mac));
        return;
    }
    require(mac_equal(packet.source_mac, s->config.mac));
    require(mode == STAND_IN_RELAY || packet.kind != NET_ADVERTISEMENT ||
            ip_set_has(&s->config.addresses, packet.target));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct halite_decoder in = { .at = data, .left = size };
    struct stand_in s = { .send = check_sent };
    struct stand_in_config config = { .mac = mac_parse("52:54:00:00:00:01"),
                                      .lease = { .address = ip_parse("10.0.0.2") } };
    int64_t now_us = 1;

    ip_set_add(&config.addresses, config.lease.address);
    ip_set_add(&config.addresses, ip_parse("fd00::2"));
    for (const uint8_t *head; (head = halite_get_bytes(&in, 3)); now_us += G_USEC_PER_SEC) {
        size_t length = MIN((size_t)(head[1] << 8 | head[2]), in.left);
        /* A copy, so that reading past its end is caught. */
        g_autofree uint8_t *frame = g_malloc0(VNET_HEADER_BYTES + length);

        memcpy(frame + VNET_HEADER_BYTES, halite_get_bytes(&in, length), length);
        config.mode = (head[0] & 15) % (STAND_IN_RELAY + 1);
        stand_in_configure(&s, &config, now_us);
        if (s.renewal_us && head[0] & 32) {
            stand_in_renew(&s, now_us);
            s.dhcp_id = 1;
        }
        stand_in_receive(&s, head[0] >> 4 & 1, frame, VNET_HEADER_BYTES + length, now_us);
        require(s.held.length <= MAX_HELD_FRAMES && s.held_bytes <= MAX_HELD_BYTES);
        require(!s.report.wanted_us || s.report.cause.kind == NET_TRAFFIC);
    }
    stand_in_clear(&s);
    require(!s.held_bytes);
    return 0;
}
