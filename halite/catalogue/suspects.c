/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/catalogue/suspects.h"

#include "halite/disk/layer-file.h"
#include "halite/job/progress.h"

char *halite_disk_file_name(const char *kind, const struct halite_disk *disk)
{
    /* That of a pulled checkpoint is the remote's text. */
    g_autofree char *target = g_uri_escape_string(disk->target, NULL, false);

    return g_strconcat(kind, "-", target, NULL);
}

static char *mark_name(const struct halite_disk *disk)
{
    return disk ? halite_disk_file_name("suspect-disk", disk) : g_strdup("suspect-memory");
}

static GHashTable *files_of(const struct halite_catalogue *catalogue,
                            const struct halite_checkpoint *checkpoint,
                            const struct halite_disk *disk)
{
    const GPtrArray *ancestors = checkpoint->ancestors;
    GHashTable *files = string_set_new();

    FOR_EACH (struct halite_layer, layer, disk ? disk->layers : NULL) {
        g_hash_table_add(files, halite_layer_key(layer->path));
    }
    for (guint i = 0; !disk && checkpoint->memory && i <= ancestors->len; i++) {
        g_autofree char *path =
            halite_memory_path(catalogue, i ? ancestors->pdata[i - 1] : checkpoint->memory);

        g_hash_table_add(files, halite_layer_key(path));
    }
    return files;
}

static gboolean is_in(void *file, G_GNUC_UNUSED void *value, void *set)
{
    return g_hash_table_contains(set, file);
}

static bool mark_parts(const struct halite_catalogue *catalogue,
                       const struct halite_checkpoint *checkpoint, GHashTable *damaged,
                       struct halite_error *err)
{
    for (guint i = 0; i <= checkpoint->disks->len; i++) {
        const struct halite_disk *disk = i ? checkpoint->disks->pdata[i - 1] : NULL;
        g_autoptr(GHashTable) files = files_of(catalogue, checkpoint, disk);
        g_autofree char *name = mark_name(disk);

        if (g_hash_table_find(files, is_in, damaged) &&
            !halite_suspects_have(catalogue, checkpoint, disk) &&
            !halite_checkpoint_write(catalogue, checkpoint, name, "", err)) {
            return false;
        }
    }
    return true;
}

static void mark_users(const struct halite_catalogue *beside, GHashTable *damaged)
{
    g_autofree char *root = g_path_get_dirname(beside->directory);
    struct halite_error err;
    g_autoptr(GPtrArray) uuids = halite_catalogue_list(root, &err);
    bool is_done = uuids;

    FOR_EACH (char, uuid, uuids) {
        struct halite_error ignored; /* Nothing can be restored from it either. */
        AUTO(halite_catalogue) *catalogue =
            halite_catalogue_open(root, uuid, HALITE_PEEK, &ignored);

        FOR_EACH (struct halite_checkpoint, checkpoint, catalogue ? catalogue->checkpoints : NULL) {
            is_done &= mark_parts(catalogue, checkpoint, damaged, &err);
        }
    }
    if (!is_done) {
        progress_note("cannot record the damage: %s", err.message);
    }
}

void halite_suspects_add(const struct halite_catalogue *catalogue,
                         const struct halite_checkpoint *damaged, const struct halite_disk *disk)
{
    g_autoptr(GHashTable) files = files_of(catalogue, damaged, disk);

    mark_users(catalogue, files);
}

void halite_suspects_add_image(const char *path)
{
    AUTO(halite_catalogue) *catalogue = halite_catalogue_around(path);
    const struct halite_checkpoint *owner =
        catalogue ? halite_catalogue_owner(catalogue, path) : NULL;
    g_autoptr(GHashTable) files = owner ? files_of(catalogue, owner, NULL) : string_set_new();

    g_hash_table_add(files, halite_layer_key(path));
    if (catalogue) {
        mark_users(catalogue, files);
    }
}

bool halite_suspects_have(const struct halite_catalogue *catalogue,
                          const struct halite_checkpoint *checkpoint,
                          const struct halite_disk *disk)
{
    g_autofree char *name = mark_name(disk);
    g_autofree char *path = halite_checkpoint_path(catalogue, checkpoint, name);

    return access(path, F_OK) == 0;
}

bool halite_suspects_have_any(const struct halite_catalogue *catalogue,
                              const struct halite_checkpoint *checkpoint)
{
    bool has_any = halite_suspects_have(catalogue, checkpoint, NULL);

    FOR_EACH (struct halite_disk, disk, checkpoint->disks) {
        has_any |= halite_suspects_have(catalogue, checkpoint, disk);
    }
    return has_any;
}

void halite_suspects_remove(const struct halite_catalogue *catalogue,
                            const struct halite_checkpoint *checkpoint,
                            const struct halite_disk *disk)
{
    g_autofree char *name = mark_name(disk);
    g_autofree char *path = halite_checkpoint_path(catalogue, checkpoint, name);

    unlink(path);
}
