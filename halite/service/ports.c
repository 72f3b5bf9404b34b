/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The fds stay open here too, so a stand-in that dies can be replaced without leaving its bridge.
 */
#include "halite/service/ports.h"

#include <errno.h>

#include "halite/base/fds.h"
#include "halite/net/bridge.h"
#include "halite/ops/park/nics.h"
#include "halite/service/stand-ins.h"
#include "halite/virt/interfaces.h"

enum {
    ANSWER_TIMEOUT_MS = 30000
};

static const char *name_of(const struct port *port)
{
    return json_text(port->nic, "port");
}

static struct ip_set checked(const struct ip_set *told)
{
    struct ip_set set = { 0 };

    for (unsigned i = 0; i < MIN(told->count, MAX_ADDRESSES); i++) {
        ip_set_add(&set, ip_from_bytes(told->addresses[i].bytes, told->addresses[i].length));
    }
    return set;
}

static bool receive(struct port *port, int timeout_ms, bool *is_answer, struct halite_error *err)
{
    struct stand_in_message message = { 0 };

    if (!halite_packet_receive(port->channel, &message, &(size_t){ sizeof(message) }, NULL,
                               timeout_ms, err)) {
        return false;
    }
    *is_answer = message.is_answer;
    port->report = message.report;
    port->report.learned = checked(&message.report.learned);
    port->report.lost = checked(&message.report.lost);
    return true;
}

static bool exchange(struct port *port, bool is_last, struct halite_error *err)
{
    struct stand_in_order order = { park_nic_config(port->nic, port->mode),
                                    { port->tap >= 0, port->capture >= 0 },
                                    is_last };
    struct halite_fds fds = { { port->tap >= 0 ? port->tap : port->capture, port->capture },
                              order.has_side[SIDE_BRIDGE] + order.has_side[SIDE_GUEST] };
    bool is_answer = false;
    bool works =
        halite_packet_send(port->channel, &order, sizeof(order), &fds, ANSWER_TIMEOUT_MS, err);

    while (works && !is_answer) {
        works = receive(port, ANSWER_TIMEOUT_MS, &is_answer, err);
    }
    if (!works && err->os_errno == ETIMEDOUT) {
        stand_ins_kill();
    }
    if (!works) {
        close_fd(&port->channel);
    }
    return works;
}

static bool port_order(struct port *port, enum stand_in_mode mode, struct halite_error *err)
{
    port->mode = mode;
    return (port->channel >= 0 && exchange(port, false, err)) ||
           ((port->channel = stand_ins_connect(err)) >= 0 && exchange(port, false, err)) ||
           halite_fail_prefix(err, "the process that reads the guest's packets does not work");
}

static void port_free(void *opaque)
{
    struct port *port = opaque;

    if (port->channel >= 0) {
        exchange(port, true, IGNORE_ERROR);
    }
    close_fd(&port->channel);
    close_fd(&port->tap);
    close_fd(&port->capture);
    json_object_put(port->nic);
    g_free(port->guest_tap);
    g_free(port);
}

GPtrArray *ports_new(json_object *nics)
{
    GPtrArray *ports = g_ptr_array_new_with_free_func(port_free);

    for (size_t i = 0; i < json_length(nics); i++) {
        struct port port = { json_object_get(json_item(nics, i)), -1, -1, .capture = -1 };

        g_ptr_array_add(ports, g_memdup2(&port, sizeof(port)));
    }
    return ports;
}

bool ports_order(GPtrArray *ports, enum stand_in_mode mode, struct halite_error *err)
{
    bool works = true;

    FOR_EACH (struct port, port, ports) {
        works &= port_order(port, mode, err);
    }
    return works;
}

void ports_read_reports(GPtrArray *ports)
{
    FOR_EACH (struct port, port, ports) {
        struct halite_error err = { 0 };
        bool is_answer;

        while (port->channel >= 0 && receive(port, 0, &is_answer, &err)) {
        }
        if (err.os_errno != ETIMEDOUT) {
            close_fd(&port->channel);
            port_order(port, port->mode, &err);
        }
    }
}

static bool port_capture(struct port *port, xmlDoc *live, bool is_for_relay,
                         struct halite_error *err)
{
    g_autofree char *xpath =
        g_strdup_printf("/domain/devices/interface[mac/@address = '%s']/target/@dev",
                        mac_format(park_nic_mac(port->nic)).text);

    close_fd(&port->capture);
    g_free(port->guest_tap);
    port->guest_tap = live ? xml_text(live, xpath) : NULL;
    return !port->guest_tap ||
           (port->capture = tap_capture(port->guest_tap, is_for_relay, err)) >= 0;
}

bool ports_capture(GPtrArray *ports, xmlDoc *live, enum stand_in_mode mode,
                   struct halite_error *err)
{
    FOR_EACH (struct port, port, ports) {
        if (!port_capture(port, live, false, err) || !port_order(port, mode, err)) {
            return false;
        }
    }
    return true;
}

/* A tap that an earlier service has left may be on its bridge already. */
static bool port_open(struct port *port, bool *is_attached, struct halite_error *err)
{
    struct link link = { 0 };

    if (port->tap < 0 || !link_query(name_of(port), &link, err)) {
        close_fd(&port->tap);
        if ((port->tap = tap_open(name_of(port), err)) < 0 || !port_order(port, port->mode, err) ||
            !link_query(name_of(port), &link, err)) {
            return false;
        }
    }
    *is_attached = link.bridge_index && link.is_up;
    return true;
}

bool ports_are_attached(GPtrArray *ports)
{
    bool all_are = true;

    FOR_EACH (struct port, port, ports) {
        bool is_attached;

        all_are &= port_open(port, &is_attached, IGNORE_ERROR) && is_attached;
    }
    return all_are;
}

static bool port_attach(struct port *port, virConnect *connection, struct halite_error *err)
{
    const char *filter = json_text(port->nic, "filter"), *bridge = json_text(port->nic, "bridge");
    g_autoptr(GArray) vlans = park_nic_vlans(port->nic);
    struct port_settings settings = { mac_parse(json_text(port->nic, "tap_mac")),
                                      json_flag(port->nic, "isolated"), vlans };
    bool is_attached = false;

    if (!port_open(port, &is_attached, err) || is_attached) {
        return is_attached;
    }
    if (!if_nametoindex(bridge)) {
        return halite_fail(err, HALITE_IO,
                           "its bridge %s is missing, so no packet can wake it; start that network",
                           bridge);
    }
    return (!*filter || (connection && filter_bind(connection, name_of(port), filter, err))) &&
           bridge_add_port(bridge, name_of(port), &settings, err);
}

bool ports_attach(GPtrArray *ports, virConnect *connection, struct halite_error *err)
{
    bool works = true;

    FOR_EACH (struct port, port, ports) {
        works &= port_attach(port, connection, err);
    }
    return works;
}

bool ports_await_forwarding(GPtrArray *ports, struct halite_error *err)
{
    FOR_EACH (const struct port, port, ports) {
        if (!bridge_await_forwarding(name_of(port), err)) {
            return false;
        }
    }
    return true;
}

/* Where libvirt keeps the table, it takes its entry out at the pause, and minds any of ours. */
static bool may_divert(const struct port *port)
{
    return !json_flag(port->nic, "libvirt_keeps_table");
}

static bool port_divert(const struct port *port, bool diverts, struct halite_error *err)
{
    return !may_divert(port) || bridge_divert(name_of(port), park_nic_mac(port->nic), diverts, err);
}

bool ports_divert(GPtrArray *ports, bool diverts, struct halite_error *err)
{
    bool works = true;

    FOR_EACH (const struct port, port, ports) {
        works &= port_divert(port, diverts, err);
    }
    return works || !diverts;
}

static bool port_deliver(struct port *port, xmlDoc *live, struct halite_error *err)
{
    struct link link;

    if (!port_capture(port, live, true, err)) {
        return false;
    }
    bool is_blocked = port->guest_tap && link_query(port->guest_tap, &link, err) &&
                      link.bridge_index && !link.is_forwarding;

    if (is_blocked && may_divert(port) && port_divert(port, true, err)) {
        return port_order(port, STAND_IN_RELAY, err);
    }
    if (is_blocked) {
        bridge_await_forwarding(port->guest_tap, err);
    }
    return port_order(port, STAND_IN_DELIVER, err);
}

bool ports_deliver(GPtrArray *ports, xmlDoc *live, struct halite_error *err)
{
    bool works = true;

    FOR_EACH (struct port, port, ports) {
        works &= port_deliver(port, live, err);
    }
    return works;
}

void ports_retire(GPtrArray *ports, virConnect *connection)
{
    FOR_EACH (struct port, port, ports) {
        if (port->mode == STAND_IN_RELAY) {
            bridge_await_forwarding(port->guest_tap, IGNORE_ERROR);
            port_order(port, STAND_IN_DELIVER, IGNORE_ERROR);
        }
        port_divert(port, false, IGNORE_ERROR);
    }
    while (ports->len) {
        const struct port *port = ports->pdata[0];
        g_autoptr(json_object) nic = json_object_get(port->nic);

        g_ptr_array_remove_index(ports, 0);
        if (connection && *json_text(nic, "filter")) {
            filter_unbind(connection, json_text(nic, "port"));
        }
    }
}

int64_t ports_find_traffic(GPtrArray *ports)
{
    int64_t latest_us = 0;

    FOR_EACH (struct port, port, ports) {
        /* Nothing is known of the time when no stand-in was watching. */
        bool has_watched = port->channel >= 0 && exchange(port, false, IGNORE_ERROR);

        latest_us = MAX(latest_us, has_watched ? port->report.traffic_us : g_get_monotonic_time());
    }
    return latest_us;
}

const struct stand_in_report *ports_find_cause(const GPtrArray *ports)
{
    const struct stand_in_report *first = NULL;

    FOR_EACH (const struct port, port, ports) {
        if (port->report.wanted_us && (!first || port->report.wanted_us < first->wanted_us)) {
            first = &port->report;
        }
    }
    return first;
}
