/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/net/address.h"

#include <arpa/inet.h>
#include <netinet/ether.h>

struct mac mac_parse(const char *text)
{
    struct ether_addr parsed;
    struct mac mac = { 0 };

    if (ether_aton_r(text, &parsed)) {
        memcpy(mac.bytes, &parsed, sizeof(mac));
    }
    return mac;
}

struct address_text mac_format(struct mac mac)
{
    struct address_text result;
    const uint8_t *b = mac.bytes;

    g_snprintf(result.text, sizeof(result.text), "%02x:%02x:%02x:%02x:%02x:%02x", b[0], b[1], b[2],
               b[3], b[4], b[5]);
    return result;
}

bool mac_equal(struct mac a, struct mac b)
{
    return memcmp(&a, &b, sizeof(a)) == 0;
}

struct ip_address ip_from_bytes(const void *bytes, size_t length)
{
    struct ip_address address = { 0 };

    if (length == 4 || length == 16) {
        address.length = length;
        memcpy(address.bytes, bytes, length);
    }
    return address;
}

struct ip_address ip_parse(const char *text)
{
    bool is_v6 = strchr(text, ':');
    uint8_t bytes[16];
    bool is_valid = inet_pton(is_v6 ? AF_INET6 : AF_INET, text, bytes) == 1;

    return ip_from_bytes(bytes, !is_valid ? 0 : is_v6 ? 16 : 4);
}

struct address_text ip_format(struct ip_address address)
{
    struct address_text result = { "" };

    inet_ntop(address.length == 4 ? AF_INET : AF_INET6, address.bytes, result.text,
              sizeof(result.text));
    return result;
}

bool ip_is_unicast(struct ip_address address)
{
    static const uint8_t zeros[15];
    uint8_t first = address.bytes[0];

    if (address.length == 4) {
        return first && first != 127 && first < 224;
    }
    return address.length == 16 && first != 0xff &&
           memcmp(address.bytes, zeros, sizeof(zeros)) != 0;
}

bool ip_is_link_local(struct ip_address address)
{
    const uint8_t *b = address.bytes;

    return address.length == 4 ? b[0] == 169 && b[1] == 254 : b[0] == 0xfe && (b[1] & 0xc0) == 0x80;
}

struct ip_address ip_link_local(struct mac mac)
{
    const uint8_t *b = mac.bytes;

    return (struct ip_address){
        16, { 0xfe, 0x80, [8] = b[0] ^ 2, b[1], b[2], 0xff, 0xfe, b[3], b[4], b[5] }
    };
}

bool ip_set_has(const struct ip_set *set, struct ip_address address)
{
    for (unsigned i = 0; i < set->count; i++) {
        if (memcmp(&set->addresses[i], &address, sizeof(address)) == 0) {
            return true;
        }
    }
    return false;
}

void ip_set_add(struct ip_set *set, struct ip_address address)
{
    if (set->count < MAX_ADDRESSES && ip_is_unicast(address) && !ip_set_has(set, address)) {
        set->addresses[set->count++] = address;
    }
}

void ip_set_merge(struct ip_set *set, const struct ip_set *more)
{
    for (unsigned i = 0; i < more->count; i++) {
        ip_set_add(set, more->addresses[i]);
    }
}

static bool parse_port(char *text, uint16_t *port)
{
    guint64 number = 0;
    bool is_valid = g_ascii_string_to_unsigned(g_strstrip(text), 10, 1, UINT16_MAX, &number, NULL);

    *port = number;
    return is_valid;
}

bool port_set_parse(const char *text, struct port_set *set)
{
    g_autofree char *list = g_strstrip(g_ascii_strdown(text, -1));
    g_auto(GStrv) ranges = g_strsplit(g_str_equal(list, "any") ? "" : list, ",", -1);

    *set = (struct port_set){ 0 };
    for (unsigned i = 0; ranges[i]; set->count = ++i) {
        g_auto(GStrv) ends = g_strsplit(ranges[i], "-", 2);

        if (i == MAX_PORT_RANGES || !ends[0] || !parse_port(ends[0], &set->ranges[i].first) ||
            !parse_port(ends[1] ?: ends[0], &set->ranges[i].last) ||
            set->ranges[i].first > set->ranges[i].last) {
            return false;
        }
    }
    return true;
}

bool port_set_has(const struct port_set *set, uint16_t port)
{
    for (unsigned i = 0; i < set->count; i++) {
        if (port >= set->ranges[i].first && port <= set->ranges[i].last) {
            return true;
        }
    }
    return false;
}
