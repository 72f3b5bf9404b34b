/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Everything slow comes before the pause or after it. That includes libvirt's labelling of the
 * overlays, for each of which AppArmor compiles the domain's profile again. libvirt labels them and
 * switches to them in one call, so it is QEMU that pauses the guest, when the switch reaches it.
 * Memory is then captured in the same pause.
 */
#include "halite/ops/checkpoint/capture.h"

#include "halite/job/interrupt.h"
#include "halite/job/relay.h"
#include "halite/virt/monitor.h"
#include "halite/virt/quiesce.h"
#include "halite/virt/suitability.h"

/* Tells apart any two sets of devices, or of images that are not being frozen. */
#define HARDWARE                                                                                   \
    "/domain/devices/*/alias/@name | //disk[readonly]/source/@index | /domain/vcpu/@current"

enum {
    IMAGE,
    HASHES,
    PARENT,
    FDS
};

struct save {
    struct capture *capture;
    virDomain *domain;
    char fd_names[FDS][32]; /* Empty for those that QEMU has not been given. */
    bool qemu_pauses;       /* Rather than we. */
    bool has_begun;
    int64_t paused_at_us;
};

static bool has_all_memory(json_object *info)
{
    json_object *restore = json_object_object_get(info, "restore");

    return !json_is(restore, "status", "active") && !json_count(restore, "packed-bytes");
}

bool capture_finish_restore(virDomain *domain, struct halite_error *err)
{
    g_autoptr(json_object) info = monitor_call(domain, "query-halite", NULL, -1, err);

    if (!info) {
        return false;
    }
    if (json_is(json_object_object_get(info, "save"), "status", "active")) {
        return halite_fail(err, HALITE_INVALID,
                           "a save or trace of '%s' is under way; try again when 'halite status' "
                           "shows that it has ended",
                           virDomainGetName(domain));
    }
    if (has_all_memory(info)) {
        return true;
    }
    /* An empty trace does it. A guest that cannot be traced says so only once it is whole. */
    g_autoptr(json_object) figures = monitor_trace(domain, 0, err);
    g_autoptr(json_object) after = monitor_call(domain, "query-halite", NULL, -1, IGNORE_ERROR);

    return figures || (after && has_all_memory(after) && interrupt_check(err));
}

bool capture_check(virDomain *domain, xmlDoc *live, struct halite_error *err)
{
    g_autoptr(json_object) probe = monitor_call(domain, "halite-probe", NULL, -1, err);

    return probe && check_savable(virDomainGetConnect(domain), live, err) &&
           (json_flag(probe, "can-save") ||
            halite_fail(err, HALITE_UNSUPPORTED, "QEMU cannot save this domain: %s",
                        json_text(probe, "reason")));
}

static bool check_same_hardware(const struct capture *c, struct halite_error *err)
{
    g_autoptr(xmlDoc) now = xml_of_domain(c->domain, 0, err);

    if (!now) {
        return false;
    }
    g_autofree char *before = xml_signature(c->live, HARDWARE),
                    *after = xml_signature(now, HARDWARE);

    return (g_str_equal(before, after) &&
            disks_are_frozen(virDomainGetConnect(c->domain), now, c->disks)) ||
           halite_fail(err, HALITE_IO,
                       "the domain's devices changed during the checkpoint; try again");
}

static bool begin_save(struct save *s, struct halite_error *err)
{
    const struct capture *c = s->capture;
    g_autofree char *uri = g_strconcat("fd:", s->fd_names[IMAGE], NULL);
    json_object *arguments = json_pair("uri", json_object_new_string(uri));

    json_add_number(arguments, "trace-ms", c->was_running ? c->trace_ms : 0);
    if (*s->fd_names[HASHES]) {
        json_add_text(arguments, "hashes", s->fd_names[HASHES]);
    }
    if (*s->fd_names[PARENT]) {
        json_add_text(arguments, "parent", s->fd_names[PARENT]);
    }
    if (!(s->has_begun = monitor_run(s->domain, "halite-save", arguments, -1, err))) {
        return false;
    }
    g_autoptr(json_object) save = monitor_query_save(s->domain, err);

    if (!save || json_is(save, "mode", "lazy")) {
        return save;
    }
    progress_note("the guest stays paused for the whole save: %s", json_text(save, "reason"));
    g_autoptr(json_object) figures = monitor_await_save(s->domain, err);

    return figures;
}

/* Whether the guest has stayed paused since the disks were frozen. Notes when QEMU paused it. */
static bool is_still_paused(struct save *s)
{
    if (!s->qemu_pauses) {
        return virt_state(s->domain) == VIR_DOMAIN_PAUSED;
    }
    int64_t asked_at_us = g_get_monotonic_time();
    g_autoptr(json_object) info = monitor_call(s->domain, "query-halite", NULL, -1, IGNORE_ERROR);
    json_object *since = json_object_object_get(info, "snapshot-pause-us");

    if (since) {
        s->paused_at_us = asked_at_us - json_object_get_int64(since);
    }
    return since;
}

static bool freeze_and_save(struct save *s, struct halite_error *err)
{
    const struct capture *c = s->capture;

    return disks_freeze(c->domain, c->live, c->disks, false, err) && check_same_hardware(c, err) &&
           begin_save(s, err) &&
           (is_still_paused(s) ||
            halite_fail(err, HALITE_IO,
                        "another program paused or resumed the domain during the checkpoint; try "
                        "again"));
}

/* Without disks there is no snapshot for QEMU to wait for. */
static bool pause_guest(struct save *s, struct halite_error *err)
{
    const GPtrArray *disks = s->capture->disks;

    s->paused_at_us = g_get_monotonic_time();
    if (!(s->qemu_pauses = disks->len)) {
        return virt_pause(s->domain) || virt_fail(err, "cannot pause the domain");
    }
    const struct halite_disk *disk = disks->pdata[0];

    return monitor_run(s->domain, "halite-pause-at-snapshot",
                       json_pair("overlay", json_object_new_string(disk->live_overlay)), -1, err);
}

static bool capture_in_pause(struct save *s, struct halite_error *err)
{
    int state = virt_state(s->domain);

    if (state == VIR_DOMAIN_PAUSED) {
        return freeze_and_save(s, err);
    }
    if (state != VIR_DOMAIN_RUNNING) {
        return halite_fail(err, HALITE_INVALID,
                           "the domain is neither running nor paused; see 'virsh domstate'");
    }
    s->capture->was_running = true;
    if (!pause_guest(s, err)) {
        return false;
    }
    bool is_captured = freeze_and_save(s, err);

    if (!is_captured && s->has_begun) {
        /* A save that is not lazy holds the guest until it is over. */
        monitor_cancel_save(s->domain);
    }
    /* A pause that is someone else's is theirs to end. */
    bool resumes = is_captured || !s->qemu_pauses || is_still_paused(s);

    if ((!resumes || !virt_resume(s->domain)) && virt_state(s->domain) != VIR_DOMAIN_RUNNING) {
        progress_note("the domain may still be paused; try 'virsh resume'");
    }
    s->capture->pause_us = g_get_monotonic_time() - s->paused_at_us;
    return is_captured;
}

/* libvirt moves the definition to the overlay too, but not where it names a pool's volume, and it
 * leaves out what is beneath the frozen disk. */
static bool update_definition(const struct capture *c, struct halite_error *err)
{
    if (virt_is_persistent(c->domain) != 1) {
        return true;
    }
    virConnect *connection = virDomainGetConnect(c->domain);
    g_autoptr(xmlDoc) doc = xml_of_domain(c->domain, VIR_DOMAIN_XML_INACTIVE, err);
    bool changed = false;

    for (guint i = 0; doc && i < c->disks->len; i++) {
        const struct halite_disk *disk = c->disks->pdata[i];
        xmlNode *element = disk_element(doc, disk->target);
        g_autofree char *path = element ? disk_element_path(connection, element) : NULL;
        xmlNode *live = disk_element(c->live, disk->target);

        if (g_strcmp0(path, disk->live_overlay) == 0) {
            xmlNode *frozen = xml_find(element, "backingStore");

            changed |= frozen &&
                       disk_element_listed_depth(frozen) < disk_element_listed_depth(live) &&
                       disk_element_list_chain(frozen, live);
        } else if (g_strcmp0(path, halite_disk_top(disk)->path) == 0) {
            disk_element_list_chain(element, live);
            disk_element_cover(element, disk, disk->live_overlay);
            changed = true;
        }
    }
    return doc && (!changed || xml_define(connection, doc, err));
}

bool capture_disks(struct capture *c, bool quiesces, struct halite_error *err)
{
    disks_flush(c->disks);
    return interrupt_check(err) &&
           (quiesces ? quiesce_and_snapshot(c->domain, c->live, c->disks, &c->may_be_frozen, err)
                     : disks_freeze(c->domain, c->live, c->disks, false, err)) &&
           check_same_hardware(c, err) && update_definition(c, err);
}

static bool send_fd_command(const struct save *s, const char *command, int which, int fd,
                            struct halite_error *err)
{
    return monitor_run(s->domain, command,
                       json_pair("fdname", json_object_new_string(s->fd_names[which])), fd, err);
}

static bool pass_fd(struct save *s, int which, int fd, struct halite_error *err)
{
    if (fd < 0) {
        return true;
    }
    g_snprintf(s->fd_names[which], sizeof(s->fd_names[which]), "halite-%08x", g_random_int());
    return send_fd_command(s, "getfd", which, fd, err);
}

bool capture_run(struct capture *c, int fd, const char *path, struct halite_error *err)
{
    const struct incremental *incremental = c->incremental;
    struct save s = { c, .domain = c->domain };
    AUTO_CLOSE int pipe_fd = -1;
    AUTO(relay) *relay = relay_start(fd, &pipe_fd, err);

    if (!relay) {
        return false;
    }
    bool is_ready = pass_fd(&s, IMAGE, pipe_fd, err) &&
                    (!incremental || (pass_fd(&s, HASHES, incremental->hashes_fd, err) &&
                                      pass_fd(&s, PARENT, incremental->parent_fd, err)));

    close_fd(&pipe_fd);
    disks_flush(c->disks);
    if (is_ready && interrupt_check(err) && capture_in_pause(&s, err) &&
        update_definition(c, err)) {
        c->figures = monitor_await_save(c->domain, err);
    }
    if (s.has_begun && !c->figures) {
        monitor_cancel_save(c->domain);
    }
    /* A save that has begun has taken them. */
    for (int i = 0; !s.has_begun && i < FDS && *s.fd_names[i]; i++) {
        send_fd_command(&s, "closefd", i, -1, IGNORE_ERROR);
    }
    /* If writing failed, that is the cause; QEMU saw only a broken pipe. */
    return (relay_finish(relay, err) || halite_fail_prefix(err, "%s", path)) && c->figures;
}
