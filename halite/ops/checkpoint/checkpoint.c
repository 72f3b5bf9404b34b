/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/checkpoint/checkpoint.h"

#include <errno.h>
#include <fcntl.h>

#include "halite/base/output.h"
#include "halite/catalogue/memory.h"
#include "halite/disk/check.h"
#include "halite/job/interrupt.h"
#include "halite/job/service-socket.h"
#include "halite/ops/checkpoint/capture.h"
#include "halite/ops/checkpoint/destination.h"
#include "halite/ops/history/clone-list.h"
#include "halite/ops/history/cookie.h"
#include "halite/ops/history/frozen.h"
#include "halite/ops/history/media.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/recovery.h"
#include "halite/ops/history/report.h"
#include "halite/ops/history/saved.h"
#include "halite/ops/merge/cleanup.h"
#include "halite/ops/merge/deferred.h"
#include "halite/virt/agent.h"
#include "halite/virt/clone-metadata.h"
#include "halite/virt/firmware.h"
#include "halite/virt/inventory.h"
#include "halite/virt/monitor.h"
#include "halite/virt/open-files.h"
#include "halite/virt/quiesce.h"

struct job {
    const struct checkpoint_request *request;
    struct history *history;
    struct halite_checkpoint *checkpoint; /* Ours, unless it is the history's. */
    char *path;                           /* Of its save file; NULL if it gets no memory. */
    GHashTable *media;                    /* From media_keep(), or NULL. */
    bool is_for_clones, stores_hashes;
    struct capture capture;
};

static void job_clear(struct job *job)
{
    json_object_put(job->capture.figures);
    incremental_free(job->capture.incremental);
    g_clear_pointer(&job->media, g_hash_table_unref);
    g_free(job->path);
    if (job->history && job->checkpoint != job->history->checkpoint) {
        halite_checkpoint_free(job->checkpoint);
    }
}

static struct history *open_history(const struct checkpoint_request *request,
                                    struct halite_error *err)
{
    g_autoptr(virDomain) domain = virt_open_domain(request->uri, request->domain, err);

    /* Before the lock, which a restore or a pull may need to get the guest out of a failing fetch.
     */
    if (domain && !disks_await_fetch(domain, err)) {
        return NULL;
    }
    if (!request->file) {
        return history_open_domain(request->uri, request->domain, HALITE_CHANGE, err);
    }
    return domain ? history_open_for_file(virDomainGetConnect(domain), virt_uuid(domain).text,
                                          request->domain, err)
                  : NULL;
}

static bool check_domain(const struct job *job, struct halite_error *err)
{
    const struct history *h = job->history;
    const char *name = h->catalogue->domain;

    if (!h->domain) {
        return halite_fail(err, HALITE_INVALID,
                           "libvirt no longer knows '%s'; 'halite restore' brings it back", name);
    }
    if (!check_no_internal_snapshot(h->domain, err)) {
        return false;
    }
    if (h->live || job->request->file) {
        return monitor_require_halite(h->domain, err);
    }
    if (virt_has_managed_save(h->domain) != 0) {
        return halite_fail(
            err, HALITE_INVALID,
            "'%s' has a managed save, and resuming that would write to the "
            "checkpoint's disks; start the domain, or use 'virsh managedsave-remove'",
            name);
    }
    return frozen_check_branch(h, err) &&
           (job->request->force || !history_is_saved(h) ||
            halite_fail(err, HALITE_INVALID,
                        "'%s' has been saved to a file, and restoring that would write to the "
                        "checkpoint's disks; restore it first, or use --force if you never will",
                        name));
}

static bool prepare_chains(const struct job *job, struct halite_error *err)
{
    struct history *h = job->history;
    const char *const *skipped = job->request->skip_disks;
    g_autoptr(GPtrArray) disks = history_read_disks(h, history_machine(h), WRITABLE_DISKS);

    for (const char *const *target = skipped; target && *target; target++) {
        if (!disk_element(history_machine(h), *target)) {
            return halite_fail(err, HALITE_INVALID,
                               "the domain has no disk '%s'; see 'virsh domblklist'", *target);
        }
    }
    FOR_EACH (struct halite_disk, disk, disks) {
        const char *target = disk->target;

        if (skipped && g_strv_contains(skipped, target)) {
            g_ptr_array_add(job->checkpoint->left_out, g_strdup(target));
        } else if (!cleanup_shorten_chain(h, target, err)) {
            return false;
        }
    }
    return true;
}

static bool prepare_for_file(struct job *job, struct halite_error *err)
{
    virDomain *domain = job->history->domain;

    return open_files_check(domain, err) &&
           (job->path = destination_check(domain, job->request->file, job->request->force, err)) &&
           capture_finish_restore(domain, err);
}

static bool prepare_for_catalogue(struct job *job, struct halite_error *err)
{
    struct history *h = job->history;

    if ((h->live && !job->request->disks_only &&
         !(job->media = media_keep(h, job->checkpoint, err))) ||
        !prepare_chains(job, err) || !history_store_definition(h, job->checkpoint, err)) {
        return false;
    }
    if (!job->media || !h->live) {
        return true;
    }
    job->path = halite_memory_path(h->catalogue, job->checkpoint->id);
    g_autofree char *hashes = halite_hashes_path(h->catalogue);
    g_autofree char *origin = xml_text(h->live, CLONE_MARK "/@domain");
    g_autofree char *origin_id = xml_text(h->live, CLONE_MARK "/@checkpoint");
    g_autofree char *parent = memory_parent(h->catalogue);

    /* One that is for clones leaves the cache to the next checkpoint, unless only forks use it. */
    job->stores_hashes = !job->is_for_clones || !parent;
    if (!parent && job->is_for_clones) {
        parent = memory_newest(h->catalogue, true);
    }
    parent = parent ?: memory_inherit(h->catalogue, origin, origin_id);
    return capture_finish_restore(h->domain, err) &&
           (job->capture.incremental = incremental_new(parent, hashes, err));
}

static bool quiesces(const struct job *job)
{
    return job->history->live && job->request->disks_only && !job->request->no_quiesce;
}

/* All of this can take long, so it ends with a fresh look at the domain. */
static bool prepare(struct job *job, struct halite_error *err)
{
    struct history *h = job->history;
    bool was_active = h->live;

    if (!check_domain(job, err) || !disks_await_fetch(h->domain, err) ||
        !(job->request->file ? prepare_for_file : prepare_for_catalogue)(job, err) ||
        !history_refresh(h, err)) {
        return false;
    }
    if (!h->domain || was_active != (h->live != NULL) ||
        (was_active && !job->request->disks_only) != (job->path != NULL)) {
        return halite_fail(err, HALITE_IO, "'%s' has just been started or stopped; try again",
                           h->catalogue->domain);
    }
    if (quiesces(job) && !quiesce_check(h->domain, h->live, err)) {
        halite_error_prefix(err, "cannot freeze the file systems of '%s'", h->catalogue->domain);
        return halite_fail_advise(err, "--no-quiesce takes the disks as a power cut leaves them");
    }
    return !job->path || capture_check(h->domain, h->live, err);
}

/* Gives the checkpoint its disks, and names their overlays. */
static bool add_disks(const struct job *job, struct halite_error *err)
{
    const struct history *h = job->history;
    const struct checkpoint_request *request = job->request;
    GPtrArray *disks = disks_of_domain(h->domain, history_machine(h), request->skip_disks, err);
    g_autofree char *for_devices =
        request->file ? g_path_get_dirname(job->path) : halite_disk_path(h->catalogue, NULL);

    if (!disks) {
        return false;
    }
    g_ptr_array_extend_and_steal(job->checkpoint->disks, disks);
    disks = job->checkpoint->disks;
    disks_name_overlays(disks, request->overlay_dir, for_devices);
    FOR_EACH (struct halite_disk, disk, disks) {
        xmlNode *element = disk_element(history_machine(h), disk->target);
        g_autofree char *directory = g_path_get_dirname(disk->live_overlay);

        disk->restore_overlay = disk_overlay_name(halite_disk_top(disk)->path, directory);
        /* A file is read back by what its XML lists. */
        if (request->file) {
            disk_element_add_backing(element, disk);
        } else {
            g_ptr_array_set_size(disk->layers, 0);
            history_read_chain(h, element, disk);
        }
        if (!disk->layers->len) {
            return virt_fail(err, "cannot find disk %s", disk->target);
        }
    }
    return true;
}

/* The XML of the save file, in which each disk is its restore overlay. */
static char *describe_machine(const struct job *job, struct halite_error *err)
{
    const struct history *h = job->history;
    g_autoptr(xmlDoc) doc = xml_of_domain(h->domain, VIR_DOMAIN_XML_MIGRATABLE, err);

    if (!doc) {
        return NULL;
    }
    FOR_EACH (const struct halite_disk, disk, job->checkpoint->disks) {
        xmlNode *element = disk_element(doc, disk->target);

        if (!element) {
            return halite_fail_null(err, HALITE_IO, "disk %s has just been detached; try again",
                                    disk->target);
        }
        disk_element_list_chain(element, disk_element(h->live, disk->target));
        disk_element_cover(element, disk, disk->restore_overlay);
    }
    if (job->media) {
        media_redirect(h, job->media, doc);
    }
    agent_note_kind(doc, agent_probe(h->domain, h->live));
    return xml_format(doc);
}

/* What the catalogue does once it has recorded a checkpoint, a file needs before it is written. */
static bool complete_export(const struct job *job, struct halite_error *err)
{
    const GPtrArray *disks = job->checkpoint->disks;

    FOR_EACH (struct halite_disk, disk, disks) {
        if ((!job->request->no_digest && !disk_data_digest(disk, err)) ||
            !overlay_record(job->history->connection, disk->restore_overlay,
                            halite_disk_top(disk)->path, err) ||
            !disk_make_overlay(disk, disk->restore_overlay, err)) {
            return false;
        }
    }
    return true;
}

static bool seek(const struct job *job, int fd, uint64_t offset, struct halite_error *err)
{
    return lseek(fd, (off_t)offset, SEEK_SET) >= 0 ||
           halite_fail_errno(err, errno, "cannot seek in %s", job->path);
}

/* The header is written last, because it stamps the frozen disks. A draft of it measures it. */
static bool write_save_file(struct job *job, int fd, struct halite_error *err)
{
    const struct history *h = job->history;
    struct capture *capture = &job->capture;
    g_autofree char *xml = describe_machine(job, err);

    if (!xml) {
        return false;
    }
    history_stamp_layers(job->checkpoint);
    g_autofree char *draft = cookie_format(job->checkpoint, h->live);
    struct halite_libvirt_header header = { .format = save_file_best_format(h->connection),
                                            .xml = xml,
                                            .cookie = draft };
    uint64_t offset = halite_libvirt_payload_offset(&header);

    capture->domain = h->domain;
    capture->live = h->live;
    capture->disks = job->checkpoint->disks;
    capture->trace_ms = job->request->trace_ms;
    if (!seek(job, fd, offset, err) || !capture_run(capture, fd, job->path, err) ||
        (job->request->file && !complete_export(job, err))) {
        return false;
    }
    history_stamp_layers(job->checkpoint);
    g_autofree char *cookie = cookie_format(job->checkpoint, h->live);

    header.cookie = cookie;
    header.data_bytes = offset - HALITE_LIBVIRT_FIXED_BYTES;
    header.was_running = job->checkpoint->was_running = capture->was_running;
    /* From the moment that it exists, the checkpoint needs the files of an ephemeral clone. */
    if (!job->is_for_clones) {
        clone_list_forget(h->connection, h->catalogue->uuid);
    }
    return seek(job, fd, 0, err) && halite_libvirt_header_write(fd, &header, err);
}

static bool take_active(struct job *job, struct halite_error *err)
{
    /* A crash ends the clones too, and what the record does not name is swept. */
    if (job->is_for_clones) {
        AUTO_CLOSE int fd = open(job->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

        return fd < 0 ? halite_fail_errno(err, errno, "cannot create %s", job->path)
                      : write_save_file(job, fd, err);
    }
    AUTO(halite_output) *output = halite_output_open(job->path, err);

    if (!output) {
        return err->os_errno == EACCES && halite_fail_advise(err, "use sudo, or another directory");
    }
    return write_save_file(job, halite_output_fd(output), err) && halite_output_commit(output, err);
}

static bool store_firmware(const struct job *job, struct halite_error *err)
{
    const struct history *h = job->history;
    g_autofree char *firmware = firmware_export(h->connection, history_machine(h), err);

    return firmware && halite_checkpoint_write(h->catalogue, job->checkpoint, HALITE_FIRMWARE_FILE,
                                               firmware, err);
}

/* A restore boots from the stored definition, so that must have the disks that are frozen. */
static bool store_bootable_definition(const struct job *job, struct halite_error *err)
{
    const struct history *h = job->history;
    g_autofree char *live = xml_signature(h->live, WRITABLE_DISKS "/target/@dev");
    g_autofree char *defined =
        h->defined ? xml_signature(h->defined, WRITABLE_DISKS "/target/@dev") : NULL;

    if (g_strcmp0(live, defined) == 0) {
        return true;
    }
    g_autoptr(xmlDoc) doc = xml_of_domain(h->domain, VIR_DOMAIN_XML_MIGRATABLE, err);
    g_autofree char *xml = doc ? xml_format(doc) : NULL;

    return xml &&
           halite_checkpoint_write(h->catalogue, job->checkpoint, HALITE_DEFINITION_FILE, xml, err);
}

static bool take_disks_only(const struct job *job, struct halite_error *err)
{
    const struct history *h = job->history;
    struct capture capture = { h->domain, h->live, .disks = job->checkpoint->disks };

    job->checkpoint->was_running = true;
    if (!store_bootable_definition(job, err) || !capture_disks(&capture, quiesces(job), err)) {
        /* If the job is left to the next command, that must not undo another program's freeze. */
        h->catalogue->intent.thaws = capture.may_be_frozen;
        halite_catalogue_commit(h->catalogue, IGNORE_ERROR);
        return false;
    }
    history_stamp_layers(job->checkpoint);
    return store_firmware(job, err);
}

static bool take_shut_off(const struct job *job, struct halite_error *err)
{
    struct history *h = job->history;
    const GPtrArray *disks = job->checkpoint->disks;
    g_autoptr(xmlDoc) doc = xmlCopyDoc(h->defined, 1);

    FOR_EACH (const struct halite_disk, disk, disks) {
        xmlNode *element = disk_element(doc, disk->target);

        if (!history_lock_layer(h, halite_disk_top(disk)->path, err)) {
            return false;
        }
        disk_element_set_chain(element, disk->layers);
        disk_element_cover(element, disk, disk->live_overlay);
        disk_element_forget_partial_chain(h->connection, element);
    }
    disks_flush(disks);
    history_stamp_layers(job->checkpoint);
    return store_firmware(job, err) && interrupt_check(err) &&
           xml_define(h->connection, doc, err) && history_refresh(h, err) &&
           (!h->live || halite_fail(err, HALITE_IO, "'%s' has just been started; try again",
                                    h->catalogue->domain));
}

static void make_current(struct halite_catalogue *catalogue,
                         const struct halite_checkpoint *checkpoint)
{
    g_free(catalogue->current);
    catalogue->current = g_strdup(checkpoint->id);
}

static bool add_to_catalogue(struct job *job, struct halite_error *err)
{
    struct halite_catalogue *catalogue = job->history->catalogue;
    struct halite_checkpoint *checkpoint = job->checkpoint;

    if (job->path && !memory_enter(catalogue, checkpoint, job->path, err)) {
        return false;
    }
    g_autofree char *borrower = job->is_for_clones && checkpoint->ancestors->len
                                    ? halite_memory_path(catalogue, checkpoint->memory)
                                    : NULL;

    /* What it borrows cannot shrink unless its index can be read, also after a crash. */
    if (borrower && !halite_layer_sync(borrower, err)) {
        return false;
    }
    checkpoint->parent = g_strdup(catalogue->current);
    if (!checkpoint->is_deleted) {
        make_current(catalogue, checkpoint);
    }
    catalogue->intent.resumes = catalogue->intent.thaws = false;
    halite_catalogue_add(catalogue, checkpoint);
    if (!halite_catalogue_commit(catalogue, err)) {
        halite_catalogue_remove(catalogue, g_steal_pointer(&job->checkpoint));
        return false;
    }
    job->history->checkpoint = checkpoint;
    return true;
}

static bool take(void *opaque, struct halite_error *err)
{
    struct job *job = opaque;

    return (!job->is_for_clones ||
            clone_list_add_overlays(job->history, job->checkpoint->disks, err)) &&
           disks_make_overlays(job->checkpoint->disks, err) &&
           (job->path            ? take_active(job, err)
            : job->history->live ? take_disks_only(job, err)
                                 : take_shut_off(job, err)) &&
           (job->request->file || add_to_catalogue(job, err));
}

static bool run(struct job *job, struct halite_error *err)
{
    struct history *h = job->history;
    struct halite_intent *intent = &h->catalogue->intent;

    halite_intent_reset(intent, "checkpoint");
    intent->resumes = job->path && virt_state(h->domain) == VIR_DOMAIN_RUNNING;
    intent->thaws = quiesces(job);
    FOR_EACH (const struct halite_disk, disk, job->checkpoint->disks) {
        const char *top = halite_disk_top(disk)->path;

        halite_catalogue_claim_top(h->catalogue, top, disk->target);
        halite_catalogue_claim(h->catalogue, disk->live_overlay);
        halite_intent_add_switch(intent, disk->target, top, disk->live_overlay);
    }
    return history_run_job(h, take, job, err);
}

/*
 * A hold counts only while its file exists, so it can be recorded beforehand. The checkpoint file
 * may be moved, so its restore overlay holds the frozen disk as well.
 */
static bool run_for_file(struct job *job, struct halite_error *err)
{
    struct history *h = job->history;
    const GPtrArray *disks = job->checkpoint->disks;
    guint claim_count = h->catalogue->claims->len, hold_count = h->catalogue->holds->len;

    FOR_EACH (const struct halite_disk, disk, disks) {
        const char *top = halite_disk_top(disk)->path;

        if (!overlay_record(h->connection, disk->live_overlay, top, err)) {
            return false;
        }
        halite_catalogue_hold(h->catalogue, job->path, top);
        halite_catalogue_hold(h->catalogue, disk->restore_overlay, top);
    }
    bool is_taken = run(job, err);

    if (is_taken) {
        frozen_mark_for_file(h, job->checkpoint, job->path);
    } else {
        FOR_EACH (const struct halite_disk, disk, disks) {
            unlink(disk->restore_overlay);
        }
        g_ptr_array_set_size(h->catalogue->holds, (gint)hold_count);
    }
    history_release_claims(h, claim_count);
    return is_taken;
}

static json_object *describe(const struct job *job)
{
    const struct history *h = job->history;
    const struct halite_checkpoint *checkpoint = job->checkpoint;
    g_autofree char *memory =
        checkpoint->memory ? halite_memory_path(h->catalogue, checkpoint->memory) : NULL;
    json_object *report = report_start(h);

    if (h->checkpoint) {
        report_checkpoint(report, h->catalogue, checkpoint);
    }
    json_add_text(report, "file", memory ?: job->path);
    json_add_number(report, "pause-us", job->capture.pause_us);
    json_object *list = json_add_array(report, "disks");

    FOR_EACH (const struct halite_disk, disk, checkpoint->disks) {
        json_object *entry = json_append_object(list);

        json_add_text(entry, "target", disk->target);
        json_add_text(entry, "frozen", halite_disk_top(disk)->path);
        json_add_text(entry, "overlay", disk->live_overlay);
    }
    json_object_object_add(report, "save", json_object_get(job->capture.figures));
    return report;
}

/* The checkpoint stands, so none of this fails. */
static void finish(struct job *job)
{
    struct history *h = job->history;

    if (job->capture.incremental && job->stores_hashes) {
        incremental_store_hashes(job->capture.incremental);
    }
    if (h->checkpoint) {
        if (!job->request->no_digest) {
            history_add_digests(h, h->checkpoint);
        }
        frozen_mark_for_catalogue(h, h->checkpoint);
    }
    frozen_mark_branch(h, job->checkpoint);
}

/* The clock may have been set back, and the newest must still come last. */
static uint64_t next_time_us(const GPtrArray *checkpoints)
{
    const struct halite_checkpoint *newest =
        checkpoints->len ? checkpoints->pdata[checkpoints->len - 1] : NULL;

    return MAX((uint64_t)g_get_real_time(), newest ? newest->created_us + 1 : 0);
}

/* One that is deleted from the start goes by itself, however the command ends. */
static bool take_checkpoint(struct job *job, const char *name, bool is_deleted,
                            struct halite_error *err)
{
    struct history *h = job->history;

    if (!(job->checkpoint =
              history_new_checkpoint(h, is_deleted ? NULL : name, job->request->description,
                                     next_time_us(h->catalogue->checkpoints), err))) {
        return false;
    }
    if (is_deleted) {
        g_free(job->checkpoint->name);
        job->checkpoint->name = g_strdup(name);
    }
    if (!prepare(job, err) || !add_disks(job, err) ||
        (is_deleted && !deferred_delete(h, job->checkpoint, err))) {
        return false;
    }
    /* The service waits for our lock, and so takes over if we are killed. */
    if (job->is_for_clones) {
        service_call(h->root, false, IGNORE_ERROR);
    }
    if (!(job->request->file ? run_for_file : run)(job, err)) {
        return false;
    }
    finish(job);
    return true;
}

/* The old one keeps the name until the new one is whole. */
static bool replace(struct job *job, struct halite_error *err)
{
    struct history *h = job->history;

    if (!h->live && !job->request->disks_only &&
        halite_catalogue_named(h->catalogue, job->request->name)->memory) {
        return halite_fail(
            err, HALITE_INVALID,
            "'%s' is not running, so the new '%s' would lack the memory that the old "
            "one has; start the domain, or use --disks-only",
            h->catalogue->domain, job->request->name);
    }
    if (!take_checkpoint(job, job->request->name, true, err)) {
        return false;
    }
    make_current(h->catalogue, h->checkpoint);
    return deferred_replace(h, h->checkpoint, job->request->name, err);
}

json_object *checkpoint_take(const struct checkpoint_request *request, virDomain **active,
                             struct halite_error *err)
{
    AUTO(history) *h = open_history(request, err);
    __attribute__((cleanup(job_clear))) struct job job = { request, .history = h };
    bool replaces = h && request->replace && history_can_replace(h, request->name);

    if (!h ||
        (request->name && !replaces && !history_check_name(h, request->name, "--replace", err))) {
        return NULL;
    }
    bool is_taken =
        replaces ? replace(&job, err) : take_checkpoint(&job, request->name, false, err);
    json_object *report = is_taken ? describe(&job) : NULL;

    if (replaces) {
        /* The history's pointers are about to change. */
        job.checkpoint = job.checkpoint == h->checkpoint ? NULL : job.checkpoint;
        deferred_collect(h);
    } else if (!request->file) {
        cleanup_after_job(h, NULL);
    }
    if (report && h->live) {
        *active = g_steal_pointer(&h->domain);
    }
    return report;
}

bool checkpoint_take_for_clones(struct history *h, uint64_t *pause_us, struct halite_error *err)
{
    static const struct checkpoint_request request = { .no_digest = true };
    __attribute__((cleanup(job_clear))) struct job job = { &request, h, .is_for_clones = true };
    bool is_taken = take_checkpoint(&job, "live", true, err);

    *pause_us = job.capture.pause_us;
    return is_taken;
}
