/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/service/wake.h"

#include <errno.h>
#include <inttypes.h>

#include "halite/disk/layer-file.h"
#include "halite/host/meminfo.h"
#include "halite/job/lock.h"
#include "halite/job/program.h"
#include "halite/ops/park/record.h"
#include "halite/ops/park/saved-image.h"
#include "halite/text/times.h"
#include "halite/virt/clock.h"
#include "halite/virt/domain-log.h"
#include "halite/virt/footprint.h"
#include "halite/virt/monitor.h"
#include "halite/virt/restore-socket.h"

enum {
    RETRY_US = 100 * 1000,
    FIRST_PAUSE_S = 2, /* After a failure, doubling up to */
    MOST_DOUBLINGS = 5
};

enum attempt {
    STARTED,
    LATER,
    FAILED
};

static void count(struct guest *g, const char *key, uint64_t more)
{
    json_add_number(g->record, key, json_count(g->record, key) + more);
}

static void mark_unparked(struct guest *g)
{
    static const char *const keys[] = { "since", "stamp", "owes_reply", "waiting", "warning" };

    if (json_is(g->record, "state", "parked")) {
        json_object_object_del(g->record, "error");
    }
    for (size_t i = 0; i < ARRAY_COUNT(keys); i++) {
        json_object_object_del(g->record, keys[i]);
    }
    json_add_text(g->record, "state", "unparked");
    g->failure_count = 0;
    g->retry_us = 0;
    guest_commit(g);
}

static void deliver(struct guest *g)
{
    struct halite_error err;
    g_autoptr(xmlDoc) live = xml_of_domain(g->domain, 0, &err);

    if (!live || !ports_deliver(g->ports, live, &err)) {
        progress_note("%s: the packets that were held for it are lost: %s", guest_name(g),
                      err.message);
    }
}

/* The guest's memory is lost. Status says so for as long as the image is there. */
static void abandon_image(struct guest *g, const char *what)
{
    g_autofree char *aside = saved_image_set_aside(json_text(g->record, "path"));
    g_autofree char *text =
        aside ? g_strdup_printf("%s; its image, which may be older than its disks, is now %s; "
                                "remove that once you do not need it",
                                what, aside)
              : g_strconcat(what, "; its image is gone", NULL);

    json_add_text(g->record, "lost_image", aside);
    json_object_object_del(g->record, "path");
    guest_report(g, "lost", text);
}

/* An image that is whole, and that someone else has had libvirt pass over, was given up. */
static void note_boot(struct guest *g)
{
    g_autofree char *kept = saved_image_kept_path(json_text(g->record, "path"));

    deliver(g);
    if (g->ticket.is_admitted || !saved_image_check(kept, NULL, NULL, IGNORE_ERROR)) {
        abandon_image(g, "libvirt could not use its managed save, and has booted it afresh");
    } else {
        progress_note("%s: no longer parked, since it has been booted afresh", guest_name(g));
    }
    mark_unparked(g);
}

static void welcome(struct guest *g, const char *cause, int64_t wanted_us)
{
    if (virt_state_is(g->domain, VIR_DOMAIN_RUNNING, VIR_DOMAIN_RUNNING_BOOTED) == 1) {
        note_boot(g);
        return;
    }
    int64_t started_us = g_get_monotonic_time();

    if (json_object_object_get(g->record, "agent")) {
        clock_set_promptly(g->domain, json_flag(g->record, "agent"));
    }
    int64_t clock_ms = (g_get_monotonic_time() - started_us) / 1000;

    deliver(g);
    uint64_t elapsed_ms = MAX(g_get_monotonic_time() - wanted_us, 0) / 1000;
    g_autofree char *now = format_utc_time(g_get_real_time());
    json_object *last = json_add_object(g->record, "last_wake");

    json_add_text(last, "time", now);
    json_add_text(last, "cause", cause);
    json_add_number(last, "elapsed_ms", elapsed_ms);
    count(g, "wakes", 1);
    count(g, "wake_ms", elapsed_ms);
    mark_unparked(g);
    progress_note("%s: woken by %s: elapsed_ms=%" PRIu64 " clock_ms=%" PRId64, guest_name(g), cause,
                  elapsed_ms, clock_ms);
}

/* A file that has been found damaged is not read again at every packet. */
static bool check_image(struct guest *g, struct saved_image_needs *needs, struct halite_error *err)
{
    const char *path = json_text(g->record, "path");

    saved_image_keep(path);
    g_autofree char *stamp = saved_image_stamp(path);

    if (g->damage.code == HALITE_CORRUPT && g_strcmp0(stamp, g->seen_stamp) == 0) {
        *err = g->damage;
        return false;
    }
    g_free(g->seen_stamp);
    g->seen_stamp = g_strdup(stamp);
    if (!saved_image_check(path, json_text(g->record, "stamp"), needs, err)) {
        halite_error_advise(err, "it stays parked. Put a good copy of the file back, or give up "
                                 "the guest's memory with 'virsh managedsave-remove'");
        g->damage = *err;
        return false;
    }
    g->damage.code = HALITE_OK;
    json_add_text(g->record, "stamp", stamp);
    return true;
}

/* By then libvirt-guests may have saved the others, and this one would be switched off. */
static bool is_host_stopping(void)
{
    static const char *const argv[] = { "systemctl", "show", "--value", "-pSystemState", NULL };
    g_autofree char *state = NULL;

    return access("/run/systemd/system", F_OK) == 0 && program_run(argv, &state, IGNORE_ERROR) &&
           g_str_has_prefix(state, "stopping");
}

/* Lets a save or a start end. A job on a guest that runs may have no end. */
static void await_transition(struct guest *g)
{
    if (virt_state(g->domain) == VIR_DOMAIN_PAUSED) {
        virt_await_job(g->domain, IGNORE_ERROR);
    }
}

/* A template is halited's, and so outside the guest's cgroups. Looking for it takes time. */
static bool admit(struct guest *g, const struct saved_image_needs *needs, struct halite_error *err)
{
    uint64_t on_host = halite_meminfo_available_bytes();
    uint64_t allowed =
        MIN(on_host, halite_meminfo_available_bytes_in(json_text(g->record, "cgroups")));

    return memory_queue_admit(&g->ticket, needs->memory_bytes + needs->template_bytes,
                              allowed + MIN(needs->template_bytes, on_host - allowed), err) ||
           (needs->template_bytes && footprint_has_sibling(g->domain) &&
            memory_queue_admit(&g->ticket, needs->memory_bytes, allowed, err));
}

/* Storage can damage a file and leave its stamp, and then QEMU is the first to notice. */
static void explain_failure(struct guest *g, struct halite_error *err)
{
    g_autofree char *cause = domain_log_cause(guest_connection(g), guest_name(g));
    struct halite_error damage;

    if (access(json_text(g->record, "path"), F_OK) < 0) {
        abandon_image(g, "libvirt has removed its managed save, and failed to start it");
    } else if (cause) {
        json_object_object_del(g->record, "stamp");
        if (!check_image(g, NULL, &damage)) {
            *err = damage;
        }
    }
}

static enum attempt try_start(struct guest *g, struct halite_error *err)
{
    struct saved_image_needs needs;

    if (!guest_connect(g, err)) {
        return g->is_gone ? FAILED : LATER;
    }
    await_transition(g);
    if (virt_is_active(g->domain)) {
        return STARTED;
    }
    if (!check_image(g, &needs, err)) {
        return virt_is_active(g->domain) ? LATER : FAILED;
    }
    AUTO(domain_lock) *lock = admit(g, &needs, err) ? domain_lock_take(g->uuid, err) : NULL;

    if (!lock) {
        return LATER;
    }
    if (is_host_stopping()) {
        halite_error_set(err, HALITE_INVALID, "the host is shutting down");
        return FAILED;
    }
    ports_divert(g->ports, true, err);
    if (virt_start(g->domain)) {
        return STARTED;
    }
    virt_error_set(err, "libvirt cannot start it");
    ports_divert(g->ports, false, IGNORE_ERROR);
    if (!virt_has_stopped(g->domain)) {
        return LATER; /* Someone else has been quicker, or libvirtd has gone. */
    }
    explain_failure(g, err);
    return FAILED;
}

bool guest_wake(struct guest *g, const char *cause, int64_t wanted_us, struct halite_error *err)
{
    int64_t deadline_us = g_get_monotonic_time() + (int64_t)MAX_HELD_S * G_USEC_PER_SEC;
    enum attempt attempt;

    ports_order(g->ports, STAND_IN_WAKING, err);
    while ((attempt = try_start(g, err)) == LATER && g_get_monotonic_time() < deadline_us) {
        guest_report(g, "waiting", err->message);
        g_usleep(RETRY_US);
    }
    if (attempt == STARTED) {
        welcome(g, cause, wanted_us);
        return true;
    }
    g_autofree char *text = g_strconcat("cannot wake it: ", err->message, NULL);

    memory_queue_leave(&g->ticket);
    ports_order(g->ports, STAND_IN_PARKED, IGNORE_ERROR);
    g->retry_us = g_get_monotonic_time() + ((int64_t)FIRST_PAUSE_S * G_USEC_PER_SEC
                                            << MIN(g->failure_count, MOST_DOUBLINGS));
    g->failure_count++;
    count(g, "failed_wakes", 1);
    json_object_object_del(g->record, "waiting");
    guest_report(g, "error", text);
    guest_commit(g);
    return false;
}

static void stay_parked(struct guest *g)
{
    struct halite_error err;

    if (json_is(g->record, "state", "saving")) {
        g_autofree char *now = format_utc_time(g_get_real_time());

        guest_set_up_restore(g);
        halite_layer_sync(json_text(g->record, "path"), &err);
        json_add_text(g->record, "state", "parked");
        json_add_text(g->record, "since", now);
    }
    bool was_damaged = g->damage.code != HALITE_OK;

    ports_order(g->ports, STAND_IN_PARKED, &err);
    if (!check_image(g, NULL, &err)) {
        halite_error_prefix(&err, "cannot wake it");
        guest_report(g, "error", err.message);
    } else if (was_damaged) {
        g->retry_us = 0;
        guest_report(g, "error", NULL);
    }
    guest_commit(g);
}

bool guest_look(struct guest *g, struct halite_error *err)
{
    int64_t now_us = g_get_monotonic_time();

    ports_divert(g->ports, false, err);
    if (!guest_connect(g, err)) {
        return false;
    }
    await_transition(g);
    int has_save = virt_has_managed_save(g->domain), state = virt_state(g->domain);

    if (has_save < 0 || state == VIR_DOMAIN_NOSTATE) {
        return virt_fail(err, "cannot tell whether the domain runs");
    }
    if (state != VIR_DOMAIN_SHUTOFF && json_is(g->record, "state", "parked")) {
        welcome(g, "a start through libvirt", now_us);
    } else if (state != VIR_DOMAIN_SHUTOFF) {
        deliver(g);
        mark_unparked(g);
    } else if (virt_has_managed_save(g->domain) != 0) {
        stay_parked(g);
    } else {
        progress_note("%s: no longer parked, since it has no managed save", guest_name(g));
        mark_unparked(g);
    }
    return true;
}

/* Returns whether the guest still needs its image. */
static bool follow_restore(struct guest *g)
{
    g_autoptr(json_object) restore = restore_socket_query(g->domain);
    bool lacked_memory = g->lacks_memory;

    g->lacks_memory = json_is(restore, "status", "failed");
    if (g->lacks_memory && (!lacked_memory || !*json_text(g->record, "error"))) {
        g_autofree char *kept = saved_image_kept_path(json_text(g->record, "path"));
        g_autofree char *text = g_strdup_printf(
            "part of its memory cannot be read from %s: %s; run 'halite recover' with a good copy "
            "of that file, or else shut the guest down",
            kept, json_text(restore, "cause"));

        guest_report(g, "error", text);
    } else if (lacked_memory && !g->lacks_memory) {
        guest_report(g, "error", NULL);
    }
    return restore;
}

/*
 * For a guest whose restore has not been completed, and never will be. No service need have run
 * when it ended, and it may have been booted since. Returns the cause, if its image is to blame.
 */
static char *find_loss(struct guest *g)
{
    g_autofree char *kept = saved_image_kept_path(json_text(g->record, "path"));
    struct halite_error err;

    if (virt_has_managed_save(g->domain) != 0 || access(kept, F_OK) < 0) {
        return NULL;
    }
    char *cause = domain_log_cause(guest_connection(g), guest_name(g));

    return cause || saved_image_check(kept, NULL, NULL, &err)
               ? cause
               : g_strconcat("its memory is lost, since its image could not be read: ", err.message,
                             NULL);
}

void guest_finish_waking(struct guest *g)
{
    const char *path = json_text(g->record, "path");
    struct halite_error err;

    if (json_object_object_get(g->record, "nics")) {
        ports_retire(g->ports, guest_connection(g));
        json_object_object_del(g->record, "nics");
        guest_commit(g);
    }
    if (!*path || !g->domain) {
        memory_queue_leave(&g->ticket);
        return;
    }
    if (follow_restore(g)) {
        return;
    }
    g_autoptr(json_object) info = monitor_call(g->domain, "query-halite", NULL, -1, &err);
    json_object *restore = json_object_object_get(info, "restore");

    /* QEMU may be just exiting over a damaged block, or libvirt may be busy. */
    if (info ? json_is(restore, "status", "active") || json_is(restore, "status", "failed") ||
                   json_flag(info, "collapsing")
             : !virt_has_stopped(g->domain) &&
                   (monitor_require_halite(g->domain, &err) || err.code != HALITE_INVALID)) {
        return;
    }
    memory_queue_leave(&g->ticket);
    g_autofree char *loss = json_is(restore, "status", "completed") ? NULL : find_loss(g);

    if (loss) {
        json_object_object_del(g->record, "error");
        abandon_image(g, loss);
    } else {
        saved_image_let_go(path);
        json_object_object_del(g->record, "path");
        guest_commit(g);
    }
}
