/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The guest that runs now is given up last, so that every step before can be undone.
 *
 * 1. Make the overlays, and check the host, the machine and the image.
 * 2. Try the new definition, which libvirt may refuse, and start a copy of the machine.
 * 3. Stop the guest with a managed save, which 'virsh start' resumes even if we are killed.
 * 4. Change the definition, record the old state, and have libvirt start the guest.
 *
 * The end of the job, in recovery.c, then removes the managed save, or else resumes it.
 */
#include "halite/ops/restore/restore.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "halite/catalogue/integrity.h"
#include "halite/catalogue/suspects.h"
#include "halite/job/interrupt.h"
#include "halite/ops/history/cookie.h"
#include "halite/ops/history/frozen.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/recorded.h"
#include "halite/ops/history/recovery.h"
#include "halite/ops/history/report.h"
#include "halite/ops/history/saved.h"
#include "halite/ops/merge/cleanup.h"
#include "halite/ops/restore/old-state.h"
#include "halite/ops/restore/source.h"
#include "halite/read/fd-server.h"
#include "halite/read/verify.h"
#include "halite/virt/agent.h"
#include "halite/virt/clock.h"
#include "halite/virt/definition.h"
#include "halite/virt/firmware.h"
#include "halite/virt/hardware.h"
#include "halite/virt/inventory.h"
#include "halite/virt/monitor.h"
#include "halite/virt/preflight.h"
#include "halite/virt/restore-socket.h"
#include "halite/virt/test-start.h"

/* The history is not refreshed during the step, so `live` is the guest that is being replaced. */
struct job {
    struct history *history;
    const struct restore_request *request;
    struct memory_source *memory; /* Or NULL. */
    struct restore_source source;
    bool discards;        /* The old disks and firmware are not kept as a checkpoint. */
    bool spares_firmware; /* A file overwrites none that is worth keeping. */
    GPtrArray *notes;

    xmlDoc *old_machine, *old_definition, *new_definition;
    struct image_file *image; /* NULL if the memory is elsewhere, or in QEMU's own format. */
    struct halite_fd_server *fd_server;
};

static void job_clear(struct job *job)
{
    halite_fd_server_free(job->fd_server);
    image_file_free(job->image);
    xmlFreeDoc(job->new_definition);
    xmlFreeDoc(job->old_definition);
    xmlFreeDoc(job->old_machine);
    g_clear_pointer(&job->notes, g_ptr_array_unref);
    restore_source_clear(&job->source);
}
#define AUTO_JOB __attribute__((cleanup(job_clear))) struct job

static bool start_from_file(const struct job *job, const char *xml, struct halite_error *err)
{
    const struct save_file *file = job->source.file;
    unsigned flags = (job->request->paused ? VIR_DOMAIN_SAVE_PAUSED : 0) |
                     (job->request->running ? VIR_DOMAIN_SAVE_RUNNING : 0);

    if (job->memory) {
        job->memory->was_used = true;
    }
    return virt_restore(job->history->connection, file->path, xml, flags) ||
           virt_fail(err, "cannot restore '%s'", file->name);
}

bool restore_check_not_running(const struct history *h, const struct restore_request *request,
                               struct halite_error *err)
{
    return !h->live || request->force ||
           halite_fail(err, HALITE_INVALID,
                       "'%s' is running; use --force to discard that guest and restore the "
                       "checkpoint",
                       h->catalogue->domain);
}

/* A saved guest is as much alive as a running one, if its disks are to be frozen or discarded. */
static bool check_domain(const struct job *job, bool takes_disks, struct halite_error *err)
{
    const struct history *h = job->history;
    const char *name = h->catalogue->domain;

    if (takes_disks && h->domain && !check_no_internal_snapshot(h->domain, err)) {
        return false;
    }
    if (h->domain && virt_has_managed_save(h->domain) == 1) {
        return halite_fail(err, HALITE_INVALID,
                           "'%s' has a managed save, which its next start would go back to; "
                           "%suse 'virsh managedsave-remove'",
                           name, h->live ? "" : "start it, or ");
    }
    if (takes_disks && !job->request->force && history_is_saved(h)) {
        return halite_fail(err, HALITE_INVALID,
                           "'%s' has been saved to a file, which could no longer be restored "
                           "afterwards; restore that file, or use --force if you never will",
                           name);
    }
    return restore_check_not_running(h, job->request, err);
}

static bool make_overlays(const struct job *job, struct halite_error *err)
{
    struct history *h = job->history;
    const GPtrArray *disks = job->source.disks;

    for (guint i = 0; i < disks->len; i++) {
        const struct halite_disk *disk = disks->pdata[i];
        const char *old = ((struct halite_switch *)h->catalogue->intent.switches->pdata[i])->from;
        xmlNode *element = disk_element(job->source.file->doc, disk->target);

        if ((!h->live && halite_catalogue_claim_of(h->catalogue, old) && access(old, F_OK) == 0 &&
             !history_lock_layer(h, old, err)) ||
            (!h->checkpoint && !overlay_record(h->connection, disk->live_overlay,
                                               halite_disk_top(disk)->path, err)) ||
            !disk_make_overlay(disk, disk->live_overlay, err)) {
            return false;
        }
        xml_set(xml_find(element, "source[@file]"), "file", disk->live_overlay);
        disk_element_forget_partial_chain(h->connection, element);
        /* The catalogue says itself what becomes of the old layers. */
        bool names_old = old && h->domain && !h->checkpoint;

        lines_add(job->notes, "%s: the guest now writes to %s%s%s.", disk->target,
                  disk->live_overlay, names_old ? "; what it had before is kept in " : "",
                  names_old ? old : "");
    }
    return true;
}

static bool open_image(struct job *job, struct halite_error *err)
{
    const char *path = job->source.file->path;
    struct halite_verify_observer observer = { .progress = show_verifying };
    bool is_at_stake = job->history->live || job->discards;

    if (!(job->image = image_file_open(path, err))) {
        return err->code == HALITE_FOREIGN && !is_at_stake;
    }
    if (is_at_stake && !job->request->no_verify &&
        !halite_verify(job->image->reader, &observer, err)) {
        if (err->code != HALITE_CANCELLED) {
            halite_suspects_add_image(path);
        }
        return interrupt_check(err) && halite_fail_prefix(err, "%s", path);
    }
    return (job->fd_server = halite_fd_server_start(job->image->file->fd, job->image->reader, err));
}

static bool check_source(struct job *job, struct halite_error *err)
{
    const struct history *h = job->history;
    const struct save_file *file = job->source.file;

    if (!preflight_check_file(h->connection, file, err) ||
        (h->live && file->header && !preflight_check_replacement(h->domain, file, err))) {
        return false;
    }
    /* This shows that the copy that counts can be taken, once the guest has stopped. */
    g_autofree char *firmware = firmware_export(h->connection, file->doc, err);

    return firmware && (!file->header || job->memory || open_image(job, err)) &&
           interrupt_check(err);
}

/* A transient domain is defined as it is for a moment, or libvirt would forget it when it stops. */
static bool change_definition(struct job *job, struct halite_error *err)
{
    const struct history *h = job->history;
    const struct restore_source *source = &job->source;
    struct halite_intent *intent = &h->catalogue->intent;
    bool is_transient = h->domain && !h->defined;

    if (!h->domain && !source->definition) {
        lines_add(job->notes, "The domain is transient: libvirt forgets it when it stops, unless "
                              "you 'virsh define' its XML.");
        return true;
    }
    if (is_transient && !source->file->header) {
        return halite_fail(err, HALITE_INVALID,
                           "'%s' is transient, and the checkpoint has no memory; use "
                           "'virsh destroy' first",
                           h->catalogue->domain);
    }
    /* The inactive XML of a domain that was undefined while it ran stays as it was then. */
    unsigned flags = is_transient ? 0 : VIR_DOMAIN_XML_INACTIVE;

    /* The checks can take long, and an edit from that time must not be lost. */
    if (h->domain && !(job->old_definition = xml_of_domain(h->domain, flags, err))) {
        return false;
    }
    if (h->defined) {
        g_free(intent->definition);
        intent->definition = xml_format(job->old_definition);
    }
    job->new_definition = xmlCopyDoc(job->old_definition ?: source->definition, 1);
    if (!is_transient) {
        hardware_match(job->new_definition, source->file->doc, source->disks, job->notes);
    }
    if (!h->domain) {
        lines_add(job->notes, "The domain has been defined, as it was at the checkpoint.");
    }
    intent->defines = xml_define(h->connection, job->new_definition, err);
    return intent->defines ||
           (h->domain &&
            halite_fail_advise(err, "make the definition fit the checkpoint with 'virsh edit'"));
}

/* Such a guest cannot be saved, and may not even answer. */
static bool lacks_memory(const struct history *h)
{
    g_autoptr(json_object) waiting = restore_socket_query_if_waiting(h->domain);
    g_autoptr(json_object) info =
        !waiting && definition_has_halite(h->live)
            ? monitor_call(h->domain, "query-halite", NULL, -1, IGNORE_ERROR)
            : NULL;

    return waiting || json_count(json_object_object_get(info, "restore"), "lost-blocks");
}

static bool stop_guest(const struct history *h, struct halite_error *err)
{
    h->catalogue->intent.saves = true;
    if (!halite_catalogue_commit(h->catalogue, err)) {
        return false;
    }
    if (virt_state(h->domain) == VIR_DOMAIN_CRASHED || lacks_memory(h)) {
        return virt_power_off(h->domain) || virt_has_stopped(h->domain) ||
               virt_fail(err, "cannot power the domain off");
    }
    if (virt_save(h->domain, NULL, err) || virt_has_stopped(h->domain)) {
        return true;
    }
    if (interrupt_check(err)) {
        halite_error_prefix(err,
                            "'%s' keeps running, because it could not be brought back if the "
                            "restore failed",
                            h->catalogue->domain);
        halite_error_advise(err, "to give that guest up, use 'virsh destroy' first");
    }
    return false;
}

static bool is_started(const struct job *job)
{
    const struct halite_checkpoint *checkpoint = job->history->checkpoint;

    return job->source.file->header || job->request->paused || job->request->running ||
           (checkpoint && checkpoint->was_running);
}

/* A checkpoint without memory is booted from the definition, if at all. */
static xmlDoc *new_machine(const struct job *job)
{
    return job->source.file->header ? job->source.file->doc : job->new_definition;
}

static bool replace_guest(const struct job *job, struct halite_error *err)
{
    const struct history *h = job->history;
    const GPtrArray *disks = job->source.disks;

    /* A save takes long, and after a kill in it the guest must not boot from the new overlays. */
    if (!xml_define(h->connection, job->old_definition, err) ||
        (is_started(job) && !test_start(h->connection, new_machine(job), disks, err)) ||
        !interrupt_check(err) || !stop_guest(h, err)) {
        return false;
    }
    /* An image that is older than the log's last save passes for a disk of the saved guest. */
    FOR_EACH (struct halite_disk, disk, disks) {
        utimensat(AT_FDCWD, disk->live_overlay, NULL, 0);
    }
    lines_add(job->notes, "Discarded the memory of the guest that was running.");
    return xml_define(h->connection, job->new_definition, err);
}

/* For when no guest runs. A file leaves the old disks as they are, so only firmware is at stake. */
static bool record_old_state(const struct job *job, struct halite_error *err)
{
    struct history *h = job->history;
    struct halite_intent *intent = &h->catalogue->intent;
    g_autofree char *firmware = firmware_export(h->connection, job->old_machine, err);

    if (!firmware || !(intent->firmware = firmware_export(h->connection, new_machine(job), err))) {
        return false;
    }
    bool has_firmware = !job->spares_firmware && old_state_is_new_firmware(h, firmware);

    if (job->discards) {
        if ((intent->discards = h->checkpoint)) {
            old_state_list_discarded(h, job->notes);
        }
        if (has_firmware) {
            lines_add(job->notes,
                      "Discarded the UEFI variables and TPM state that the domain had.");
        }
    } else if ((h->checkpoint || has_firmware) &&
               !old_state_keep(h, job->old_machine, firmware, job->source.file->doc, err)) {
        halite_error_prefix(err, "cannot keep the domain's present disks as a checkpoint");
        return halite_fail_advise(err, "--force discards them instead");
    }
    intent->machine = xml_format(new_machine(job));
    intent->is_powered_off = true;
    return halite_catalogue_commit(h->catalogue, err);
}

static bool start_guest(const struct job *job, struct halite_error *err)
{
    virConnect *connection = job->history->connection;
    const struct restore_request *request = job->request;
    const struct save_file *file = job->source.file;
    g_autofree char *xml = xml_format(new_machine(job));

    if (file->header) {
        const struct image_file *image = job->memory ? job->memory->image : job->image;
        bool is_paused = request->paused || (!request->running && !file->header->was_running);

        return (!image || !(is_paused || firmware_lacks_variables(file->doc)) ||
                firmware_write_variables(file, image, err)) &&
               start_from_file(job, xml, err);
    }
    if (!firmware_import(connection, job->new_definition, job->source.firmware, err)) {
        return false;
    }
    return !is_started(job) || virt_boot(connection, xml, request->paused) ||
           virt_fail(err, "cannot boot '%s' from the checkpoint", file->name);
}

static bool restore(void *opaque, struct halite_error *err)
{
    struct job *job = opaque;

    return make_overlays(job, err) && check_source(job, err) && change_definition(job, err) &&
           (!job->history->live || replace_guest(job, err)) && record_old_state(job, err) &&
           start_guest(job, err);
}

static bool run(struct job *job, struct halite_error *err)
{
    struct history *h = job->history;
    const struct restore_source *source = &job->source;
    const char *chosen = job->request->overlay_dir;
    struct halite_intent *intent = &h->catalogue->intent;

    if (!(job->old_machine = old_state_describe(h, source->definition ?: source->file->doc, err))) {
        return false;
    }
    halite_intent_reset(intent, "restore");
    intent->checkpoint = h->checkpoint ? g_strdup(h->checkpoint->id) : NULL;
    intent->definition = h->defined ? xml_format(h->defined) : NULL;
    FOR_EACH (struct halite_disk, disk, source->disks) {
        g_autofree char *old = history_top(h, job->old_machine, disk->target);
        g_autofree char *named =
            xml_text(disk_element(source->file->doc, disk->target), "source/@file");
        g_autofree char *directory =
            chosen ? g_canonicalize_filename(chosen, NULL) : g_path_get_dirname(named);

        disk->live_overlay = disk_overlay_name(halite_disk_top(disk)->path, directory);
        halite_catalogue_claim(h->catalogue, disk->live_overlay);
        halite_intent_add_switch(intent, disk->target, old && *old == '/' ? old : NULL,
                                 disk->live_overlay);
    }
    if (!history_run_job(h, restore, job, err)) {
        return false;
    }
    if (h->kept) {
        frozen_mark_for_catalogue(h, h->kept);
        history_add_digests(h, h->kept);
        lines_add(job->notes,
                  "The disks that the domain had until now are kept as %s@%s%s; "
                  "'halite delete' frees them.",
                  h->catalogue->domain, h->kept->name,
                  job->request->force ? ", since the checkpoint was not verified first" : "");
    }
    return true;
}

static struct restore_result *describe(struct job *job)
{
    struct history *h = job->history;
    struct restore_result *result = g_new0(struct restore_result, 1);
    xmlDoc *machine = history_refresh(h, IGNORE_ERROR) ? history_machine(h) : NULL;

    result->notes = g_steal_pointer(&job->notes);
    result->domain = h->live && virDomainRef(h->domain) == 0 ? h->domain : NULL;
    result->report = report_start(h);
    if (h->checkpoint) {
        result->source = g_strdup_printf("%s@%s", h->catalogue->domain, h->checkpoint->name);
        json_add_text(result->report, "name", h->checkpoint->name);
    } else {
        result->source = g_strdup(job->source.file->path);
        json_add_text(result->report, "file", result->source);
    }
    json_add_text(result->report, "kept", h->kept ? h->kept->name : NULL);
    json_object *list = json_add_array(result->report, "disks");

    XML_FOR_EACH (element, machine, WRITABLE_DISKS) {
        g_autofree char *target = xml_text(element, "target/@dev");
        g_autofree char *path = disk_element_path(h->connection, element);
        json_object *entry = json_append_object(list);

        json_add_text(entry, "target", target);
        json_add_text(entry, "overlay", path);
    }
    return result;
}

/* Only a state that is known to be whole is worth the old one. */
static bool may_discard(const struct restore_request *request)
{
    return request->force && !request->no_verify && !request->trust_disks;
}

struct restore_result *restore_checkpoint(struct history *h, const struct restore_request *request,
                                          struct memory_source *memory, struct halite_error *err)
{
    AUTO_JOB job = { h, request, memory, .discards = may_discard(request) && !memory,
                     .notes = g_ptr_array_new_with_free_func(g_free) };
    enum disk_check how = request->trust_disks ? CHECK_PRESENT
                          : job.discards       ? CHECK_ALL
                                               : CHECK_QUICK;
    /* Reading the disks can take long, and the domain may be started meanwhile. */
    bool is_restored = check_domain(&job, true, err) &&
                       restore_source_from_catalogue(&job.source, h, how, err) &&
                       history_refresh(h, err) && check_domain(&job, true, err) && run(&job, err);

    cleanup_after_job(h, is_restored ? job.notes : NULL);
    return is_restored ? describe(&job) : NULL;
}

static bool restore_checkpoint_file(struct job *job, struct halite_error *err)
{
    struct history *h = job->history;
    const struct save_file *file = job->source.file;
    AUTO(halite_checkpoint) *checkpoint = halite_checkpoint_new(NULL);
    bool has_firmware = old_state_has_firmware(h, file->doc);
    guint claim_count = h->catalogue->claims->len;

    job->source.disks = g_ptr_array_ref(checkpoint->disks);
    if (!cookie_import(file, job->request->trust_disks, checkpoint, err) ||
        !history_refresh(h, err)) {
        return false;
    }
    if (has_firmware && h->is_temporary) {
        return halite_fail(err, HALITE_IO,
                           "the UEFI variables and TPM state of '%s' have to be kept in the "
                           "catalogue, which cannot be written; use sudo",
                           file->name);
    }
    job->spares_firmware = !has_firmware;
    job->discards = may_discard(job->request) && (h->live || has_firmware);
    bool is_restored = check_domain(job, has_firmware && !job->discards, err) && run(job, err);

    history_release_claims(h, claim_count);
    if (is_restored && h->domain && !check_no_internal_snapshot(h->domain, IGNORE_ERROR)) {
        progress_note("the domain's internal snapshots stay in the disks that it had before");
    }
    return is_restored;
}

static bool restore_plain_save(const struct job *job, struct halite_error *err)
{
    if (job->history->live) {
        return halite_fail(err, HALITE_INVALID,
                           "'%s' is running, and this file is a save, not a checkpoint, so its "
                           "memory may not fit the disks; to restore it anyway, use 'virsh "
                           "destroy' first",
                           job->history->catalogue->domain);
    }
    return start_from_file(job, NULL, err);
}

struct restore_result *restore_local(const struct restore_request *request, const char *source,
                                     struct halite_error *err)
{
    g_autofree char *name = recorded_resolve(source);
    AUTO(history) *h = NULL;

    if (history_is_reference(name)) {
        h = history_open(request->uri, name, HALITE_CHANGE, err);
        return h ? restore_checkpoint(h, request, NULL, err) : NULL;
    }
    AUTO_JOB job = { .request = request, .notes = g_ptr_array_new_with_free_func(g_free) };
    const struct save_file *file = job.source.file = save_file_open(name, err);
    g_autoptr(virConnect) connection = file ? virt_connect_local(request->uri, err) : NULL;

    if (!connection ||
        !(job.history = h = history_open_for_file(connection, file->uuid, file->name, err))) {
        return NULL;
    }
    bool is_restored = cookie_is_checkpoint(file->cookie) ? restore_checkpoint_file(&job, err)
                                                          : restore_plain_save(&job, err);

    return is_restored ? describe(&job) : NULL;
}

bool restore_set_clock(const struct restore_result *result)
{
    struct halite_error err;
    g_autoptr(xmlDoc) doc = result->domain ? xml_of_domain(result->domain, 0, &err) : NULL;

    /* A guest that has only now been booted reads the host's clock by itself. */
    if (!doc || !agent_has_channel(doc) ||
        virt_state_is(result->domain, VIR_DOMAIN_RUNNING, VIR_DOMAIN_RUNNING_BOOTED) != 0) {
        return false;
    }
    if (!clock_set(result->domain, &err)) {
        progress_note("the guest's clock is behind: %s; 'virsh domtime --now' sets it",
                      err.message);
        return false;
    }
    return true;
}

void restore_result_free(struct restore_result *result)
{
    if (result) {
        g_clear_pointer(&result->domain, virDomainFree);
        g_ptr_array_unref(result->notes);
        json_object_put(result->report);
        g_free(result->source);
        g_free(result);
    }
}
