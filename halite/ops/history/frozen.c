/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/frozen.h"

#include "halite/catalogue/image-file.h"
#include "halite/catalogue/integrity.h"
#include "halite/catalogue/read-only.h"
#include "halite/host/branch.h"
#include "halite/host/marks.h"
#include "halite/virt/save-file.h"

#define READ_ONLY_DISKS                                                                            \
    DISKS_WITH_SOURCE "[readonly][not(.//encryption | .//slices | .//@protocol)]"

enum {
    /* As many as a mark has room for. */
    MAX_STAMPS = 48
};

static GStrv chain_from(const char *top)
{
    g_autoptr(GPtrArray) chain = halite_chain_probe(top);
    GStrv paths = g_new0(char *, chain->len + 1);

    for (guint i = 0; i < chain->len; i++) {
        paths[i] = g_strdup(halite_chain_path(chain, i));
    }
    return paths;
}

/* The mark goes with `owner`, so that whatever ends the checkpoint need not know of it. */
static void freeze(const char *path, const char *owner)
{
    halite_mark_set(path, HALITE_MARK_FROZEN, owner);
    halite_mark_remove(path, HALITE_MARK_SAVED);
}

void frozen_mark_branch(const struct history *h, const struct halite_checkpoint *checkpoint)
{
    FOR_EACH (const struct halite_disk, disk, checkpoint->disks) {
        g_auto(GStrv) chain = chain_from(disk->live_overlay);

        halite_branch_follow(chain, h->catalogue->uuid);
    }
}

/* Through a pipe, QEMU does not see the cookie. */
static void copy_stamps(const struct halite_disk *disk, const char *id)
{
    g_autoptr(GString) text = g_string_new(id);

    for (guint i = 0; i < MIN(disk->layers->len, MAX_STAMPS); i++) {
        const struct halite_layer *layer = disk->layers->pdata[i];

        if (!layer->stamp) {
            break;
        }
        g_string_append_printf(text, " %s", layer->stamp);
    }
    halite_mark_set(disk->restore_overlay, HALITE_MARK_CHECKPOINT, text->str);
}

void frozen_mark_for_file(const struct history *h, const struct halite_checkpoint *checkpoint,
                          const char *path)
{
    AUTO(image_file) *image = image_file_open_index(path, IGNORE_ERROR);
    char id[HALITE_ID_TEXT_BYTES];

    if (!image) {
        return;
    }
    halite_id_format(halite_reader_info(image->reader)->id, id);
    FOR_EACH (const struct halite_disk, disk, checkpoint->disks) {
        freeze(halite_disk_top(disk)->path, disk->restore_overlay);
        copy_stamps(disk, id);
        /* QEMU marks the frozen image itself, but cannot if that is a block device. */
        halite_branch_prefer(disk->live_overlay);
        halite_branch_note(disk->live_overlay, h->catalogue->uuid, disk->restore_overlay);
    }
}

void frozen_mark_for_catalogue(const struct history *h, const struct halite_checkpoint *checkpoint)
{
    g_autofree char *owner = halite_checkpoint_path(h->catalogue, checkpoint, NULL);

    /* A transient domain has no definition to put there. */
    g_mkdir_with_parents(owner, 0711);
    FOR_EACH (const struct halite_disk, disk, checkpoint->disks) {
        freeze(halite_disk_top(disk)->path, owner);
        for (guint j = 1; j < disk->layers->len; j++) {
            const char *path = halite_chain_path(disk->layers, j);
            const struct halite_claim *claim = halite_catalogue_claim_of(h->catalogue, path);

            /* Old copies of the definition name this one, long after its own checkpoint. */
            if (claim && claim->is_original) {
                halite_mark_set(path, HALITE_MARK_BACKING, owner);
            }
        }
    }
}

bool frozen_check_branch(const struct history *h, struct halite_error *err)
{
    XML_FOR_EACH (element, h->live ? NULL : h->defined, WRITABLE_DISKS) {
        g_autofree char *top = disk_element_path(h->connection, element);
        g_auto(GStrv) chain = top ? chain_from(top) : NULL;
        AUTO_FREE char *later =
            chain ? halite_branch_describe_later(chain, h->catalogue->uuid) : NULL;

        if (later) {
            return halite_fail(err, HALITE_INVALID, "%s; " HALITE_BRANCH_REMEDY, later);
        }
    }
    return true;
}

static bool record_read_only(const struct history *h, const struct halite_checkpoint *checkpoint,
                             struct halite_error *err)
{
    if (!checkpoint->memory) {
        return true;
    }
    g_autofree char *path = halite_memory_path(h->catalogue, checkpoint->memory);
    AUTO(save_file) *file = save_file_open(path, err);
    g_autoptr(GPtrArray) disks = file ? history_read_disks(h, file->doc, READ_ONLY_DISKS) : NULL;

    return disks && read_only_record(h->catalogue, checkpoint, disks, err);
}

void history_add_digests(const struct history *h, struct halite_checkpoint *checkpoint)
{
    const GPtrArray *disks = checkpoint->disks;
    struct halite_error err;
    bool is_done = true;

    for (guint i = 0; is_done && i < disks->len; i++) {
        is_done = integrity_add_digest(h->catalogue, checkpoint, disks->pdata[i], &err);
    }
    if (!halite_catalogue_commit(h->catalogue, &err) || !is_done) {
        progress_note("the disks will be checked only by their files' sizes and times: %s",
                      err.message);
        return;
    }
    if (!record_read_only(h, checkpoint, &err)) {
        progress_note("a change of a read-only disk will go unnoticed: %s", err.message);
    }
    for (guint i = 0; i < disks->len; i++) {
        integrity_scrub_oldest(h->catalogue, checkpoint);
    }
}
