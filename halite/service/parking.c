/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Gives each domain that is parked, or is to be, a thread that does one thing at a time. A parked
 * guest needs no libvirt: whatever others do to it shows in the file of its managed save.
 */
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <poll.h>

#include "halite/base/fds.h"
#include "halite/ops/park/nics.h"
#include "halite/ops/park/record.h"
#include "halite/ops/park/request.h"
#include "halite/ops/park/saved-image.h"
#include "halite/service/park.h"
#include "halite/service/stand-ins.h"
#include "halite/service/wake.h"
#include "halite/service/work.h"
#include "halite/virt/clock.h"
#include "halite/virt/paths.h"

enum {
    MAX_PAUSE_MS = 5000,
    PARKED_LOOK_MS = 2000,
    RESTORING_LOOK_MS = 250,
    REQUEST_TIMEOUT_MS = 1000,
    GRACE_MS = 1000, /* For the command that has made the item to send its request. */
    CALL_IN_FLIGHT_US = G_USEC_PER_SEC,
    NO_MORE_WORK = -1
};

struct attendant {
    struct guest guest;
    int listener, alive; /* The second is closed last, which tells the main loop. */
    bool is_unattached;
};

static GMutex mutex;
static GHashTable *attended; /* UUIDs that have a thread. Under the mutex. */

static char *describe_packet(const struct packet *packet)
{
    struct address_text source =
        ip_format(ip_from_bytes(packet->source.bytes, packet->source.length));

    if (packet->destination_port) {
        return g_strdup_printf("%s from %s to port %u",
                               packet->protocol == IPPROTO_TCP ? "TCP" : "UDP", source.text,
                               packet->destination_port);
    }
    return packet->protocol == IPPROTO_ICMP || packet->protocol == IPPROTO_ICMPV6
               ? g_strdup_printf("a ping from %s", source.text)
               : g_strdup_printf("IP protocol %u from %s", packet->protocol, source.text);
}

/* As after a reboot, or a restart of the network. */
static void keep_attached(struct attendant *a)
{
    struct guest *g = &a->guest;
    struct halite_error err;

    if (ports_are_attached(g->ports)) {
        return;
    }
    guest_connect(g, &err);
    if (!ports_attach(g->ports, guest_connection(g), &err)) {
        a->is_unattached = true;
        guest_report(g, "error", err.message);
    } else if (a->is_unattached) {
        a->is_unattached = false;
        guest_report(g, "error", NULL);
    }
}

static void report_lost_address(struct guest *g)
{
    FOR_EACH (const struct port, port, g->ports) {
        if (port->report.lost.count) {
            g_autofree char *text = g_strdup_printf(
                "its address %s has passed to another machine, and no longer wakes it",
                ip_format(port->report.lost.addresses[0]).text);

            guest_report(g, "warning", text);
            return;
        }
    }
}

static bool has_changed(const struct guest *g)
{
    g_autofree char *stamp = saved_image_stamp(json_text(g->record, "path"));

    return !stamp || g_strcmp0(stamp, g->seen_stamp) != 0 || json_is(g->record, "state", "saving");
}

static void tend_parked(struct attendant *a)
{
    struct guest *g = &a->guest;
    const struct stand_in_report *report = ports_find_cause(g->ports);
    int64_t now_us = g_get_monotonic_time();
    struct halite_error err;

    if (has_changed(g)) {
        guest_look(g, &err);
    }
    if (g->is_gone || !park_record_is_parked(g->record)) {
        return;
    }
    if (now_us >= g->retry_us && (report || json_flag(g->record, "owes_reply"))) {
        g_autofree char *cause = report ? describe_packet(&report->cause)
                                        : g_strdup("traffic just before it was parked");

        json_object_object_del(g->record, "owes_reply");
        guest_wake(g, cause, report ? CLAMP(report->wanted_us, 0, now_us) : now_us, &err);
    } else {
        keep_attached(a);
        report_lost_address(g);
    }
}

/* Returns when to look again. */
static int tend_unparked(struct guest *g)
{
    struct halite_error err;
    bool is_connected = guest_connect(g, &err);

    guest_finish_waking(g);
    if (!is_connected) {
        return g->is_gone ? NO_MORE_WORK : PARKED_LOOK_MS;
    }
    if (!park_policy_read(g->domain, &g->policy, &err) && virt_is_persistent(g->domain) != 0) {
        if (err.code != HALITE_INVALID) {
            return PARKED_LOOK_MS;
        }
        guest_report(g, "error", err.message);
    }
    if (g->policy.after_s && !g->lacks_memory && virt_state(g->domain) == VIR_DOMAIN_RUNNING) {
        guest_park_if_idle(g);
    } else {
        g_ptr_array_set_size(g->ports, 0);
        g_clear_pointer(&g->watched_taps, g_free);
        guest_report(g, "waiting", NULL);
    }
    if (park_record_is_parked(g->record)) {
        return 0;
    }
    if (g->lacks_memory) {
        return PARKED_LOOK_MS;
    }
    if (*json_text(g->record, "path") || (!g->policy.after_s && clock_is_being_set())) {
        return RESTORING_LOOK_MS;
    }
    return g->policy.after_s ? guest_sample_interval_ms(g) : NO_MORE_WORK;
}

static int tend(struct attendant *a)
{
    struct guest *g = &a->guest;

    ports_read_reports(g->ports);
    if (park_record_is_parked(g->record)) {
        tend_parked(a);
    }
    if (!park_record_is_parked(g->record) || g->is_gone) {
        return tend_unparked(g);
    }
    if (g->domain) {
        guest_disconnect(g);
        malloc_trim(0);
    }
    return PARKED_LOOK_MS;
}

/* A managed save that was not made by parking is checked and resumed in the same way. */
static bool wake_on_request(struct guest *g, struct halite_error *err)
{
    if (!park_record_is_parked(g->record)) {
        if (virt_is_active(g->domain)) {
            return true;
        }
        if (virt_has_managed_save(g->domain) != 1) {
            return halite_fail(err, HALITE_INVALID,
                               "it is shut off, not parked; 'virsh start' boots it");
        }
        g_autofree char *path =
            path_of_managed_save(guest_connection(g), virDomainGetName(g->domain));

        json_add_text(g->record, "path", path);
        json_add_flag(g->record, "agent", true);
    }
    g->damage.code = HALITE_OK;
    return guest_wake(g, "'halite wake'", g_get_monotonic_time(), err);
}

static bool obey(struct guest *g, const char *request, struct halite_error *err)
{
    if (!guest_connect(g, err) || (park_record_is_parked(g->record) && !guest_look(g, err))) {
        return false;
    }
    if (g_str_equal(request, PARK_WAKE)) {
        return wake_on_request(g, err);
    }
    if (!park_policy_read(g->domain, &g->policy, err)) {
        return false;
    }
    if (park_record_is_parked(g->record)) {
        park_nics_apply_policy(json_object_object_get(g->record, "nics"), &g->policy);
        return park_record_write(g->uuid, g->record, err) &&
               ports_order(g->ports, STAND_IN_PARKED, err) &&
               (!g_str_equal(request, PARK_NOW) ||
                (ports_attach(g->ports, guest_connection(g), err) &&
                 ports_await_forwarding(g->ports, err)));
    }
    guest_report(g, "error", NULL);
    guest_finish_waking(g);
    g_clear_pointer(&g->watched_taps, g_free);
    if (g_str_equal(request, PARK_LOOK) || guest_park(g, g_str_equal(request, PARK_NOW), err)) {
        return true;
    }
    if (park_record_is_parked(g->record)) {
        guest_look(g, IGNORE_ERROR);
    }
    return false;
}

/* Returns whether a command has called. */
static bool await_event(struct attendant *a, int timeout_ms)
{
    g_autofree struct pollfd *fds = g_new(struct pollfd, a->guest.ports->len + 1);
    char request[16] = "";
    struct halite_error err;

    fds[0] = (struct pollfd){ a->listener, POLLIN, 0 };
    FOR_EACH (const struct port, port, a->guest.ports) {
        fds[port_index + 1] = (struct pollfd){ port->channel, POLLIN, 0 };
    }
    poll(fds, a->guest.ports->len + 1, timeout_ms);
    AUTO_CLOSE int call = fds[0].revents ? accept4(a->listener, NULL, NULL, SOCK_CLOEXEC) : -1;

    if (call < 0 || !halite_packet_receive(call, request, &(size_t){ sizeof(request) - 1 }, NULL,
                                           REQUEST_TIMEOUT_MS, &err)) {
        return false;
    }
    const char *answer = obey(&a->guest, request, &err) ? PARK_DONE : err.message;

    halite_packet_send(call, answer, strlen(answer), NULL, 0, &err);
    return true;
}

/* Takes up where an earlier service left off. Its taps come first, before its stand-ins end. */
static void resume(struct guest *g)
{
    bool is_parked = park_record_is_parked(g->record);

    g->ports = ports_new(json_object_object_get(g->record, "nics"));
    ports_order(g->ports, is_parked ? STAND_IN_PARKED : STAND_IN_WAKING, IGNORE_ERROR);
    ports_are_attached(g->ports);
    json_object_object_del(g->record, "waiting");
    if (json_is(g->record, "state", "saving")) {
        g_usleep(CALL_IN_FLIGHT_US);
    } else if (is_parked) {
        json_object_object_del(g->record, "error");
    } else if (g->ports->len && guest_connect(g, IGNORE_ERROR)) {
        g_autoptr(xmlDoc) live = xml_of_domain(g->domain, 0, IGNORE_ERROR);

        ports_deliver(g->ports, live, IGNORE_ERROR);
    }
}

static void attendant_free(struct attendant *a)
{
    struct guest *g = &a->guest;
    g_autofree char *item = park_item_path(g->uuid);
    struct halite_address address = park_socket_address(g->uuid);
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = NULL;

    if (g->is_gone) {
        saved_image_let_go(json_text(g->record, "path"));
        park_record_remove(g->uuid);
    }
    g_ptr_array_unref(g->ports);
    guest_disconnect(g);
    locker = g_mutex_locker_new(&mutex);
    unlink(address.un.sun_path);
    unlink(item);
    close(a->listener);
    close(a->alive);
    g_hash_table_remove(attended, g->uuid);
    json_object_put(g->record);
    g_free(g->watched_taps);
    g_free(g->seen_stamp);
    g_free(g->uri);
    g_free(g->uuid);
    g_free(a);
}

static void *run(void *opaque)
{
    struct attendant *a = opaque;
    bool has_served = false;

    resume(&a->guest);
    for (int wait_ms = 0; wait_ms != NO_MORE_WORK;) {
        has_served |= await_event(a, wait_ms);
        wait_ms = tend(a);
        if (wait_ms == NO_MORE_WORK && await_event(a, has_served ? 0 : GRACE_MS)) {
            has_served = true;
            wait_ms = 0;
        }
    }
    attendant_free(a);
    return NULL;
}

/* A command that calls just as the thread ends makes the item again. */
static int attend(const char *path, const char *uuid, struct halite_error *err)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&mutex);
    g_autofree char *uri = NULL;
    struct halite_address address = park_socket_address(uuid);
    int ends[2];

    attended = attended ?: string_set_new();
    if (g_hash_table_contains(attended, uuid)) {
        return WORK_LATER;
    }
    if (!g_file_get_contents(path, &uri, NULL, NULL)) {
        return WORK_DONE;
    }
    g_autoptr(json_object) record = park_record_open(uuid, err);

    if (!record) {
        return WORK_FAILED;
    }
    unlink(address.un.sun_path);
    AUTO_CLOSE int listener = halite_socket_listen(address, SOCK_SEQPACKET | SOCK_NONBLOCK);

    if (listener < 0 || pipe2(ends, O_CLOEXEC) < 0) {
        halite_error_set_errno(err, errno, "cannot listen at %s", address.un.sun_path);
        return WORK_FAILED;
    }
    struct attendant attendant = {
        { g_strdup(uuid), g_steal_pointer(&uri), .record = g_steal_pointer(&record) },
        take_fd(&listener),
        .alive = ends[1],
    };

    /* malloc_trim() leaves the top of each thread's own heap in place. */
    mallopt(M_ARENA_MAX, 1);
    g_hash_table_add(attended, g_strdup(uuid));
    g_thread_unref(g_thread_new("park", run, g_memdup2(&attendant, sizeof(attendant))));
    return ends[0];
}

const struct work_kind park_work = { "park",       park_directory,   PARK_ITEM_SUFFIX,
                                     MAX_PAUSE_MS, .attend = attend, .work = stand_ins_run };
