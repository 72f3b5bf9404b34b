/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Everything slow comes before the pause or after it. That includes libvirt's labelling of the
 * overlays, for each of which AppArmor compiles the domain's profile again. libvirt labels them and
 * switches to them in one call, so it is QEMU that pauses the guest, when the switch reaches it.
 * Memory is then captured in the same pause.
 *
 * A failure after the disks are frozen merges the guest's overlays back into them.
 */
#include "halite/ops/checkpoint/capture.h"

#include <errno.h>
#include <string.h>

#include "halite/base/output.h"
#include "halite/job/interrupt.h"
#include "halite/job/relay.h"
#include "halite/ops/checkpoint/increment.h"
#include "halite/ops/history/clone-list.h"
#include "halite/ops/history/cookie.h"
#include "halite/ops/history/overlay-record.h"
#include "halite/virt/monitor.h"
#include "halite/virt/save-file.h"
#include "halite/virt/suitability.h"

/* Tells apart any two sets of devices, or of images that are not being frozen. */
#define HARDWARE                                                                                   \
    "/domain/devices/*/alias/@name | //disk[readonly]/source/@index | /domain/vcpu/@current"

struct checkpoint {
    const struct capture_request *request;
    virDomain *domain;
    const char *path;
    xmlDoc *live;
    GPtrArray *disks;
    struct halite_libvirt_header header;
    struct halite_output *output;
    struct relay *relay;
    struct increment *increment; /* Or NULL. */
    char fd_name[32];
    bool qemu_pauses; /* Rather than we. */
    int64_t paused_at_us, pause_us;

    /* What a failure has to undo. */
    bool fd_passed, saving, freezing, frozen;
};

static void checkpoint_clear(struct checkpoint *c)
{
    increment_free(c->increment);
    relay_free(c->relay);
    halite_output_free(c->output);
    g_free(c->header.xml);
    g_free(c->header.cookie);
    g_clear_pointer(&c->disks, g_ptr_array_unref);
    xmlFreeDoc(c->live);
}

static bool is_restored(json_object *info)
{
    json_object *restore = json_object_object_get(info, "restore");

    return !json_is(restore, "status", "active") && !json_count(restore, "packed-bytes");
}

/* halite-save would finish a lazy restore itself, but in the pause. An empty trace does it now. */
static bool settle(virDomain *domain, struct halite_error *err)
{
    g_autoptr(json_object) info = monitor_call(domain, "query-halite", NULL, -1, err);

    if (!info) {
        return false;
    }
    if (json_is(json_object_object_get(info, "save"), "status", "active")) {
        return halite_fail(err, HALITE_INVALID,
                           "a save or trace is under way; wait for it ('halite status')");
    }
    if (is_restored(info)) {
        return true;
    }
    /* A guest that cannot be traced says so only once it is whole, and can still be saved. */
    struct halite_error ignored;
    g_autoptr(json_object) figures = monitor_trace(domain, 0, err);
    g_autoptr(json_object) after = monitor_call(domain, "query-halite", NULL, -1, &ignored);

    return figures || (after && is_restored(after) && interrupt_check(err));
}

static bool name_overlays(struct checkpoint *c, struct halite_error *err)
{
    const struct capture_request *request = c->request;
    g_autofree char *beside_file = g_path_get_dirname(c->path);

    if (!(c->disks = disks_of_domain(c->domain, c->live, request->skipped_disks, err))) {
        return false;
    }
    disks_name_overlays(c->disks, request->overlay_dir, request->device_overlay_dir ?: beside_file);
    return !request->journal || request->journal->announce(request->journal->opaque, c->disks, err);
}

/* No catalogue claims the overlays of a checkpoint file. */
static bool make_for_file(const struct checkpoint *c, const struct halite_disk *disk,
                          struct halite_error *err)
{
    virConnect *connection = virDomainGetConnect(c->domain);

    return overlay_record(connection, disk->live_overlay, halite_disk_top(disk)->path, err) &&
           overlay_record(connection, disk->restore_overlay, halite_disk_top(disk)->path, err) &&
           disk_make_overlay(disk, disk->restore_overlay, err);
}

/* Also writes the XML of the file, which names the restore overlays. */
static bool make_overlays(struct checkpoint *c, struct halite_error *err)
{
    g_autoptr(xmlDoc) saved = xml_of_domain(c->domain, VIR_DOMAIN_XML_MIGRATABLE, err);

    if (!saved || !name_overlays(c, err) || !disks_make_overlays(c->disks, err)) {
        return false;
    }
    for (guint i = 0; i < c->disks->len; i++) {
        struct halite_disk *disk = c->disks->pdata[i];
        g_autofree char *directory = g_path_get_dirname(disk->live_overlay);
        xmlNode *element = disk_element(saved, disk->target);

        if (!element) {
            return halite_fail(err, HALITE_IO, "the domain's disks are changing; try again");
        }
        disk->restore_overlay = disk_overlay_name(halite_disk_top(disk)->path, directory);
        if (!c->request->journal && !make_for_file(c, disk, err)) {
            return false;
        }
        disk_element_list_chain(element, disk_element(c->live, disk->target));
        disk_element_cover(element, disk, disk->restore_overlay);
    }
    c->header.xml = xml_format(saved);
    return true;
}

/* Leaves room for the header, which is written last because it stamps the frozen disks. */
static bool open_output(struct checkpoint *c, struct halite_error *err)
{
    c->header.format = save_file_best_format(virDomainGetConnect(c->domain));
    c->header.cookie = cookie_format(c->live, c->disks);
    uint64_t offset = halite_libvirt_payload_offset(&c->header);

    c->header.data_bytes = offset - HALITE_LIBVIRT_FIXED_BYTES;
    if (!(c->output = halite_output_open(c->path, err))) {
        if (err->os_errno == EACCES) {
            halite_error_advise(err, "use sudo, or another directory");
        }
        return false;
    }
    return lseek(halite_output_fd(c->output), (off_t)offset, SEEK_SET) >= 0 ||
           halite_fail_errno(err, errno, "cannot seek in %s", c->path);
}

static bool pass_pipe(struct checkpoint *c, struct halite_error *err)
{
    AUTO_CLOSE int fd = -1;

    g_snprintf(c->fd_name, sizeof(c->fd_name), "halite-%08x", g_random_int());
    c->relay = relay_start(halite_output_fd(c->output), &fd, err);
    c->fd_passed =
        c->relay && monitor_run(c->domain, "getfd",
                                json_pair("fdname", json_object_new_string(c->fd_name)), fd, err);
    return c->fd_passed;
}

/* QEMU would refuse too, but only once the disks were frozen. */
static bool check_can_save(const struct checkpoint *c, struct halite_error *err)
{
    g_autoptr(json_object) probe = monitor_call(c->domain, "halite-probe", NULL, -1, err);

    return probe && check_savable(virDomainGetConnect(c->domain), c->live, err) &&
           (json_flag(probe, "can-save") ||
            halite_fail(err, HALITE_UNSUPPORTED, "QEMU cannot save this domain: %s",
                        json_text(probe, "reason")));
}

static bool offer_parent(struct checkpoint *c, struct halite_error *err)
{
    const struct capture_request *request = c->request;

    return !request->hashes_path || (c->increment = increment_offer(c->domain, request->parent_path,
                                                                    request->hashes_path, err));
}

static bool prepare(struct checkpoint *c, struct halite_error *err)
{
    if (!settle(c->domain, err) || !offer_parent(c, err) ||
        !(c->live = xml_of_domain(c->domain, 0, err)) || !check_can_save(c, err) ||
        !make_overlays(c, err) || !open_output(c, err) || !pass_pipe(c, err)) {
        return false;
    }
    disks_flush(c->disks);
    return interrupt_check(err);
}

static bool check_same_hardware(const struct checkpoint *c, struct halite_error *err)
{
    g_autoptr(xmlDoc) now = xml_of_domain(c->domain, 0, err);

    if (!now) {
        return false;
    }
    g_autofree char *before = xml_signature(c->live, HARDWARE),
                    *after = xml_signature(now, HARDWARE);

    return (strcmp(before, after) == 0 &&
            disks_are_frozen(virDomainGetConnect(c->domain), now, c->disks)) ||
           halite_fail(err, HALITE_IO, "the domain's devices changed meanwhile; try again");
}

static bool capture_memory(struct checkpoint *c, struct halite_error *err)
{
    g_autofree char *uri = g_strconcat("fd:", c->fd_name, NULL);
    json_object *arguments = json_pair("uri", json_object_new_string(uri));
    uint32_t trace_ms = c->header.was_running ? c->request->trace_ms : 0;

    json_object_object_add(arguments, "trace-ms", json_object_new_int64(trace_ms));
    if (c->increment) {
        increment_add_arguments(c->increment, arguments);
    }
    if (!(c->saving = monitor_run(c->domain, "halite-save", arguments, -1, err))) {
        return false;
    }
    g_autoptr(json_object) save = monitor_query_save(c->domain, err);

    if (!save || json_is(save, "mode", "lazy")) {
        return save;
    }
    progress_note("the guest stays paused for the whole save: %s", json_text(save, "reason"));
    g_autoptr(json_object) figures = monitor_await_save(c->domain, err);

    return figures;
}

/* Whether the guest has stayed paused since the disks were frozen. Notes when QEMU paused it. */
static bool is_still_paused(struct checkpoint *c)
{
    if (!c->qemu_pauses) {
        return virt_state(c->domain) == VIR_DOMAIN_PAUSED;
    }
    struct halite_error ignored;
    int64_t asked_at_us = g_get_monotonic_time();
    g_autoptr(json_object) info = monitor_call(c->domain, "query-halite", NULL, -1, &ignored);
    json_object *since = json_object_object_get(info, "snapshot-pause-us");

    if (since) {
        c->paused_at_us = asked_at_us - json_object_get_int64(since);
    }
    return since;
}

static bool capture_instant(struct checkpoint *c, struct halite_error *err)
{
    c->freezing = true;
    c->frozen = disks_freeze(c->domain, c->live, c->disks, err);
    return c->frozen && check_same_hardware(c, err) && capture_memory(c, err) &&
           (is_still_paused(c) ||
            halite_fail(err, HALITE_IO,
                        "something else paused or resumed the domain meanwhile; try again"));
}

/* A QEMU that has been running since before this command existed refuses it. */
static bool ask_qemu_to_pause(const struct checkpoint *c)
{
    struct halite_error ignored;

    if (c->disks->len == 0) {
        return false;
    }
    const struct halite_disk *disk = c->disks->pdata[0];

    return monitor_run(c->domain, "halite-pause-at-snapshot",
                       json_pair("overlay", json_object_new_string(disk->live_overlay)), -1,
                       &ignored);
}

static bool capture_in_pause(struct checkpoint *c, struct halite_error *err)
{
    int state = virt_state(c->domain);

    if (state == VIR_DOMAIN_PAUSED) {
        return capture_instant(c, err);
    }
    if (state != VIR_DOMAIN_RUNNING) {
        return halite_fail(err, HALITE_INVALID,
                           "the domain is neither running nor paused; see 'virsh domstate'");
    }
    c->header.was_running = true;
    c->qemu_pauses = ask_qemu_to_pause(c);
    c->paused_at_us = g_get_monotonic_time();
    if (!c->qemu_pauses && virDomainSuspend(c->domain) < 0) {
        return virt_fail(err, "cannot pause the domain");
    }
    bool captured = capture_instant(c, err);

    if (!captured && c->saving) {
        /* A save that is not lazy holds the guest until it is over. */
        monitor_cancel_save(c->domain);
    }
    /* A pause that is someone else's is theirs to end. */
    bool resumes = captured || !c->qemu_pauses || is_still_paused(c);

    if ((!resumes || virDomainResume(c->domain) < 0) &&
        virt_state(c->domain) != VIR_DOMAIN_RUNNING) {
        progress_note("the domain may still be paused; try 'virsh resume'");
    }
    c->pause_us = g_get_monotonic_time() - c->paused_at_us;
    return captured;
}

/* libvirt moves the definition to the overlay too, but not where it names a pool's volume, and it
 * leaves out what is beneath the frozen disk. */
static bool update_definition(const struct checkpoint *c, struct halite_error *err)
{
    if (virDomainIsPersistent(c->domain) != 1) {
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

static bool finish_file(struct checkpoint *c, struct halite_error *err)
{
    int fd = halite_output_fd(c->output);

    if (!c->request->no_digest && !cookie_digest_disks(c->live, c->disks, err)) {
        return false;
    }
    g_free(c->header.cookie);
    c->header.cookie = cookie_format(c->live, c->disks);
    if (lseek(fd, 0, SEEK_SET) < 0) {
        return halite_fail_errno(err, errno, "cannot seek in %s", c->path);
    }
    return halite_libvirt_header_write(fd, &c->header, err) && halite_output_commit(c->output, err);
}

static json_object *take(struct checkpoint *c, struct halite_error *err)
{
    g_autoptr(json_object) figures = capture_in_pause(c, err) && update_definition(c, err)
                                         ? monitor_await_save(c->domain, err)
                                         : NULL;

    if (!figures && c->saving) {
        monitor_cancel_save(c->domain);
    }
    /* If writing failed, that is the cause; QEMU saw only a broken pipe. */
    if (!relay_finish(c->relay, err)) {
        halite_error_prefix(err, "%s", c->path);
        return NULL;
    }
    return figures && finish_file(c, err) ? g_steal_pointer(&figures) : NULL;
}

static void undo(struct checkpoint *c)
{
    struct halite_error ignored;

    if (c->fd_passed && !c->saving) {
        monitor_run(c->domain, "closefd", json_pair("fdname", json_object_new_string(c->fd_name)),
                    -1, &ignored);
    }
    /* First, because a full file system may be the trouble, and merging needs room. */
    g_clear_pointer(&c->relay, relay_free);
    g_clear_pointer(&c->output, halite_output_free);
    if (c->freezing) {
        disks_thaw(c->domain, c->disks, c->frozen);
    }
}

struct capture *capture_take(const struct capture_request *request, struct halite_error *err)
{
    __attribute__((cleanup(checkpoint_clear))) struct checkpoint c = { .request = request,
                                                                       .domain = request->domain,
                                                                       .path = request->path };
    json_object *figures = prepare(&c, err) ? take(&c, err) : NULL;

    if (!figures) {
        undo(&c);
        return NULL;
    }
    struct capture *capture = g_new(struct capture, 1);

    if (c.increment) {
        increment_keep(c.increment);
    }
    halite_disks_keep_overlays(c.disks);
    /* The checkpoint needs the files of an ephemeral clone. */
    char uuid[VIR_UUID_STRING_BUFLEN];

    virDomainGetUUIDString(c.domain, uuid);
    clone_list_forget(virDomainGetConnect(c.domain), uuid);
    *capture =
        (struct capture){ g_steal_pointer(&c.disks), figures, c.header.was_running, c.pause_us };
    return capture;
}

void capture_free(struct capture *capture)
{
    if (capture) {
        g_ptr_array_unref(capture->disks);
        json_object_put(capture->figures);
        g_free(capture);
    }
}
