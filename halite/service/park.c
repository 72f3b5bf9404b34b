/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A request that the guest has taken in but not answered would be stranded: its client waits, and
 * sends nothing that could wake the guest. So the guest must be quiet for a moment before its
 * frames are diverted. If it is parked in spite of traffic, it is woken again at once.
 */
#include "halite/service/park.h"

#include <errno.h>

#include "halite/base/io.h"
#include "halite/disk/layer-file.h"
#include "halite/job/lock.h"
#include "halite/ops/park/nics.h"
#include "halite/ops/park/record.h"
#include "halite/ops/park/saved-image.h"
#include "halite/text/times.h"
#include "halite/virt/agent.h"
#include "halite/virt/interfaces.h"
#include "halite/virt/monitor.h"
#include "halite/virt/open-files.h"
#include "halite/virt/paths.h"
#include "halite/virt/restore-socket.h"
#include "halite/virt/suitability.h"

enum {
    QUIET_US = 500 * 1000,
    PATIENCE_US = 5 * G_USEC_PER_SEC,
    AGENT_TIMEOUT_S = 3,
    FASTEST_SAMPLE_MS = 1000,
    SLOWEST_SAMPLE_MS = 10000
};

static xmlDoc *check(struct guest *g, struct halite_error *err)
{
    if (g->lacks_memory) {
        return halite_fail_null(err, HALITE_CORRUPT,
                                "part of its memory cannot be read; see 'halite status'");
    }
    g_autoptr(xmlDoc) live =
        monitor_require_halite(g->domain, err) ? xml_of_domain(g->domain, 0, err) : NULL;

    if (live && virt_state(g->domain) != VIR_DOMAIN_RUNNING) {
        return halite_fail_null(err, HALITE_INVALID,
                                "it is paused, and would be so when woken; run 'virsh resume'");
    }
    if (live && activity_has_job(g->domain)) {
        return halite_fail_null(err, HALITE_CANCELLED,
                                "libvirt is running a job on it; see 'virsh domjobinfo'");
    }
    return live && check_savable(guest_connection(g), live, err) && open_files_check(g->domain, err)
               ? g_steal_pointer(&live)
               : NULL;
}

/*
 * Waits for a stretch without traffic or work, if one comes in time. Gives the time after which
 * a request may be unanswered.
 */
static bool await_quiet(struct guest *g, int64_t *quiet_us, struct halite_error *err)
{
    int64_t deadline_us = g_get_monotonic_time() + PATIENCE_US;
    struct activity before, after;

    *quiet_us = 0;
    if (!activity_sample(g->domain, &after, err)) {
        return false;
    }
    do {
        before = after;
        g_usleep(QUIET_US);
        if (!activity_sample(g->domain, &after, err)) {
            return false;
        }
        if (activity_is_low(&before, &after) && ports_find_traffic(g->ports) < before.at_us) {
            *quiet_us = before.at_us;
        }
    } while (!*quiet_us && after.at_us < deadline_us);
    return true;
}

static bool find_addresses(struct guest *g, xmlDoc *live, GArray *told, bool is_forced,
                           struct halite_error *err)
{
    g_autofree char *warning = NULL;
    bool has_any = false;

    FOR_EACH (struct port, port, g->ports) {
        struct ip_set claimed = port->report.learned;

        ip_set_merge(&claimed, &g_array_index(told, struct ip_set, port_index));
        if (park_nic_resolve(port->nic, g->domain, live, &claimed)) {
            has_any = true;
        } else if (!warning) {
            warning = g_strdup_printf("no IP address is known for its interface %s, so ARP for it "
                                      "gets no answer; run the guest agent, or give --address",
                                      json_text(port->nic, "mac"));
        }
    }
    guest_report(g, "warning", warning);
    return has_any || is_forced || !g->policy.after_s ||
           halite_fail(err, HALITE_UNSUPPORTED, "%s", warning);
}

/* Returns a struct ip_set for each port. An agent that is silent now is not waited for later. */
static GArray *ask_agent(struct guest *g, xmlDoc *live)
{
    GArray *told = g_array_new(false, true, sizeof(struct ip_set));
    bool answers = agent_is_connected(live);

    g_array_set_size(told, g->ports->len);
    FOR_EACH (const struct port, port, g->ports) {
        answers = answers && agent_find_addresses(
                                 g->domain, park_nic_mac(port->nic), AGENT_TIMEOUT_S,
                                 &g_array_index(told, struct ip_set, port_index), IGNORE_ERROR);
    }
    json_object_object_del(g->record, "agent");
    if (agent_is_connected(live)) {
        json_add_flag(g->record, "agent", answers);
    }
    return told;
}

/* Their limits will apply to the next QEMU too. */
static void note_cgroups(struct guest *g)
{
    g_autofree char *path =
        g_strdup_printf("/proc/%d/cgroup", virt_qemu_pid(g->domain, IGNORE_ERROR));
    char text[4096];

    halite_read_text(path, text, sizeof(text));
    json_add_text(g->record, "cgroups", text);
}

/* The record comes first, so that a later service knows of the ports and their filters. */
static bool take_over(struct guest *g, xmlDoc *live, bool is_forced, struct halite_error *err)
{
    g_autoptr(json_object) nics = guest_watch(g, live, STAND_IN_PROBE, err);
    g_autoptr(GArray) told = nics ? ask_agent(g, live) : NULL;
    g_autofree char *path = path_of_managed_save(guest_connection(g), virDomainGetName(g->domain));
    int64_t quiet_us;

    if (!nics || !await_quiet(g, &quiet_us, err) ||
        !find_addresses(g, live, told, is_forced, err)) {
        return false;
    }
    note_cgroups(g);
    json_add_text(g->record, "state", "saving");
    json_add_text(g->record, "path", path);
    json_object_object_add(g->record, "nics", json_object_get(nics));
    if (!park_record_write(g->uuid, g->record, err) ||
        !ports_attach(g->ports, guest_connection(g), err) ||
        !ports_await_forwarding(g->ports, err) ||
        (quiet_us && ports_find_traffic(g->ports) > quiet_us && !await_quiet(g, &quiet_us, err)) ||
        !ports_order(g->ports, STAND_IN_PARKED, err) || !ports_divert(g->ports, true, err)) {
        return false;
    }
    int64_t traffic_us = ports_find_traffic(g->ports);

    if (!is_forced && (traffic_us || !quiet_us || ports_find_cause(g->ports) ||
                       activity_find_user(g->domain, live))) {
        return halite_fail(err, HALITE_CANCELLED, "it is no longer idle");
    }
    if (traffic_us > quiet_us) {
        json_add_flag(g->record, "owes_reply", true);
        return park_record_write(g->uuid, g->record, err);
    }
    return true;
}

/* A stand-in speaks unasked when a packet has come, whose client need not wait for a whole save. */
static bool save(struct guest *g, bool is_forced, struct halite_error *err)
{
    g_autofree int *channels = g_new(int, g->ports->len);

    FOR_EACH (const struct port, port, g->ports) {
        channels[port_index] = port->channel;
    }
    if (virt_save_unless(g->domain, NULL, channels, is_forced ? 0 : g->ports->len, err)) {
        return true;
    }
    ports_read_reports(g->ports);
    if (ports_find_cause(g->ports)) {
        err->code = HALITE_CANCELLED;
    }
    return false;
}

bool guest_park(struct guest *g, bool is_forced, struct halite_error *err)
{
    AUTO(domain_lock) *lock = domain_lock_take(g->uuid, err);
    g_autoptr(xmlDoc) live = lock ? check(g, err) : NULL;

    g_clear_pointer(&g->seen_stamp, g_free);
    json_object_object_del(g->record, "stamp");
    bool is_taken_over = live && take_over(g, live, is_forced, err);
    int64_t traffic_us = is_taken_over ? ports_find_traffic(g->ports) : 0;

    if (!is_taken_over || !save(g, is_forced, err)) {
        /* At once, since libvirt may be slow to say more. */
        if (park_record_is_parked(g->record) &&
            (!is_taken_over || virt_state(g->domain) == VIR_DOMAIN_RUNNING)) {
            ports_order(g->ports, STAND_IN_DELIVER, IGNORE_ERROR);
        }
        ports_divert(g->ports, false, IGNORE_ERROR);
        return false;
    }
    /* Until the pause it could still send, and where nothing is diverted also receive. */
    if (ports_find_traffic(g->ports) > traffic_us) {
        json_add_flag(g->record, "owes_reply", true);
    }
    const char *path = json_text(g->record, "path");
    g_autofree char *now = format_utc_time(g_get_real_time());

    memory_queue_leave(&g->ticket);
    saved_image_keep(path);
    ports_divert(g->ports, false, err);
    ports_capture(g->ports, NULL, STAND_IN_PARKED, err);
    guest_set_up_restore(g);
    /* libvirt does not sync the mark that says that the file is complete. */
    if (halite_layer_sync(path, err) && (g->seen_stamp = saved_image_stamp(path))) {
        json_add_text(g->record, "stamp", g->seen_stamp);
    }
    json_add_text(g->record, "state", "parked");
    json_add_text(g->record, "since", now);
    json_object_object_del(g->record, "error");
    json_object_object_del(g->record, "waiting");
    guest_commit(g);
    g->damage.code = HALITE_OK;
    progress_note("%s: parked", guest_name(g));
    return true;
}

int guest_sample_interval_ms(const struct guest *g)
{
    return (int)CLAMP(g->policy.after_s * INT64_C(1000) / 4, FASTEST_SAMPLE_MS, SLOWEST_SAMPLE_MS);
}

/* Moves `idle_since_us` up to the guest's latest work. */
static bool sample(struct guest *g, xmlDoc *live, struct halite_error *err)
{
    g_autofree char *taps =
        xml_signature(live, "/domain/@id | " CONNECTED_INTERFACES "/target/@dev");
    struct activity before = g->activity;
    bool is_new = g_strcmp0(taps, g->watched_taps) != 0;

    if (is_new) {
        g_autoptr(json_object) nics = guest_watch(g, live, STAND_IN_WATCH, err);

        if (!nics) {
            return false;
        }
        g->watched_taps = g_steal_pointer(&taps);
    }
    if (!activity_sample(g->domain, &g->activity, err)) {
        return false;
    }
    int64_t busy_us = is_new || !activity_is_low(&before, &g->activity)
                          ? g->activity.at_us
                          : ports_find_traffic(g->ports);

    g->idle_since_us = MAX(g->idle_since_us, busy_us);
    return true;
}

void guest_park_if_idle(struct guest *g)
{
    int64_t now_us = g_get_monotonic_time();
    struct halite_error err = { 0 };

    if (now_us < g->activity.at_us + guest_sample_interval_ms(g) * 1000) {
        return;
    }
    g_autoptr(xmlDoc) live = xml_of_domain(g->domain, 0, &err);

    if (live && sample(g, live, &err)) {
        if (now_us - g->idle_since_us < (int64_t)g->policy.after_s * G_USEC_PER_SEC) {
            return;
        }
        const char *user =
            monitor_require_halite(g->domain, &err) ? activity_find_user(g->domain, live) : NULL;

        guest_report(g, "waiting", user);
        if (!user && guest_park(g, false, &err)) {
            return;
        }
    }
    g->idle_since_us = g_get_monotonic_time();
    if (err.code != HALITE_OK && err.code != HALITE_CANCELLED && err.os_errno != EWOULDBLOCK &&
        !virt_has_stopped(g->domain)) {
        halite_error_prefix(&err, "cannot park it");
        guest_report(g, "error", err.message);
    }
}
