/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The kernel sends the ARP requests and reads the answers, so nothing here parses a packet. */
#include "halite/net/reservation.h"

#include <net/if.h>
#include <net/if_arp.h>
#include <sys/ioctl.h>

#include "halite/net/packet.h"

enum {
    DISCARD_PORT = 9,
    MAX_CANDIDATES = 4096,
    /* All who could answer are on this host. */
    PROBE_US = 200 * 1000,
    /* The least that dnsmasq gives. The guest's own request extends it. */
    LEASE_S = 120,
};

struct reservation {
    int socket; /* UDP, on the bridge. */
    char bridge[IFNAMSIZ];
    struct ip_address address;
    int64_t probed_us;
};
DEFINE_AUTO(reservation)

static struct sockaddr_in socket_address(struct ip_address address, uint16_t port)
{
    struct sockaddr_in in = { .sin_family = AF_INET, .sin_port = htons(port) };

    memcpy(&in.sin_addr, address.bytes, sizeof(in.sin_addr));
    return in;
}

static uint32_t number_of(struct ip_address address)
{
    return ntohl(socket_address(address, 0).sin_addr.s_addr);
}

static bool has_neighbour(const struct reservation *reservation)
{
    struct sockaddr_in in = socket_address(reservation->address, 0);
    struct arpreq request = { 0 };

    memcpy(&request.arp_pa, &in, sizeof(in));
    g_strlcpy(request.arp_dev, reservation->bridge, sizeof(request.arp_dev));
    return ioctl(reservation->socket, SIOCGARP, &request) == 0 && request.arp_flags & ATF_COM;
}

/* The server knows nothing yet of what this process has chosen for its other guests. */
static bool is_first_choice(const struct reservation *reservation)
{
    static GMutex lock;
    static GHashTable *chosen;
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&lock);

    chosen = chosen ?: string_set_new();
    return g_hash_table_add(
        chosen, g_strconcat(reservation->bridge, " ", ip_format(reservation->address).text, NULL));
}

/* From a random place, so that two commands rarely choose the same. */
static bool choose(struct reservation *reservation, const struct dhcp_range *range)
{
    uint32_t first = number_of(range->first), last = number_of(range->last);
    uint64_t count = last < first ? 0 : (uint64_t)last - first + 1, start = g_random_int();

    for (uint64_t i = 0; i < MIN(count, MAX_CANDIDATES); i++) {
        uint32_t number = htonl(first + (uint32_t)((start + i) % count));
        uint8_t low = (uint8_t)ntohl(number);

        reservation->address = ip_from_bytes(&number, sizeof(number));
        /* dnsmasq leaves out what looks like the ends of a class C network, for Windows' sake. */
        if (low && low != UINT8_MAX &&
            !g_hash_table_contains(range->taken, ip_format(reservation->address).text) &&
            !has_neighbour(reservation) && is_first_choice(reservation)) {
            return true;
        }
    }
    return false;
}

static bool send_to(const struct reservation *reservation, struct sockaddr_in to, const void *bytes,
                    size_t length)
{
    return sendto(reservation->socket, bytes, length, 0, (struct sockaddr *)&to, sizeof(to)) >= 0;
}

struct reservation *reservation_probe(const struct dhcp_range *range)
{
    AUTO(reservation) *reservation = g_new0(struct reservation, 1);
    int fd = reservation->socket = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    g_strlcpy(reservation->bridge, range->bridge, sizeof(reservation->bridge));
    reservation->probed_us = g_get_monotonic_time();
    return fd >= 0 &&
                   setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, reservation->bridge,
                              sizeof(reservation->bridge)) == 0 &&
                   setsockopt(fd, SOL_SOCKET, SO_BROADCAST, &(int){ 1 }, sizeof(int)) == 0 &&
                   choose(reservation, range) &&
                   send_to(reservation, socket_address(reservation->address, DISCARD_PORT), "", 0)
               ? TAKE(reservation)
               : NULL;
}

/* The server refuses an address that is another's. */
void reservation_request(const struct reservation *reservation, struct mac mac)
{
    struct built_packet request =
        packet_build_dhcp_reboot(mac, reservation->address, LEASE_S, g_random_int());
    struct ip_address everyone = { 4, { 255, 255, 255, 255 } };

    g_usleep(MAX(reservation->probed_us + PROBE_US - g_get_monotonic_time(), 0));
    if (!has_neighbour(reservation)) {
        send_to(reservation, socket_address(everyone, DHCP_SERVER_PORT), request.bytes,
                request.length);
    }
}

void reservation_free(struct reservation *reservation)
{
    if (reservation) {
        close_fd(&reservation->socket);
        g_free(reservation);
    }
}
