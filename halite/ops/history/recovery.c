/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What a job has done is read off the domain and the files. Where it cannot be told which of two
 * layers has the guest's writes, both are kept.
 *
 * A job that has failed is undone on the spot. After a kill, others may have come to depend on its
 * layers, so merging and deleting those is left to cleanup_layers(), which looks for such users.
 */
#include "halite/ops/history/recovery.h"

#include <errno.h>

#include "halite/catalogue/overlays.h"
#include "halite/disk/stamp.h"
#include "halite/ops/history/saved.h"
#include "halite/virt/block-job.h"
#include "halite/virt/firmware.h"
#include "halite/virt/monitor.h"
#include "halite/virt/quiesce.h"

static bool has_top(const struct history *h, xmlDoc *doc, const char *target, const char *path)
{
    g_autofree char *top = history_top(h, doc, target);

    return halite_layer_is_same(top, path);
}

static bool is_switched(const struct history *h, xmlDoc *doc, const struct halite_switch *change)
{
    return has_top(h, doc, change->target, change->to);
}

static void set_target(struct halite_claim *claim, const char *target, bool is_detached)
{
    if (claim) {
        char *copy = g_strdup(target);

        g_free(claim->target);
        claim->target = copy;
        claim->is_detached = is_detached;
    }
}

/* Gives the definition's disk the chain that the running guest has from `top` down. */
static bool define_as_live(struct history *h, const char *target, const char *top,
                           struct halite_error *err)
{
    return history_define_disk(h, target, disk_element(h->live, target), top, err);
}

static bool finish_switch(struct history *h, const struct halite_switch *change, bool keeps_old,
                          struct halite_error *err)
{
    struct halite_claim *old = halite_catalogue_claim_of(h->catalogue, change->from);

    if (old && old->target) {
        set_target(old, keeps_old ? old->target : NULL, keeps_old);
    }
    set_target(halite_catalogue_claim_of(h->catalogue, change->to), change->target, false);
    /* libvirt does not move a definition that names a pool's volume. */
    return !is_switched(h, h->live, change) || is_switched(h, h->defined, change) ||
           !has_top(h, h->defined, change->target, change->from) ||
           define_as_live(h, change->target, change->to, err);
}

/* For a new layer that the domain is not on, though a guest may have been. */
static void keep_if_written(struct history *h, const struct halite_switch *change)
{
    if (halite_layer_has_data(change->to)) {
        set_target(halite_catalogue_claim_of(h->catalogue, change->to), change->target, true);
    }
}

/* Data in a layer that the job itself fills (`is_copy`) is no sign that a guest has been on it. */
static bool end_switch(struct history *h, const struct halite_switch *change,
                       enum job_outcome outcome, bool is_copy, struct halite_error *err)
{
    if (outcome == JOB_SUCCEEDED || (h->domain ? is_switched(h, history_machine(h), change)
                                               : !is_copy && halite_layer_has_data(change->to))) {
        return finish_switch(h, change, false, err);
    }
    if (!has_top(h, is_copy ? history_machine(h) : h->live, change->target, change->from)) {
        keep_if_written(h, change);
        return true;
    }
    /* The domain may have been started just as its definition changed. */
    return !is_switched(h, h->defined, change) ||
           define_as_live(h, change->target, change->from, err);
}

static bool names_overlay(xmlDoc *doc, const char *path)
{
    g_autofree char *text = doc ? xml_format(doc) : NULL;

    /* XML escapes nothing in this part of the name. */
    return text && strstr(text, g_strrstr(path, OVERLAY_MARK));
}

/* Removes the overlay that a failed job has made, unless it holds data or is in use. */
static void remove_overlay(const struct history *h, const char *path, bool is_merged)
{
    if ((is_merged || !halite_layer_has_data(path)) && !names_overlay(h->live, path) &&
        !names_overlay(h->defined, path) && !history_layer_is_saved(path)) {
        unlink(path);
    }
}

/* Copies what the guest has written to its new overlay into the disk, and moves the guest back. */
static bool merge_back(const struct history *h, const struct halite_switch *change)
{
    struct halite_error err;

    /* Merging any other top would write to an image that someone else has frozen. */
    if (!is_switched(h, h->live, change)) {
        return false;
    }
    if (block_job_commit_top(h->domain, change->target, &err)) {
        return true;
    }
    progress_note("%s", err.message);
    return false;
}

static bool resume_after_checkpoint(const struct history *h, struct halite_error *err)
{
    /* QEMU learns that nobody reads its save only when it writes. */
    monitor_cancel_save(h->domain);
    if (!h->catalogue->intent.resumes || virt_state(h->domain) != VIR_DOMAIN_PAUSED) {
        return true;
    }
    if (!virt_resume(h->domain)) {
        return virt_fail(err, "cannot resume '%s'", h->catalogue->domain);
    }
    progress_note("'%s' was left paused, and has been resumed", h->catalogue->domain);
    return true;
}

static bool end_checkpoint(void *owner, enum job_outcome outcome, struct halite_error *err)
{
    struct history *h = owner;

    if (!history_refresh(h, err) ||
        (outcome == JOB_KILLED && h->live && !resume_after_checkpoint(h, err))) {
        return false;
    }
    /* libvirt thaws the guest itself, unless it has died too. */
    if (outcome == JOB_KILLED && h->catalogue->intent.thaws && h->live &&
        !quiesce_thaw(h->domain, err)) {
        progress_note("%s", err->message);
    }
    FOR_EACH (const struct halite_switch, change, h->catalogue->intent.switches) {
        bool is_merged = outcome == JOB_FAILED && merge_back(h, change);

        if ((outcome == JOB_FAILED && !history_refresh(h, err)) ||
            !end_switch(h, change, outcome, false, err)) {
            return false;
        }
        if (outcome != JOB_FAILED) {
            continue;
        }
        if (has_top(h, history_machine(h), change->target, change->from)) {
            remove_overlay(h, change->to, is_merged);
        } else if (h->live) {
            progress_note("disk %s stays on the overlay %s, and no data is lost; "
                          "'virsh blockcommit --active --shallow --pivot' merges it",
                          change->target, change->to);
        }
    }
    return true;
}

/* Such a job has changed nothing that matters until it ends, or is told to pivot. */
static bool abort_block_job(const struct history *h, const struct halite_switch *change,
                            bool is_pull, struct halite_error *err)
{
    xmlNode *element = h->live ? disk_element(h->live, change->target) : NULL;
    xmlNode *mirror = element ? xml_find(element, "mirror") : NULL;
    g_autofree char *destination = mirror ? disk_element_path(h->connection, mirror) : NULL;

    return !element || !(is_pull || halite_layer_is_same(destination, change->to)) ||
           block_job_abort(h->domain, change->target, is_pull, err);
}

static bool end_block_job(void *owner, enum job_outcome outcome, struct halite_error *err)
{
    struct history *h = owner;
    bool is_pull = g_str_equal(h->catalogue->intent.kind, "pull");

    FOR_EACH (const struct halite_switch, change, h->catalogue->intent.switches) {
        if ((outcome != JOB_SUCCEEDED &&
             !(history_refresh(h, err) && abort_block_job(h, change, is_pull, err))) ||
            !history_refresh(h, err) || !end_switch(h, change, outcome, !is_pull, err)) {
            return false;
        }
    }
    return true;
}

/* Whether the domain's managed save is of the guest that the restore stopped. */
static bool has_old_guest(const struct history *h, enum job_outcome outcome)
{
    const struct halite_intent *intent = &h->catalogue->intent;
    bool has_save = intent->saves && h->domain && virt_has_managed_save(h->domain) == 1;

    if (!has_save || outcome != JOB_KILLED) {
        return has_save;
    }
    g_autoptr(xmlDoc) saved = xml_of_managed_save(h->domain, IGNORE_ERROR);

    FOR_EACH (const struct halite_switch, change, h->catalogue->intent.switches) {
        if (saved && !is_switched(h, saved, change)) {
            return true;
        }
    }
    /* Without disks it cannot be told from a later one, but for the domain's running. */
    return saved && !intent->switches->len && h->live;
}

/* A restore switches all disks or none. Its new definition can be taken back until a guest runs. */
static bool is_restored(const struct history *h, enum job_outcome outcome)
{
    const struct halite_intent *intent = &h->catalogue->intent;
    const struct halite_checkpoint *checkpoint =
        halite_catalogue_find(h->catalogue, intent->checkpoint);
    bool is_definition_final =
        !intent->definition || (intent->is_powered_off && checkpoint && !checkpoint->memory);

    FOR_EACH (const struct halite_switch, change, h->catalogue->intent.switches) {
        bool is_defined = is_switched(h, h->defined, change);

        if (h->live ? is_switched(h, h->live, change)
                    : outcome == JOB_KILLED &&
                          ((is_defined && is_definition_final) ||
                           ((is_defined || !h->domain) && halite_layer_has_data(change->to)))) {
            return true;
        }
    }
    return outcome == JOB_SUCCEEDED || (!intent->switches->len && intent->is_powered_off &&
                                        h->live && (!intent->saves || has_old_guest(h, outcome)));
}

/* A transient domain is defined for the time of a restore, or libvirt would forget it. */
static bool undefine(struct history *h, struct halite_error *err)
{
    if (h->defined && !virt_undefine(h->domain, true)) {
        return virt_fail(err, "cannot remove the definition that the restore gave '%s'",
                         h->catalogue->domain);
    }
    return history_refresh(h, err);
}

static bool finish_restore(struct history *h, enum job_outcome outcome, struct halite_error *err)
{
    struct halite_catalogue *catalogue = h->catalogue;
    const struct halite_intent *intent = &catalogue->intent;
    const struct halite_checkpoint *checkpoint =
        halite_catalogue_find(catalogue, intent->checkpoint);
    const struct halite_checkpoint *kept = halite_catalogue_find(catalogue, intent->kept);
    /* The disks of a domain that was shut off may be a saved guest's, and a file leaves them. */
    bool keeps_all = !intent->is_powered_off || (!intent->checkpoint && !intent->saves);
    bool has_firmware = outcome != JOB_KILLED || h->live;

    if (has_old_guest(h, outcome) && !virt_remove_managed_save(h->domain)) {
        return virt_fail(err, "cannot remove the managed save of the guest that was replaced, "
                              "which 'virsh start' would resume");
    }
    if (outcome != JOB_KILLED && intent->saves && !intent->definition && !undefine(h, err)) {
        return false;
    }
    FOR_EACH (const struct halite_switch, change, h->catalogue->intent.switches) {
        bool is_needed = !intent->discards && change->from && halite_layer_has_data(change->from);

        has_firmware |= halite_layer_has_data(change->to);
        if (!finish_switch(h, change, keeps_all || is_needed, err)) {
            return false;
        }
    }
    for (guint i = 0; kept && i < kept->disks->len; i++) {
        const char *frozen = halite_disk_top(kept->disks->pdata[i])->path;

        set_target(halite_catalogue_claim_of(catalogue, frozen), NULL, false);
    }
    g_free(catalogue->current);
    catalogue->current = g_strdup(checkpoint ? checkpoint->id : NULL);
    /* Only a checkpoint without memory has firmware of its own, which is written last. */
    if (has_firmware || !checkpoint || checkpoint->memory || !h->defined) {
        return true;
    }
    g_autofree char *text =
        halite_checkpoint_read(catalogue, checkpoint, HALITE_FIRMWARE_FILE, err);

    return text ? firmware_import(h->connection, h->defined, text, err) : err->os_errno == ENOENT;
}

static bool put_back_firmware(const struct history *h, struct halite_error *err)
{
    const struct halite_intent *intent = &h->catalogue->intent;
    /* Earlier releases stored no machine, and the definition then names the files. */
    g_autoptr(xmlDoc) machine = intent->machine ? xml_parse(intent->machine, err) : NULL;

    return !intent->firmware || h->live || !(machine || h->defined) ||
           firmware_import(h->connection, machine ?: h->defined, intent->firmware, err) ||
           halite_fail_prefix(err, "cannot put back the UEFI variables and TPM state");
}

static bool put_back_definition(struct history *h, struct halite_error *err)
{
    g_autoptr(xmlDoc) old = xml_parse(h->catalogue->intent.definition, err);

    if (old) {
        history_give_name(h, old);
    }
    return (old && xml_define(h->connection, old, err) && history_refresh(h, err)) ||
           halite_fail_prefix(err, "cannot put back the definition");
}

/* The guest is safe in its managed save either way, so a failure is only a note. */
static void resume_old_guest(const struct history *h)
{
    const char *name = h->catalogue->domain;
    struct halite_error err;

    if (virt_start(h->domain)) {
        progress_note("'%s' has been resumed, with the memory and disks that it had", name);
    } else {
        virt_error_set(&err, "'%s' is saved with its memory and disks; 'virsh start' resumes it",
                       name);
        progress_note("%s", err.message);
    }
}

static bool undo_restore(struct history *h, enum job_outcome outcome, struct halite_error *err)
{
    const struct halite_intent *intent = &h->catalogue->intent;
    struct halite_checkpoint *kept = halite_catalogue_find(h->catalogue, intent->kept);
    bool has_failed = outcome == JOB_FAILED, is_saved = has_old_guest(h, outcome);
    bool is_redefined = has_failed && intent->defines;

    FOR_EACH (const struct halite_switch, change, h->catalogue->intent.switches) {
        is_redefined |= is_switched(h, h->defined, change);
        keep_if_written(h, change);
    }
    /* Not if the domain has been given other disks since a kill, or its old guest has run. */
    if ((has_failed || ((is_redefined || !intent->switches->len) && is_saved == intent->saves)) &&
        !put_back_firmware(h, err)) {
        if (!has_failed) {
            return false;
        }
        progress_note("%s", err->message);
    }
    bool is_undone = !is_redefined || !intent->definition || put_back_definition(h, err);

    if (is_saved && !h->live) {
        resume_old_guest(h);
    } else if (has_failed && intent->saves && !h->live) {
        progress_note("'%s' is shut off, with the disks that it had; 'virsh start' boots it",
                      h->catalogue->domain);
    }
    if (!is_undone || !history_refresh(h, err) ||
        (is_redefined && !intent->definition && (h->live || !intent->saves) && !undefine(h, err))) {
        return false;
    }
    FOR_EACH (const struct halite_switch, change, h->catalogue->intent.switches) {
        if (has_failed) {
            remove_overlay(h, change->to, false);
        }
    }
    /* The domain goes on with those disks, so they are no checkpoint. */
    if (kept) {
        halite_catalogue_remove(h->catalogue, kept);
    }
    h->kept = NULL;
    return true;
}

static bool end_restore(void *owner, enum job_outcome outcome, struct halite_error *err)
{
    struct history *h = owner;

    if (!history_refresh(h, err)) {
        return false;
    }
    if (!is_restored(h, outcome)) {
        return undo_restore(h, outcome, err);
    }
    if (outcome == JOB_FAILED) {
        progress_note("'%s' has started on the checkpoint's disks even so; see 'virsh domstate'",
                      h->catalogue->domain);
    }
    return finish_restore(h, outcome, err);
}

/* A layer that differed from its stamp before the rewrite must not come out of it looking right. */
static void splice(struct halite_disk *disk, const struct halite_intent *intent)
{
    struct halite_layer **layers = (struct halite_layer **)disk->layers->pdata;
    guint at = 0, below;

    while (at < disk->layers->len && !halite_layer_is_same(layers[at]->path, intent->layer)) {
        at++;
    }
    for (below = at + 1; below < disk->layers->len; below++) {
        if (halite_layer_is_same(layers[below]->path, intent->backing)) {
            g_ptr_array_remove_range(disk->layers, at + 1, below - at - 1);
            break;
        }
    }
    if (at < disk->layers->len && layers[at]->stamp) {
        g_free(layers[at]->stamp);
        layers[at]->stamp = g_strdup(intent->stamp);
    }
}

static bool end_rewrite(void *h, G_GNUC_UNUSED enum job_outcome outcome,
                        G_GNUC_UNUSED struct halite_error *err)
{
    const struct halite_catalogue *catalogue = ((struct history *)h)->catalogue;
    g_autofree char *stamp = catalogue->intent.layer ? stamp_of(catalogue->intent.layer) : NULL;
    g_autoptr(GPtrArray) disks = stamp && g_strcmp0(stamp, catalogue->intent.stamp) == 0
                                     ? halite_catalogue_disks(catalogue)
                                     : NULL;

    FOR_EACH (struct halite_disk, disk, disks) {
        splice(disk, &catalogue->intent);
    }
    return true;
}

static const struct job_kind kinds[] = {
    { "checkpoint", end_checkpoint, .is_final = true },
    { "restore", end_restore, .is_final = true },
    { "merge", end_block_job, .is_final = false },
    { "pull", end_block_job, .is_final = false },
    { "rewrite", end_rewrite, .is_final = false },
    { 0 },
};

static bool commit(void *h, struct halite_error *err)
{
    return halite_catalogue_commit(((struct history *)h)->catalogue, err);
}

#define RUNNER(h) (&(struct job_runner){ kinds, &(h)->catalogue->intent, commit, (h) })

bool history_run_job(struct history *h, job_step_fn *step, void *opaque, struct halite_error *err)
{
    g_autoptr(GArray) locks = h->layer_locks = g_array_new(false, false, sizeof(int));

    g_array_set_clear_func(locks, (GDestroyNotify)close_fd);
    bool has_worked = job_run(RUNNER(h), step, opaque, err);

    h->layer_locks = NULL;
    return has_worked;
}

bool history_lock_layer(struct history *h, const char *path, struct halite_error *err)
{
    int fd = halite_layer_guard(path, err);

    g_array_append_val(h->layer_locks, fd);
    return fd >= 0;
}

/* Someone else's overlay on the guest's layer, as of a snapshot, needs that layer as it is. */
static void update_claims_of_disk(struct history *h, xmlNode *element)
{
    g_autofree char *target = xml_text(element, "target/@dev");
    g_autofree char *top = disk_element_path(h->connection, element);
    g_autoptr(GPtrArray) chain = halite_chain_probe(top);

    /* So that its writes are not forgotten with the domain. */
    if (top && h->catalogue->checkpoints->len && halite_overlay_is_recorded(h->root, top)) {
        halite_catalogue_claim(h->catalogue, top);
    }
    FOR_EACH (struct halite_claim, claim, h->catalogue->claims) {
        if (halite_layer_is_same(claim->path, top)) {
            set_target(claim, target, false);
        } else if (g_strcmp0(claim->target, target) == 0) {
            claim->is_detached = true;
        }
    }
    for (guint i = 1; i < chain->len; i++) {
        struct halite_claim *claim =
            halite_catalogue_claim_of(h->catalogue, halite_chain_path(chain, i));

        if (claim && claim->target) {
            halite_catalogue_hold(h->catalogue, halite_chain_path(chain, i - 1), claim->path);
            set_target(claim, NULL, false);
        }
    }
}

static void update_claims(struct history *h)
{
    XML_FOR_EACH (element, history_machine(h), WRITABLE_DISKS) {
        update_claims_of_disk(h, element);
    }
    /* The domain brought it, but as a clone or from a checkpoint file. */
    FOR_EACH (struct halite_claim, claim, h->catalogue->claims) {
        claim->is_original =
            claim->is_original && !halite_overlay_is_recorded(h->root, claim->path);
    }
}

bool history_recover(struct history *h, struct halite_error *err)
{
    const char *kind = h->catalogue->intent.kind, *name = h->catalogue->domain;

    if (kind) {
        progress_note("cleaning up after an unfinished %s of '%s'", kind, name);
        /* libvirt goes on with a snapshot or a restore when the command for it has died. */
        if ((h->domain && !virt_await_job(h->domain, err)) ||
            !job_end(RUNNER(h), JOB_KILLED, err)) {
            return false;
        }
    }
    update_claims(h);
    return true;
}

void history_release_claims(struct history *h, guint count)
{
    GPtrArray *claims = h->catalogue->claims;
    struct halite_error err;

    if (h->catalogue->intent.kind) {
        return;
    }
    for (guint i = claims->len; i > count; i--) {
        /* What a restore has kept of the old state is the catalogue's. */
        if (!h->kept || !((struct halite_claim *)claims->pdata[i - 1])->is_original) {
            g_ptr_array_remove_index(claims, i - 1);
        }
    }
    update_claims(h);
    if (!halite_catalogue_commit(h->catalogue, &err)) {
        progress_note("%s", err.message);
    }
}
