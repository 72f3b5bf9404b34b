/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/net/bridge.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/if_tun.h>
#include <netlink/msg.h>
#include <poll.h>
#include <sys/ioctl.h>

enum {
    FORWARDING_TIMEOUT_S = 40,
    KERNEL_STP = 1, /* Of IFLA_BR_STP_STATE. */
};

typedef struct nl_msg message_t;
typedef struct nl_sock netlink_t;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(message_t, nlmsg_free)
G_DEFINE_AUTOPTR_CLEANUP_FUNC(netlink_t, nl_socket_free)

/* A message has a page, which is room enough for all that is put in one here. */
static message_t *message_new(int type, int flags, void *header, size_t header_bytes)
{
    message_t *message = nlmsg_alloc_simple(type, flags);

    if (!message || nlmsg_append(message, header, header_bytes, NLMSG_ALIGNTO) < 0) {
        g_error("out of memory");
    }
    return message;
}

#define MESSAGE_NEW(type, flags, header, ...)                                                      \
    message_new(type, flags, &(struct header){ __VA_ARGS__ }, sizeof(struct header))

/* Consumes the request, and calls `take`, if any, for each reply. The error is only the cause. */
static bool call(message_t *request, nl_recvmsg_msg_cb_t take, void *opaque,
                 struct halite_error *err)
{
    g_autoptr(message_t) owned = request;
    g_autoptr(netlink_t) netlink = nl_socket_alloc();
    int status = netlink ? nl_connect(netlink, NETLINK_ROUTE) : -NLE_NOMEM;

    if (status >= 0 && take) {
        nl_socket_disable_auto_ack(netlink);
        nl_socket_modify_cb(netlink, NL_CB_VALID, NL_CB_CUSTOM, take, opaque);
    }
    if (status >= 0 && (status = nl_send_auto(netlink, owned)) >= 0) {
        status = take ? nl_recvmsgs_default(netlink) : nl_wait_for_ack(netlink);
    }
    return status >= 0 || halite_fail(err, HALITE_IO, "%s", nl_geterror(status));
}

static struct nlattr *find_in(const struct nlattr *nest, int type)
{
    return nest ? nla_find(nla_data(nest), nla_len(nest), type) : NULL;
}

static struct mac mac_in(const struct nlattr *attribute)
{
    struct mac mac = { 0 };

    nla_memcpy(&mac, attribute, sizeof(mac));
    return mac;
}

static uint32_t number_in(const struct nlattr *attribute)
{
    return !attribute                ? 0
           : nla_len(attribute) == 1 ? nla_get_u8(attribute)
                                     : nla_get_u32(attribute);
}

static int take_link(message_t *reply, void *opaque)
{
    struct nlmsghdr *header = nlmsg_hdr(reply);
    const struct ifinfomsg *info = nlmsg_data(header);
    const struct nlattr *kinds = nlmsg_find_attr(header, sizeof(*info), IFLA_LINKINFO);
    const struct nlattr *master_kind = find_in(kinds, IFLA_INFO_SLAVE_KIND);
    const struct nlattr *port = master_kind && nla_strcmp(master_kind, "bridge") == 0
                                    ? find_in(kinds, IFLA_INFO_SLAVE_DATA)
                                    : NULL;
    uint32_t state = number_in(find_in(port, IFLA_BRPORT_STATE));

    *(struct link *)opaque = (struct link){
        .index = info->ifi_index,
        .mtu = number_in(nlmsg_find_attr(header, sizeof(*info), IFLA_MTU)),
        .mac = mac_in(nlmsg_find_attr(header, sizeof(*info), IFLA_ADDRESS)),
        .is_up = info->ifi_flags & IFF_UP,
        .bridge_index = port ? number_in(nlmsg_find_attr(header, sizeof(*info), IFLA_MASTER)) : 0,
        .is_forwarding = state == BR_STATE_FORWARDING,
        .is_about_to_forward = state == BR_STATE_LISTENING || state == BR_STATE_LEARNING,
        .is_isolated = number_in(find_in(port, IFLA_BRPORT_ISOLATED)),
    };
    return NL_OK;
}

static message_t *link_message_new(int type, const char *name)
{
    message_t *message = MESSAGE_NEW(type, 0, ifinfomsg, 0);

    nla_put_string(message, IFLA_IFNAME, name);
    return message;
}

bool link_query(const char *name, struct link *link, struct halite_error *err)
{
    *link = (struct link){ 0 };
    return call(link_message_new(RTM_GETLINK, name), take_link, link, err) ||
           halite_fail_prefix(err, "cannot find the network device %s", name);
}

struct search {
    int index;
    struct mac mac;
    struct ip_set *addresses;
    GArray *vlans;
};

static void add_found(const struct search *search, const struct nlattr *address)
{
    if (address) {
        ip_set_add(search->addresses, ip_from_bytes(nla_data(address), nla_len(address)));
    }
}

static int take_address(message_t *reply, void *opaque)
{
    const struct search *search = opaque;
    const struct ifaddrmsg *info = nlmsg_data(nlmsg_hdr(reply));

    if ((int)info->ifa_index == search->index) {
        add_found(search, nlmsg_find_attr(nlmsg_hdr(reply), sizeof(*info), IFA_ADDRESS));
    }
    return NL_OK;
}

void link_find_addresses(int index, struct ip_set *addresses)
{
    call(MESSAGE_NEW(RTM_GETADDR, NLM_F_DUMP, ifaddrmsg, 0), take_address,
         &(struct search){ index, .addresses = addresses }, IGNORE_ERROR);
}

static int take_neighbour(message_t *reply, void *opaque)
{
    const struct search *search = opaque;
    struct nlmsghdr *header = nlmsg_hdr(reply);
    const struct ndmsg *info = nlmsg_data(header);

    if (info->ndm_ifindex == search->index &&
        mac_equal(mac_in(nlmsg_find_attr(header, sizeof(*info), NDA_LLADDR)), search->mac)) {
        add_found(search, nlmsg_find_attr(header, sizeof(*info), NDA_DST));
    }
    return NL_OK;
}

void link_find_neighbour(int index, struct mac mac, struct ip_set *addresses)
{
    call(MESSAGE_NEW(RTM_GETNEIGH, NLM_F_DUMP, ndmsg, 0), take_neighbour,
         &(struct search){ index, mac, .addresses = addresses }, IGNORE_ERROR);
}

/* It offers no offloads, so the kernel finishes checksums and segments for it. */
int tap_open(const char *name, struct halite_error *err)
{
    AUTO_CLOSE int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
    struct ifreq request = { .ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR | IFF_MULTI_QUEUE };

    g_strlcpy(request.ifr_name, name, sizeof(request.ifr_name));
    if (fd < 0 || ioctl(fd, TUNSETIFF, &request) < 0) {
        return halite_fail_errno_fd(err, errno, "cannot make the tap device %s", name);
    }
    return take_fd(&fd);
}

int tap_capture(const char *name, bool is_for_relay, struct halite_error *err)
{
    struct sock_filter untagged[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, SKF_AD_OFF + SKF_AD_VLAN_TAG_PRESENT),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
        BPF_STMT(BPF_RET | BPF_K, 0),
    };
    struct sock_fprog filter = { G_N_ELEMENTS(untagged), untagged };
    struct sockaddr_ll address = { AF_PACKET, g_htons(ETH_P_ALL),
                                   .sll_ifindex = (int)if_nametoindex(name) };
    /* Index 0 would be every device. */
    AUTO_CLOSE int fd =
        address.sll_ifindex ? socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, 0) : -1;
    /* Frames count against it until QEMU has read them. */
    int on = 1, room_bytes = MIB;

    if (fd < 0 || setsockopt(fd, SOL_PACKET, PACKET_VNET_HDR, &on, sizeof(on)) < 0 ||
        setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &room_bytes, sizeof(room_bytes)) < 0 ||
        (is_for_relay &&
         (setsockopt(fd, SOL_PACKET, PACKET_IGNORE_OUTGOING, &on, sizeof(on)) < 0 ||
          setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter)) < 0)) ||
        bind(fd, (struct sockaddr *)&address, sizeof(address)) < 0) {
        return halite_fail_errno_fd(err, errno, "cannot open the guest's tap device %s", name);
    }
    return take_fd(&fd);
}

static int take_vlans(message_t *reply, void *opaque)
{
    const struct search *search = opaque;
    const struct ifinfomsg *info = nlmsg_data(nlmsg_hdr(reply));
    struct nlattr *list = nlmsg_find_attr(nlmsg_hdr(reply), sizeof(*info), IFLA_AF_SPEC), *item;
    int left;

    if (list && info->ifi_index == search->index) {
        nla_for_each_nested(item, list, left)
        {
            if (nla_type(item) == IFLA_BRIDGE_VLAN_INFO) {
                g_array_append_vals(search->vlans, nla_data(item), 1);
            }
        }
    }
    return NL_OK;
}

GArray *bridge_find_vlans(int port_index, struct halite_error *err)
{
    g_autoptr(GArray) vlans = g_array_new(false, false, sizeof(struct bridge_vlan_info));
    message_t *request = MESSAGE_NEW(RTM_GETLINK, NLM_F_DUMP, ifinfomsg, .ifi_family = AF_BRIDGE);

    nla_put_u32(request, IFLA_EXT_MASK, RTEXT_FILTER_BRVLAN);
    if (!call(request, take_vlans, &(struct search){ port_index, .vlans = vlans }, err)) {
        return halite_fail_prefix_null(err, "cannot list the bridge's VLANs");
    }
    return g_steal_pointer(&vlans);
}

static bool change_vlans(int type, int port_index, const GArray *vlans, struct halite_error *err)
{
    for (guint i = 0; i < vlans->len; i++) {
        message_t *request =
            MESSAGE_NEW(type, 0, ifinfomsg, .ifi_family = AF_BRIDGE, .ifi_index = port_index);
        struct nlattr *list = nla_nest_start(request, IFLA_AF_SPEC);

        nla_put(request, IFLA_BRIDGE_VLAN_INFO, sizeof(struct bridge_vlan_info),
                &g_array_index(vlans, struct bridge_vlan_info, i));
        nla_nest_end(request, list);
        if (!call(request, NULL, NULL, err)) {
            return false;
        }
    }
    return true;
}

static message_t *state_message_new(int index, bool is_up)
{
    return MESSAGE_NEW(RTM_NEWLINK, 0, ifinfomsg, .ifi_index = index,
                       .ifi_flags = is_up ? IFF_UP : 0, .ifi_change = IFF_UP);
}

/* A bridge takes the least of its ports' MTUs and MACs, and neither may change by this one. */
static bool enslave(int index, const struct link *bridge, struct mac mac, struct halite_error *err)
{
    message_t *request = state_message_new(index, false);

    nla_put(request, IFLA_ADDRESS, sizeof(mac), &mac);
    nla_put_u32(request, IFLA_MTU, bridge->mtu);
    nla_put_u32(request, IFLA_MASTER, bridge->index);
    return call(request, NULL, NULL, err);
}

static bool set_port_flags(const char *port, bool is_isolated, struct halite_error *err)
{
    message_t *request = link_message_new(RTM_NEWLINK, port);
    struct nlattr *info = nla_nest_start(request, IFLA_LINKINFO);
    struct nlattr *flags = nla_nest_start(request, IFLA_INFO_SLAVE_DATA);

    nla_put_u8(request, IFLA_BRPORT_LEARNING, false);
    nla_put_u8(request, IFLA_BRPORT_ISOLATED, is_isolated);
    nla_put_u8(request, IFLA_BRPORT_MULTICAST_ROUTER, MDB_RTR_TYPE_PERM);
    nla_nest_end(request, flags);
    nla_nest_end(request, info);
    return call(request, NULL, NULL, err);
}

bool bridge_add_port(const char *bridge, const char *port, const struct port_settings *settings,
                     struct halite_error *err)
{
    int index = (int)if_nametoindex(port);
    g_autoptr(GArray) defaults = NULL;
    struct link master;

    return link_query(bridge, &master, err) &&
           ((enslave(index, &master, settings->mac, err) &&
             set_port_flags(port, settings->is_isolated, err) &&
             (defaults = bridge_find_vlans(index, err)) &&
             change_vlans(RTM_DELLINK, index, defaults, err) &&
             change_vlans(RTM_SETLINK, index, settings->vlans, err) &&
             call(state_message_new(index, true), NULL, NULL, err)) ||
            halite_fail_prefix(err, "cannot add a port to the bridge %s", bridge));
}

bool bridge_divert(const char *port, struct mac mac, bool diverts, struct halite_error *err)
{
    message_t *request = MESSAGE_NEW(
        diverts ? RTM_NEWNEIGH : RTM_DELNEIGH, diverts ? NLM_F_CREATE | NLM_F_REPLACE : 0, ndmsg,
        .ndm_family = AF_BRIDGE, .ndm_ifindex = (int)if_nametoindex(port), .ndm_state = NUD_NOARP,
        .ndm_flags = NTF_MASTER | (diverts ? NTF_STICKY : 0));

    nla_put(request, NDA_LLADDR, sizeof(mac), &mac);
    return call(request, NULL, NULL, err) ||
           halite_fail_prefix(err, "cannot change the bridge's forwarding table");
}

/* Whether a bridge runs the kernel's own STP, and that has found no loop to block. */
struct tree {
    int bridge_index;
    bool is_kernels, has_blocked_port;
};

static int take_tree(message_t *reply, void *opaque)
{
    struct tree *tree = opaque;
    struct nlmsghdr *header = nlmsg_hdr(reply);
    const struct ifinfomsg *info = nlmsg_data(header);
    const struct nlattr *kinds = nlmsg_find_attr(header, sizeof(*info), IFLA_LINKINFO);
    int master = (int)number_in(nlmsg_find_attr(header, sizeof(*info), IFLA_MASTER));

    if (info->ifi_index == tree->bridge_index) {
        tree->is_kernels =
            number_in(find_in(find_in(kinds, IFLA_INFO_DATA), IFLA_BR_STP_STATE)) == KERNEL_STP;
    } else if (master == tree->bridge_index) {
        tree->has_blocked_port |= number_in(find_in(find_in(kinds, IFLA_INFO_SLAVE_DATA),
                                                    IFLA_BRPORT_STATE)) == BR_STATE_BLOCKING;
    }
    return NL_OK;
}

/* Consumes the request. */
static void append(GByteArray *batch, message_t *request)
{
    g_autoptr(message_t) owned = request;

    nlmsg_hdr(owned)->nlmsg_flags |= NLM_F_REQUEST;
    g_byte_array_append(batch, (const guint8 *)nlmsg_hdr(owned), nlmsg_hdr(owned)->nlmsg_len);
}

static void append_stp(GByteArray *batch, int bridge_index, bool is_on)
{
    message_t *request = MESSAGE_NEW(RTM_NEWLINK, 0, ifinfomsg, .ifi_index = bridge_index);
    struct nlattr *info = nla_nest_start(request, IFLA_LINKINFO);

    nla_put_string(request, IFLA_INFO_KIND, "bridge");
    struct nlattr *data = nla_nest_start(request, IFLA_INFO_DATA);

    nla_put_u32(request, IFLA_BR_STP_STATE, is_on);
    nla_nest_end(request, data);
    nla_nest_end(request, info);
    append(batch, request);
}

/*
 * The kernel's STP has no edge ports, and refuses a port's state while it is on. Turning it off and
 * on changes no other port. The three requests are one datagram, all of which the kernel handles
 * within the call, so no kill can leave it off. It does put off the next BPDU, on which a blocked
 * port depends.
 */
void bridge_skip_forward_delay(const char *port)
{
    static GMutex lock; /* Or one thread would find STP off because of another. */
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&lock);
    struct link link;

    if (!link_query(port, &link, IGNORE_ERROR) || !link.is_about_to_forward) {
        return;
    }
    struct tree tree = { .bridge_index = link.bridge_index };

    if (!call(MESSAGE_NEW(RTM_GETLINK, NLM_F_DUMP, ifinfomsg, 0), take_tree, &tree, IGNORE_ERROR) ||
        !tree.is_kernels || tree.has_blocked_port) {
        return;
    }
    AUTO_CLOSE int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    g_autoptr(GByteArray) batch = g_byte_array_new();
    message_t *request =
        MESSAGE_NEW(RTM_SETLINK, 0, ifinfomsg, .ifi_family = AF_BRIDGE, .ifi_index = link.index);

    nla_put_u8(request, IFLA_PROTINFO, BR_STATE_FORWARDING);
    append_stp(batch, link.bridge_index, false);
    append(batch, request);
    append_stp(batch, link.bridge_index, true);
    if (fd >= 0) {
        send(fd, batch->data, batch->len, 0);
    }
}

bool bridge_await_forwarding(const char *port, struct halite_error *err)
{
    int64_t deadline_us = g_get_monotonic_time() + (int64_t)FORWARDING_TIMEOUT_S * G_USEC_PER_SEC;
    struct sockaddr_nl changes = { AF_NETLINK, .nl_groups = RTMGRP_LINK };
    AUTO_CLOSE int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE);
    struct link link;

    if (fd < 0 || bind(fd, (struct sockaddr *)&changes, sizeof(changes)) < 0) {
        return halite_fail_errno(err, errno, "cannot watch the bridge");
    }
    while (link_query(port, &link, err)) {
        if (link.is_forwarding) {
            return true;
        }
        if (!link.bridge_index || g_get_monotonic_time() > deadline_us) {
            return halite_fail(err, HALITE_IO,
                               "the bridge does not forward frames to its port %s; see whether it "
                               "is up, and what 'bridge link' says",
                               port);
        }
        poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 1000);
        while (recv(fd, NULL, 0, 0) >= 0) {
        }
    }
    return false;
}
