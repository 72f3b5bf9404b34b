/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Where it cannot be told which of two layers has the guest's writes, both are kept. */
#include "halite/ops/history/recovery.h"

#include <errno.h>

#include "halite/catalogue/overlays.h"
#include "halite/disk/stamp.h"
#include "halite/job/interrupt.h"
#include "halite/virt/firmware.h"
#include "halite/virt/monitor.h"

enum {
    POLL_US = 50 * 1000
};

static bool is_kind(const struct history *h, const char *kind)
{
    return g_strcmp0(h->catalogue->intent.kind, kind) == 0;
}

static bool has_top(const struct history *h, xmlDoc *doc, const char *target, const char *path)
{
    g_autofree char *top = history_top(h, doc, target);

    return halite_layer_is_same(top, path);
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

/* libvirt goes on with a snapshot or a restore when the command that asked for it has died. */
static bool await_libvirt(const struct history *h, struct halite_error *err)
{
    for (; h->domain; g_usleep(POLL_US)) {
        virDomainJobInfo job;
        int state, reason;

        if (virDomainGetJobInfo(h->domain, &job) < 0 ||
            virDomainGetState(h->domain, &state, &reason, 0) < 0 ||
            (job.type == VIR_DOMAIN_JOB_NONE &&
             (state != VIR_DOMAIN_PAUSED || reason != VIR_DOMAIN_PAUSED_STARTING_UP))) {
            break;
        }
        if (!interrupt_check(err)) {
            return false;
        }
    }
    return true;
}

/* Such a job has changed nothing that matters until it ends, or is told to pivot. */
static bool end_block_job(struct history *h, const struct halite_switch *change,
                          struct halite_error *err)
{
    xmlNode *element = h->live ? disk_element(h->live, change->target) : NULL;
    xmlNode *mirror = element ? xml_find(element, "mirror") : NULL;
    g_autofree char *destination = mirror ? disk_element_path(h->connection, mirror) : NULL;
    virDomainBlockJobInfo job;

    if (!element || virDomainGetBlockJobInfo(h->domain, change->target, &job, 0) != 1) {
        return true;
    }
    if (!halite_layer_is_same(destination, change->to) &&
        !(is_kind(h, "pull") && job.type == VIR_DOMAIN_BLOCK_JOB_TYPE_PULL)) {
        return true;
    }
    /* It fails if the job is pivoting, or has just ended. */
    for (virDomainBlockJobAbort(h->domain, change->target, 0);
         virDomainGetBlockJobInfo(h->domain, change->target, &job, 0) == 1; g_usleep(POLL_US)) {
        if (!interrupt_check(err)) {
            return false;
        }
    }
    return true;
}

static bool end_block_jobs(struct history *h, struct halite_error *err)
{
    const GPtrArray *switches = h->catalogue->intent.switches;

    for (guint i = 0; i < switches->len; i++) {
        if (!end_block_job(h, switches->pdata[i], err)) {
            return false;
        }
    }
    return history_refresh(h, err);
}

static const struct halite_checkpoint *destination(const struct history *h)
{
    return halite_catalogue_find(h->catalogue, h->catalogue->intent.checkpoint);
}

static bool has_switched(const struct history *h, const struct halite_switch *change)
{
    const struct halite_intent *intent = &h->catalogue->intent;

    if (!h->domain) {
        return !is_kind(h, "merge") && halite_layer_has_data(change->to);
    }
    if (!has_top(h, history_machine(h), change->target, change->to)) {
        return false;
    }
    /* A restore changes the definition first, which can be taken back until a guest has run. */
    return h->live || !is_kind(h, "restore") || !intent->definition ||
           halite_layer_has_data(change->to) ||
           (intent->is_powered_off && destination(h) && !destination(h)->memory);
}

static bool finish_switch(struct history *h, const struct halite_switch *change,
                          struct halite_error *err)
{
    struct halite_claim *old = halite_catalogue_claim_of(h->catalogue, change->from);

    if (old && old->target) {
        const struct halite_intent *intent = &h->catalogue->intent;
        bool stays =
            is_kind(h, "restore") &&
            (!intent->is_powered_off || (!intent->discards && halite_layer_has_data(change->from)));

        set_target(old, stays ? old->target : NULL, stays);
    }
    set_target(halite_catalogue_claim_of(h->catalogue, change->to), change->target, false);
    /* libvirt does not move a definition that names a pool's volume. */
    return !h->live || !has_top(h, h->live, change->target, change->to) ||
           has_top(h, h->defined, change->target, change->to) ||
           !has_top(h, h->defined, change->target, change->from) ||
           history_define_disk(h, change->target, disk_element(h->live, change->target), change->to,
                               err);
}

static bool undo_switch(struct history *h, const struct halite_switch *change,
                        struct halite_error *err)
{
    bool is_on_old = has_top(h, is_kind(h, "merge") ? history_machine(h) : h->live, change->target,
                             change->from);

    /* A restored guest may have run before the old one was resumed. */
    if ((!is_on_old || is_kind(h, "restore")) && halite_layer_has_data(change->to)) {
        set_target(halite_catalogue_claim_of(h->catalogue, change->to), change->target, true);
    }
    if (!has_top(h, h->defined, change->target, change->to) || is_kind(h, "pull")) {
        return true;
    }
    if (h->catalogue->intent.definition) {
        g_autoptr(xmlDoc) old = xml_parse(h->catalogue->intent.definition, err);

        if (!old) {
            return false;
        }
        history_give_name(h, old);
        return xml_define(h->connection, old, err) && history_refresh(h, err);
    }
    /* The domain was started just as its definition changed. */
    return !is_on_old ||
           history_define_disk(h, change->target, disk_element(h->live, change->target),
                               change->from, err);
}

/* Whether the domain's managed save is of the guest that the restore stopped. */
static bool has_old_guest(const struct history *h)
{
    const struct halite_intent *intent = &h->catalogue->intent;
    struct halite_error ignored;
    g_autofree char *text =
        intent->saves && h->domain && virDomainHasManagedSaveImage(h->domain, 0) == 1
            ? virDomainManagedSaveGetXMLDesc(h->domain, 0)
            : NULL;
    g_autoptr(xmlDoc) saved = text ? xml_parse(text, &ignored) : NULL;

    for (guint i = 0; saved && i < intent->switches->len; i++) {
        const struct halite_switch *change = intent->switches->pdata[i];

        if (!has_top(h, saved, change->target, change->to)) {
            return true;
        }
    }
    /* Without disks it cannot be told from a later one, but for the domain's running. */
    return saved && !intent->switches->len && h->live;
}

static void freeze_kept_disks(struct halite_catalogue *catalogue)
{
    const struct halite_checkpoint *kept = halite_catalogue_find(catalogue, catalogue->intent.kept);

    for (guint i = 0; kept && i < kept->disks->len; i++) {
        const struct halite_disk *disk = kept->disks->pdata[i];
        const struct halite_layer *top = disk->layers->pdata[0];

        set_target(halite_catalogue_claim_of(catalogue, top->path), NULL, false);
    }
}

/* The domain goes on with the disks, so they are no checkpoint. */
static void drop_kept(struct halite_catalogue *catalogue)
{
    struct halite_checkpoint *kept = halite_catalogue_find(catalogue, catalogue->intent.kept);

    if (kept) {
        halite_catalogue_remove(catalogue, kept);
    }
}

/* Only a checkpoint without memory has firmware of its own, which is written last. */
static bool finish_restore(struct history *h, bool has_worked, struct halite_error *err)
{
    const struct halite_checkpoint *checkpoint = destination(h);

    if (has_old_guest(h) && virDomainManagedSaveRemove(h->domain, 0) < 0) {
        return virt_fail(err, "cannot remove the managed save of the guest that was replaced");
    }
    freeze_kept_disks(h->catalogue);
    g_free(h->catalogue->current);
    h->catalogue->current = g_strdup(checkpoint ? checkpoint->id : NULL);
    for (guint i = 0; i < h->catalogue->intent.switches->len; i++) {
        const struct halite_switch *change = h->catalogue->intent.switches->pdata[i];

        has_worked |= halite_layer_has_data(change->to);
    }
    if (has_worked || !checkpoint || checkpoint->memory || h->live || !h->defined) {
        return true;
    }
    g_autofree char *text =
        halite_checkpoint_read(h->catalogue, checkpoint, HALITE_FIRMWARE_FILE, err);

    return text ? firmware_import(h->connection, h->defined, text, err) : err->os_errno == ENOENT;
}

/* A QEMU may have loaded the checkpoint's. Not if the domain has been given other disks since. */
static bool put_back_firmware(const struct history *h, struct halite_error *err)
{
    const struct halite_intent *intent = &h->catalogue->intent;
    const struct halite_switch *first = intent->switches->len ? intent->switches->pdata[0] : NULL;

    return !intent->firmware || h->live || !h->defined ||
           (first && !has_top(h, h->defined, first->target, first->to)) ||
           firmware_import(h->connection, h->defined, intent->firmware, err);
}

static bool settle_switches(struct history *h, bool has_worked, struct halite_error *err)
{
    const GPtrArray *switches = h->catalogue->intent.switches;
    bool is_restored = has_worked;

    /* A restore switches all disks or none. A checkpoint's can be merged back one by one. */
    for (guint i = 0; i < switches->len; i++) {
        is_restored |= has_switched(h, switches->pdata[i]);
    }
    is_restored |= !switches->len && h->catalogue->intent.is_powered_off && h->live &&
                   (!h->catalogue->intent.saves || has_old_guest(h));
    is_restored &= is_kind(h, "restore");
    if (!is_restored && !put_back_firmware(h, err)) {
        return false;
    }
    for (guint i = 0; i < switches->len; i++) {
        const struct halite_switch *change = switches->pdata[i];
        bool is_done = is_restored || has_worked || has_switched(h, change);

        if (!(is_done ? finish_switch : undo_switch)(h, change, err)) {
            return false;
        }
    }
    if (!is_restored) {
        drop_kept(h->catalogue);
    }
    return !is_restored || finish_restore(h, has_worked, err);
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

static void settle_rewrite(struct halite_catalogue *catalogue)
{
    g_autofree char *stamp = catalogue->intent.layer ? stamp_of(catalogue->intent.layer) : NULL;

    if (!stamp || g_strcmp0(stamp, catalogue->intent.stamp) != 0) {
        return;
    }
    for (guint i = 0; i < catalogue->checkpoints->len; i++) {
        const struct halite_checkpoint *checkpoint = catalogue->checkpoints->pdata[i];

        for (guint j = 0; j < checkpoint->disks->len; j++) {
            splice(checkpoint->disks->pdata[j], &catalogue->intent);
        }
    }
}

static bool end_rewrite(void *owner, G_GNUC_UNUSED enum job_outcome outcome,
                        G_GNUC_UNUSED struct halite_error *err)
{
    settle_rewrite(((struct history *)owner)->catalogue);
    return true;
}

static bool end_switches(void *h, enum job_outcome outcome, struct halite_error *err)
{
    return history_refresh(h, err) && (outcome == JOB_SUCCEEDED || end_block_jobs(h, err)) &&
           settle_switches(h, outcome == JOB_SUCCEEDED, err);
}

static bool commit(void *h, struct halite_error *err)
{
    return halite_catalogue_commit(((struct history *)h)->catalogue, err);
}

static const struct job_kind kinds[] = {
    { "checkpoint", end_switches, .is_final = true }, { "restore", end_switches, .is_final = true },
    { "merge", end_switches, .is_final = false },     { "pull", end_switches, .is_final = false },
    { "rewrite", end_rewrite, .is_final = false },    { 0 },
};

#define RUNNER(h) (&(struct job_runner){ kinds, &(h)->catalogue->intent, commit, (h) })

bool history_run_job(struct history *h, job_step_fn *step, void *opaque, struct halite_error *err)
{
    return job_run(RUNNER(h), step, opaque, err);
}

bool history_settle(struct history *h, bool has_worked, struct halite_error *err)
{
    return job_end(RUNNER(h), has_worked ? JOB_SUCCEEDED : JOB_FAILED, err);
}

bool history_conclude(struct history *h, bool has_worked, struct halite_error *err)
{
    struct halite_error later;

    return history_settle(h, has_worked, has_worked ? err : &later) && has_worked;
}

/* Its managed save is still there if the restore has been undone. */
static bool resume_old_guest(struct history *h, struct halite_error *err)
{
    if (h->live || virDomainHasManagedSaveImage(h->domain, 0) != 1) {
        return true;
    }
    if (virDomainCreate(h->domain) < 0) {
        return virt_fail(err, "'%s' was left saved, and 'virsh start' is to resume it",
                         h->catalogue->domain);
    }
    progress_note("'%s' was left saved, and has been resumed", h->catalogue->domain);
    return history_refresh(h, err);
}

static bool recover_intent(struct history *h, struct halite_error *err)
{
    progress_note("'%s': clearing up after a command that did not finish", h->catalogue->domain);
    if (!await_libvirt(h, err) || !history_refresh(h, err)) {
        return false;
    }
    /* QEMU learns that nobody reads its save only when it writes. */
    if (h->live && is_kind(h, "checkpoint")) {
        monitor_cancel_save(h->domain);
    }
    if (h->catalogue->intent.resumes && h->live && virt_state(h->domain) == VIR_DOMAIN_PAUSED) {
        if (virDomainResume(h->domain) < 0) {
            return virt_fail(err, "cannot resume '%s'", h->catalogue->domain);
        }
        progress_note("'%s' was left paused, and has been resumed", h->catalogue->domain);
    }
    bool has_stopped_guest = has_old_guest(h);

    if (!history_settle(h, false, err)) {
        return false;
    }
    return !has_stopped_guest || resume_old_guest(h, err);
}

/* Someone else's overlay on the guest's layer, as of a snapshot, needs that layer as it is. */
static void observe_disk(struct history *h, xmlNode *element)
{
    g_autofree char *target = xml_text(element, "target/@dev");
    g_autofree char *top = disk_element_path(h->connection, element);
    g_autoptr(GPtrArray) chain = halite_chain_probe(top);

    /* So that its writes are not forgotten with the domain. */
    if (top && h->catalogue->checkpoints->len && halite_overlay_is_recorded(h->root, top)) {
        halite_catalogue_claim(h->catalogue, top);
    }
    for (guint i = 0; i < h->catalogue->claims->len; i++) {
        struct halite_claim *claim = h->catalogue->claims->pdata[i];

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

static void observe(struct history *h)
{
    g_autoptr(GPtrArray) disks =
        history_machine(h) ? xml_find_all(history_machine(h), WRITABLE_DISKS) : NULL;

    for (guint i = 0; disks && i < disks->len; i++) {
        observe_disk(h, disks->pdata[i]);
    }
    /* The domain brought it, but as a clone or from a checkpoint file. */
    for (guint i = 0; i < h->catalogue->claims->len; i++) {
        struct halite_claim *claim = h->catalogue->claims->pdata[i];

        claim->is_original =
            claim->is_original && !halite_overlay_is_recorded(h->root, claim->path);
    }
}

bool history_recover(struct history *h, struct halite_error *err)
{
    if (h->catalogue->intent.kind && !recover_intent(h, err)) {
        return false;
    }
    observe(h);
    return true;
}

void history_observe(struct history *h)
{
    struct halite_error err;

    if (!h->catalogue->intent.kind && history_refresh(h, &err)) {
        observe(h);
    }
    if (!halite_catalogue_commit(h->catalogue, &err)) {
        progress_note("%s", err.message);
    }
}
