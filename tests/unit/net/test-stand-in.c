/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include <criterion/criterion.h>

#include "halite/net/stand-in.h"
#include "halite/ops/park/nics.h"
#include "halite/ops/park/record.h"
#include "halite/service/memory-queue.h"

/* Frames are in hexadecimal, from the client 10.0.0.1 or fd00::1 to the guest, which has ...2. */
#define GUEST "525400000001"
#define CLIENT "020000000009"
#define EVERYONE "ffffffffffff"
#define IPV4_TO(mac, protocol, address)                                                            \
    mac CLIENT "0800 45000000 00000000 40" protocol "0000 0a000001" address
#define IPV4(protocol) IPV4_TO(GUEST, protocol, "0a000002")
#define V6(last) "fd0000000000000000000000000000" last
#define IPV6(protocol) GUEST CLIENT "86dd 60000000 0000" protocol "ff" V6("01") V6("02")
#define TCP(port, flags) "c000" port "00000000 00000000 50" flags "0000 00000000"
#define UDP(port) "c000" port "0008 0000"
#define ARP(mac, sender, target)                                                                   \
    mac CLIENT "0806 0001080006040001" CLIENT sender "000000000000" target

static struct stand_in s;
static struct stand_in_config config;
static unsigned sent_count[2];
static GByteArray *last_sent;
static int64_t now_us;

static void note_sent(G_GNUC_UNUSED struct stand_in *stand_in, enum stand_in_side to,
                      const uint8_t *frame, size_t length)
{
    sent_count[to]++;
    g_byte_array_append(g_byte_array_set_size(last_sent, 0), frame + VNET_HEADER_BYTES,
                        length - VNET_HEADER_BYTES);
}

static void enter(enum stand_in_mode mode)
{
    sent_count[SIDE_BRIDGE] = sent_count[SIDE_GUEST] = 0;
    config.mode = mode;
    stand_in_configure(&s, &config, now_us);
}

static void set_up(void)
{
    s = (struct stand_in){ .send = note_sent };
    config = (struct stand_in_config){ .mac = mac_parse("52:54:00:00:00:01") };
    ip_set_add(&config.addresses, ip_parse("10.0.0.2"));
    ip_set_add(&config.addresses, ip_parse("fd00::2"));
    last_sent = g_byte_array_new();
    now_us = 1;
    enter(STAND_IN_PARKED);
    sent_count[SIDE_BRIDGE] = 0;
}

static void tear_down(void)
{
    stand_in_clear(&s);
    g_byte_array_unref(last_sent);
}

TestSuite(stand_in, .init = set_up, .fini = tear_down);

static void receive(enum stand_in_side from, const char *hex, size_t padding)
{
    g_autofree uint8_t *frame = g_malloc0(VNET_HEADER_BYTES + strlen(hex) + padding);
    size_t length = VNET_HEADER_BYTES;

    for (; *(hex += strspn(hex, " ")); hex += 2) {
        frame[length++] = g_ascii_xdigit_value(hex[0]) << 4 | g_ascii_xdigit_value(hex[1]);
    }
    stand_in_receive(&s, from, frame, length + padding, now_us);
}

Test(stand_in, chatter_wakes_nothing)
{
    static const char *const frames[] = {
        ARP(GUEST, "0a000001", "0a000002"),
        IPV4("06") TCP("0050", "14"),
        IPV4("11") UDP("0044"),
        IPV4("01") "0303000000000000",
        IPV4("01") "0000000000000000",
        IPV4("02") "1100000000000000",
        IPV4("06") "c0000050",
        IPV4_TO(EVERYONE, "11", "0a0000ff") UDP("0007"),
        IPV4_TO(GUEST, "11", "e00000fb") UDP("14e9"),
        IPV4_TO("525400000002", "06", "0a000003") TCP("0050", "02"),
        IPV6("3a") "8600000000000000",
        IPV6("3a") "8700000000000000" V6("02"),
        IPV6("11") UDP("0222"),
        GUEST CLIENT "88cc 0000",
    };

    for (size_t i = 0; i < ARRAY_COUNT(frames); i++) {
        receive(SIDE_BRIDGE, frames[i], 0);
        cr_assert(!s.report.wanted_us && !s.held.length, "%s", frames[i]);
    }
}

Test(stand_in, traffic_wakes_and_is_delivered_once)
{
    static const char *const frames[] = {
        IPV4("06") TCP("0050", "02"),
        IPV4("06") TCP("0016", "10"),
        IPV4("11") UDP("0035"),
        IPV4("01") "0800000000000000",
        IPV4("32") "0000",
        IPV6("3a") "8000000000000000",
        IPV6("3c") "0600000000000000" TCP("0050", "02"),
        GUEST CLIENT "8100 0005 0800 45000000 00000000 40110000 0a000001 0a000002" UDP("0035"),
    };

    for (size_t i = 0; i < ARRAY_COUNT(frames); i++) {
        enter(STAND_IN_PARKED);
        receive(SIDE_BRIDGE, frames[i], 0);
        cr_assert(s.report.wanted_us, "%s", frames[i]);
        enter(STAND_IN_DELIVER);
        cr_assert_eq(sent_count[SIDE_GUEST], 1);
    }
}

Test(stand_in, only_listed_ports_wake)
{
    cr_assert(port_set_parse(" 22, 8000 - 8099", &config.ports));
    enter(STAND_IN_PARKED);
    receive(SIDE_BRIDGE, IPV4("06") TCP("0050", "02"), 0);
    receive(SIDE_BRIDGE, IPV4("01") "0800000000000000", 0);
    cr_assert(!s.report.wanted_us && !s.held.length);
    receive(SIDE_BRIDGE, IPV6("06") TCP("1fa3", "02"), 0);
    cr_assert_eq(s.report.cause.destination_port, 8099);
}

Test(stand_in, answers_only_for_its_own_addresses)
{
    receive(SIDE_BRIDGE, ARP(EVERYONE, "0a000001", "0a000003"), 0);
    receive(SIDE_BRIDGE, IPV6("3a") "8700000000000000" V6("03"), 0);
    cr_assert_eq(sent_count[SIDE_BRIDGE], 0);

    /* Another machine that wants the address learns that it is taken. */
    receive(SIDE_BRIDGE, ARP(EVERYONE, "00000000", "0a000002"), 0);
    struct packet answer = packet_parse(last_sent->data, last_sent->len);

    cr_assert(answer.kind == NET_ADVERTISEMENT && mac_equal(answer.source_mac, config.mac));
    cr_assert_str_eq(ip_format(answer.target).text, "10.0.0.2");

    /* Once another has it all the same, that one is left in peace. */
    receive(SIDE_BRIDGE, ARP(EVERYONE, "0a000002", "0a000002"), 0);
    receive(SIDE_BRIDGE, ARP(EVERYONE, "0a000001", "0a000002"), 0);
    cr_assert(sent_count[SIDE_BRIDGE] == 1 && s.report.lost.count == 1);
}

Test(stand_in, held_frames_are_bounded_in_number_bytes_and_age)
{
    static const size_t paddings[] = { 0, 9000 };

    for (size_t i = 0; i < ARRAY_COUNT(paddings); i++) {
        enter(STAND_IN_PARKED);
        for (unsigned j = 0; j < 1000; j++) {
            receive(SIDE_BRIDGE, IPV4("11") UDP("0035"), paddings[i]);
        }
        enter(STAND_IN_DELIVER);
        cr_assert_eq(sent_count[SIDE_GUEST],
                     MIN(MAX_HELD_FRAMES, MAX_HELD_BYTES / (VNET_HEADER_BYTES + 42 + paddings[i])));
    }
    enter(STAND_IN_PARKED);
    receive(SIDE_BRIDGE, IPV4("11") UDP("0035"), 0);
    now_us += (MAX_HELD_S + 1) * G_USEC_PER_SEC;
    enter(STAND_IN_DELIVER);
    cr_assert_eq(sent_count[SIDE_GUEST], 0);
}

Test(stand_in, housekeeping_leaves_a_guest_idle)
{
    enter(STAND_IN_WATCH);
    receive(SIDE_GUEST, IPV4("11") "007bc000 00080000", 0);
    receive(SIDE_GUEST, ARP(GUEST, "0a000001", "0a000002"), 0);
    receive(SIDE_GUEST, IPV4_TO("525400000002", "06", "0a000003") TCP("0050", "02"), 0);
    cr_assert_eq(s.report.traffic_us, 0);
    cr_assert_eq(s.report.learned.count, 0);
    receive(SIDE_GUEST, IPV4("06") TCP("0050", "02"), 0);
    cr_assert_eq(s.report.traffic_us, now_us);
}

Test(stand_in, the_golden_record_gives_its_settings)
{
    struct halite_error err;

    g_setenv("HALITE_CATALOGUE", GOLDEN_DIR "/v1-parking", true);
    g_autoptr(json_object) record = park_record_open("0b6f3c1e-5d2a-4c89-9f47-1a2b3c4d5e6f", &err);
    json_object *nic = json_item(json_object_object_get(record, "nics"), 0);
    struct stand_in_config read = park_nic_config(nic, STAND_IN_PARKED);
    g_autoptr(GArray) vlans = park_nic_vlans(nic);

    cr_assert(park_record_is_parked(record) && mac_equal(read.mac, config.mac));
    cr_assert(read.addresses.count == 3 && port_set_has(&read.ports, 443) && vlans->len == 1);
    cr_assert_str_eq(ip_format(read.lease.address).text, "192.168.122.15");
    cr_assert_eq(read.lease.client_id_bytes, 7);
}

Test(memory_queue, admits_in_order_what_fits)
{
    struct memory_ticket first = { 0 }, second = { 0 }, third = { 0 }, huge = { 0 };
    uint64_t available = 1536 * MIB;
    struct halite_error err;

    cr_assert_not(memory_queue_admit(&huge, 8 * GIB, available, &err));
    cr_assert(memory_queue_admit(&first, GIB, available, &err));
    cr_assert_not(memory_queue_admit(&second, GIB, available, &err));
    cr_assert_not(memory_queue_admit(&third, GIB, available, &err));
    memory_queue_leave(&first);
    cr_assert_not(memory_queue_admit(&third, GIB, available, &err));
    cr_assert(memory_queue_admit(&second, GIB, available, &err));
}
