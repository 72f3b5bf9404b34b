/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The record says where the disks are. What the save file's XML says of them is out of date. */
#include "halite/ops/restore/return.h"

#include <errno.h>

#include "halite/catalogue/integrity.h"
#include "halite/ops/history/digests.h"
#include "halite/ops/history/marking.h"
#include "halite/ops/history/recovery.h"
#include "halite/ops/history/saved.h"
#include "halite/ops/merge/external-users.h"
#include "halite/ops/restore/last-state.h"
#include "halite/virt/firmware.h"

/* Leaves *doc NULL if the domain was transient. */
static bool read_definition(const struct history *h, xmlDoc **doc, struct halite_error *err)
{
    g_autofree char *text =
        halite_checkpoint_read(h->catalogue, h->checkpoint, HALITE_DEFINITION_FILE, err);

    if (!text) {
        return err->os_errno == ENOENT && h->checkpoint->memory;
    }
    if (!(*doc = xml_parse(text, err))) {
        return halite_fail_prefix(err, "the checkpoint's definition");
    }
    history_give_name(h, *doc);
    return true;
}

/* libvirt restores a file only under the name that is in it. */
static struct save_file *open_memory(const struct history *h, struct halite_error *err)
{
    g_autofree char *path = halite_memory_path(h->catalogue, h->checkpoint->memory);
    AUTO(save_file) *file = save_file_open(path, err);

    if (!file || g_str_equal(file->name, h->catalogue->domain)) {
        return TAKE(file);
    }
    history_give_name(h, file->doc);
    if (!save_file_copy(file, path, err)) {
        halite_error_prefix(err, "cannot give the checkpoint the domain's new name");
        return NULL;
    }
    return save_file_open(path, err);
}

static struct save_file *stand_in(const struct history *h, xmlDoc *definition)
{
    struct save_file *file = g_new0(struct save_file, 1);

    file->doc = xmlCopyDoc(definition, 1);
    file->name = g_strdup(h->catalogue->domain);
    file->uuid = g_strdup(h->catalogue->uuid);
    return file;
}

/* Trusting the disks does not make up for a layer that is missing. */
static bool check_data(const struct history *h, enum disk_check how, struct halite_error *err)
{
    const struct halite_checkpoint *checkpoint = h->checkpoint;

    for (guint i = 0; i < checkpoint->disks->len; i++) {
        const GPtrArray *layers = ((struct halite_disk *)checkpoint->disks->pdata[i])->layers;

        for (guint j = 0; j < layers->len; j++) {
            const char *path = ((struct halite_layer *)layers->pdata[j])->path;

            if (access(path, F_OK) < 0) {
                halite_error_set_errno(err, errno, "cannot reach the checkpoint's disk %s", path);
                return halite_fail_advise(err, "put it back");
            }
        }
    }
    return integrity_check(h->catalogue, checkpoint, how, err);
}

/* Beside the guest's present overlay, which is where it was asked to be. */
static char *overlay_directory(const struct history *h, const struct halite_disk *disk)
{
    g_autofree char *top = history_top(h, history_machine(h), disk->target);
    const struct halite_claim *claim = halite_catalogue_claim_of(h->catalogue, top);

    if (claim && !claim->is_original) {
        return g_path_get_dirname(top);
    }
    return halite_layer_is_device(halite_disk_top(disk)->path)
               ? halite_disk_path(h->catalogue, NULL)
               : g_path_get_dirname(halite_disk_top(disk)->path);
}

static bool add_disk(const struct history *h, const struct halite_disk *recorded, xmlDoc *doc,
                     GPtrArray *disks, struct halite_error *err)
{
    xmlNode *element = disk_element(doc, recorded->target);
    const struct halite_disk *disk = halite_disks_add_copy(disks, recorded);

    if (!element) {
        return halite_fail(err, HALITE_CORRUPT, "the checkpoint's machine has no disk %s",
                           recorded->target);
    }
    disk_element_set_chain(element, recorded->layers);
    g_autofree char *directory = overlay_directory(h, disk);
    g_autofree char *placeholder = disk_overlay_name(halite_disk_top(disk)->path, directory);

    disk_element_cover(element, disk, placeholder);
    return true;
}

/* Later checkpoints may have frozen the layer that a disk was on when it was left out. */
static bool follow_left_out(const struct history *h, const char *target, xmlDoc *doc,
                            struct halite_error *err)
{
    xmlNode *element = doc ? disk_element(doc, target) : NULL;
    g_autofree char *then = history_top(h, doc, target);
    g_autofree char *now = history_top(h, history_machine(h), target);
    AUTO(halite_checkpoint) *scratch = halite_checkpoint_new(NULL);
    struct halite_disk *disk = halite_checkpoint_add_disk(scratch, target, 0);

    if (!then) {
        return true;
    }
    if (now) {
        history_read_chain(h, disk_element(history_machine(h), target), disk);
    }
    if (disk->layers->len) {
        disk_element_set_chain(element, disk->layers);
        return true;
    }
    const struct halite_claim *claim = halite_catalogue_claim_of(h->catalogue, then);

    return !claim || claim->target ||
           halite_fail(err, HALITE_INVALID,
                       "disk %s was left out of the checkpoint, and %s has been frozen since; "
                       "attach a disk %s to the domain, or restore a later checkpoint first",
                       target, then, target);
}

bool history_cover_disks(const struct history *h, struct save_file *file, GPtrArray *disks,
                         enum disk_check how, struct halite_error *err)
{
    if (!check_data(h, how, err)) {
        return false;
    }
    for (guint i = 0; i < h->checkpoint->disks->len; i++) {
        if (!add_disk(h, h->checkpoint->disks->pdata[i], file->doc, disks, err)) {
            return false;
        }
    }
    return true;
}

/* Only a state that is known to be whole is worth the old one. */
static bool may_discard(const struct revert_request *request)
{
    return request->may_replace && !request->skips_verify && !request->trusts_disks &&
           !request->image;
}

static bool prepare_disks(const struct history *h, struct revert_request *request,
                          struct halite_error *err)
{
    const struct halite_checkpoint *checkpoint = h->checkpoint;
    enum disk_check how = request->trusts_disks  ? CHECK_PRESENT
                          : may_discard(request) ? CHECK_ALL
                                                 : CHECK_QUICK;

    if (!history_cover_disks(h, request->file, request->disks, how, err)) {
        return false;
    }
    for (guint i = 0; i < checkpoint->left_out->len; i++) {
        if (!follow_left_out(h, checkpoint->left_out->pdata[i], request->file->doc, err)) {
            return false;
        }
    }
    return true;
}

/* One return, to a checkpoint of the catalogue or to a file. */
struct returning {
    struct history *history;
    const struct revert_request *request;
    xmlDoc *machine;   /* That it leaves. */
    GPtrArray *guards; /* Keep a guest that is started meanwhile off the old disks. */
    GPtrArray *lines;  /* What becomes of those. */
};

static void close_guard(void *fd)
{
    close(GPOINTER_TO_INT(fd));
}

static bool announce(void *opaque, const GPtrArray *disks, struct halite_error *err)
{
    const struct returning *r = opaque;
    struct history *h = r->history;
    struct halite_intent *intent = &h->catalogue->intent;

    halite_intent_reset(intent, "restore");
    intent->checkpoint = h->checkpoint ? g_strdup(h->checkpoint->id) : NULL;
    intent->definition = h->defined ? xml_format(h->defined) : NULL;
    for (guint i = 0; i < disks->len; i++) {
        const struct halite_disk *disk = disks->pdata[i];
        g_autofree char *top = history_top(h, r->machine, disk->target);

        if (!h->live && halite_catalogue_claim_of(h->catalogue, top) && access(top, F_OK) == 0) {
            int guard = halite_layer_guard(top, err);

            if (guard < 0) {
                return false;
            }
            g_ptr_array_add(r->guards, GINT_TO_POINTER(guard));
        }
        halite_catalogue_claim(h->catalogue, disk->live_overlay);
        halite_intent_add_switch(intent, disk->target, top && *top == '/' ? top : NULL,
                                 disk->live_overlay);
    }
    return halite_catalogue_commit(h->catalogue, err);
}

static bool note_saving(void *opaque, struct halite_error *err)
{
    struct halite_catalogue *catalogue = ((struct returning *)opaque)->history->catalogue;

    catalogue->intent.saves = true;
    return halite_catalogue_commit(catalogue, err);
}

/* The restore of a file leaves the old disks where they are, so only the firmware is at stake. */
static bool leave_old_state(void *opaque, struct halite_error *err)
{
    const struct returning *r = opaque;
    struct history *h = r->history;
    struct halite_intent *intent = &h->catalogue->intent;
    g_autofree char *firmware = firmware_export(h->connection, r->machine, err);

    if (!firmware) {
        return false;
    }
    bool has_firmware = last_state_is_new_firmware(h, firmware);

    if (r->request->discards_disks) {
        if ((intent->discards = h->checkpoint)) {
            last_state_list_discarded(h, r->lines);
        }
        if (has_firmware) {
            g_ptr_array_add(r->lines, g_strdup("Discarded the UEFI variables and TPM state that "
                                               "the domain had."));
        }
    } else if ((h->checkpoint || has_firmware) &&
               !last_state_keep(h, r->machine, firmware, r->request->file->doc, err)) {
        return halite_fail_prefix(err, "cannot keep the domain's present disks as a checkpoint, "
                                       "which only --force does without");
    }
    intent->firmware = intent->saves ? NULL : g_steal_pointer(&firmware);
    intent->is_powered_off = true;
    return halite_catalogue_commit(h->catalogue, err);
}

static void tell_of_kept(const struct history *h, bool was_forced, GPtrArray *news)
{
    g_ptr_array_add(
        news, g_strdup_printf("The disks that the domain had until now are kept as %s@%s%s; "
                              "'halite delete' frees them.",
                              h->catalogue->domain, h->kept->name,
                              was_forced ? ", since the checkpoint was not verified first" : ""));
    history_add_digests(h, h->kept);
}

/* revert(), with each step on record. */
static GPtrArray *revert_on_record(struct history *h, struct revert_request wanted,
                                   struct halite_error *err)
{
    g_autoptr(xmlDoc) machine = last_state_describe(h, wanted.definition ?: wanted.file->doc, err);
    g_autoptr(GPtrArray) guards = g_ptr_array_new_with_free_func(close_guard);
    g_autoptr(GPtrArray) lines = g_ptr_array_new_with_free_func(g_free);
    struct returning r = { h, &wanted, machine, guards, lines };
    struct overlay_journal journal = { announce, &r };
    struct halite_error later;

    wanted.journal = &journal;
    wanted.stopping = note_saving;
    wanted.stopped = leave_old_state;
    wanted.discards_disks = may_discard(&wanted);
    GPtrArray *news = machine ? revert(&wanted, err) : NULL;
    g_autofree char *kept = g_strdup(h->catalogue->intent.kept);

    if (h->catalogue->intent.kind && !history_settle(h, news != NULL, &later)) {
        progress_note("%s; the next command clears up", later.message);
    }
    if (news) {
        g_ptr_array_extend_and_steal(news, g_steal_pointer(&lines));
        if ((h->kept = halite_catalogue_find(h->catalogue, kept))) {
            marking_add_for_entry(h, h->kept);
            tell_of_kept(h, wanted.may_replace, news);
        }
    }
    return news;
}

/* A saved guest is as much alive as a running one. revert() sees to a managed save. */
static bool check_domain(const struct history *h, bool may_replace, struct halite_error *err)
{
    return (!h->domain || check_no_internal_snapshot(h->domain, err)) &&
           (may_replace || !history_is_saved(h) ||
            (h->domain && virDomainHasManagedSaveImage(h->domain, 0) == 1) ||
            halite_fail(err, HALITE_INVALID,
                        "'%s' has been saved to a file, which could no longer be restored "
                        "afterwards; restore that file, or use --force if you never will",
                        h->catalogue->domain));
}

GPtrArray *history_return(struct history *h, struct revert_request request,
                          struct halite_error *err)
{
    const struct halite_checkpoint *checkpoint = h->checkpoint;
    g_autoptr(GPtrArray) disks = halite_disks_new();
    g_autoptr(xmlDoc) definition = NULL;
    g_autofree char *firmware = NULL;

    if (!check_domain(h, request.may_replace, err) || !read_definition(h, &definition, err) ||
        (!checkpoint->memory && !(firmware = halite_checkpoint_read(h->catalogue, checkpoint,
                                                                    HALITE_FIRMWARE_FILE, err)))) {
        return NULL;
    }
    AUTO(save_file) *file = checkpoint->memory ? open_memory(h, err) : stand_in(h, definition);

    request.file = file;
    request.disks = disks;
    request.definition = definition;
    request.firmware = firmware;
    return file && prepare_disks(h, &request, err) ? revert_on_record(h, request, err) : NULL;
}

GPtrArray *history_return_to_file(struct history *h, struct revert_request request,
                                  struct halite_error *err)
{
    GPtrArray *claims = h->catalogue->claims;
    guint count = claims->len;
    /* Keeping the old state would freeze the disks. */
    bool may_keep = !may_discard(&request) && last_state_has_firmware(h, request.file->doc);
    GPtrArray *news = !may_keep || check_domain(h, request.may_replace, err)
                          ? revert_on_record(h, request, err)
                          : NULL;

    /* The new overlays belong with the file. They were claimed only in case of a kill. */
    for (guint i = claims->len; !h->catalogue->intent.kind && i > count; i--) {
        if (!((struct halite_claim *)claims->pdata[i - 1])->is_original) {
            g_ptr_array_remove_index(claims, i - 1);
        }
    }
    history_observe(h);
    return news;
}
