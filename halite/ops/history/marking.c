/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/marking.h"

#include <sys/stat.h>

#include "halite/catalogue/image-file.h"
#include "halite/host/branch.h"
#include "halite/host/marks.h"
#include "halite/ops/history/cookie.h"
#include "halite/virt/save-file.h"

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

void marking_follow(const GPtrArray *disks, const char *uuid)
{
    for (guint i = 0; i < disks->len; i++) {
        g_auto(GStrv) chain = chain_from(((struct halite_disk *)disks->pdata[i])->live_overlay);

        halite_branch_follow(chain, uuid);
    }
}

/* Through a pipe, QEMU does not see the cookie. */
static void copy_stamps(const char *overlay, const char *id, const struct halite_disk *recorded)
{
    g_autoptr(GString) text = g_string_new(id);

    for (guint i = 0; i < MIN(recorded->layers->len, MAX_STAMPS); i++) {
        const struct halite_layer *layer = recorded->layers->pdata[i];

        if (!layer->stamp) {
            break;
        }
        g_string_append_printf(text, " %s", layer->stamp);
    }
    halite_mark_set(overlay, HALITE_MARK_CHECKPOINT, text->str);
}

void marking_add_for_file(const char *path, const GPtrArray *disks)
{
    struct halite_error ignored;
    AUTO(save_file) *file = save_file_open(path, &ignored);
    AUTO(image_file) *image = image_file_open_index(path, &ignored);
    AUTO(halite_checkpoint) *recorded = halite_checkpoint_new(NULL);
    char id[HALITE_ID_TEXT_BYTES];

    if (!file || !image || !cookie_read(file->cookie, file->doc, recorded, &ignored) ||
        recorded->disks->len != disks->len) {
        return;
    }
    halite_id_format(halite_reader_info(image->reader)->id, id);
    for (guint i = 0; i < disks->len; i++) {
        const struct halite_disk *disk = disks->pdata[i];

        freeze(halite_disk_top(disk)->path, disk->restore_overlay);
        copy_stamps(disk->restore_overlay, id, recorded->disks->pdata[i]);
        /* QEMU marks the frozen image itself, but cannot if that is a block device. */
        halite_branch_prefer(disk->live_overlay);
        halite_branch_note(disk->live_overlay, file->uuid, disk->restore_overlay);
    }
}

void marking_add_for_entry(const struct history *h, const struct halite_checkpoint *entry)
{
    g_autofree char *owner = halite_checkpoint_path(h->catalogue, entry, NULL);

    /* A transient domain has no definition to put there. */
    g_mkdir_with_parents(owner, 0711);
    for (guint i = 0; i < entry->disks->len; i++) {
        const struct halite_disk *recorded = entry->disks->pdata[i];

        freeze(((struct halite_layer *)recorded->layers->pdata[0])->path, owner);
        for (guint j = 1; j < recorded->layers->len; j++) {
            const char *path = ((struct halite_layer *)recorded->layers->pdata[j])->path;
            const struct halite_claim *claim = halite_catalogue_claim_of(h->catalogue, path);

            /* Old copies of the definition name this one, long after its own checkpoint. */
            if (claim && claim->is_original) {
                halite_mark_set(path, HALITE_MARK_BACKING, owner);
            }
        }
    }
}

bool marking_check_branch(const struct history *h, struct halite_error *err)
{
    g_autoptr(GPtrArray) disks =
        h->defined && !h->live ? xml_find_all(h->defined, WRITABLE_DISKS) : NULL;

    for (guint i = 0; disks && i < disks->len; i++) {
        g_autofree char *top = disk_element_path(h->connection, disks->pdata[i]);
        g_auto(GStrv) chain = top ? chain_from(top) : NULL;
        AUTO_FREE char *later =
            chain ? halite_branch_describe_later(chain, h->catalogue->uuid) : NULL;

        if (later) {
            return halite_fail(err, HALITE_INVALID, "%s; " HALITE_BRANCH_REMEDY, later);
        }
    }
    return true;
}
