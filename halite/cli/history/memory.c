/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/history/memory.h"

#include "halite/cli/clone/mark.h"
#include "halite/cli/domain/interrupt.h"
#include "halite/cli/image/image-file.h"
#include "halite/convert/lineage.h"

char *memory_parent(const struct halite_catalogue *catalogue)
{
    const GPtrArray *all = catalogue->checkpoints;
    const struct halite_checkpoint *nearest = halite_catalogue_find(catalogue, catalogue->current);

    /* The bound ends a record in which a checkpoint descends from itself. */
    for (guint steps = 0; nearest && !nearest->memory; steps++) {
        nearest = steps < all->len ? halite_catalogue_find(catalogue, nearest->parent) : NULL;
    }
    for (guint i = all->len; !nearest && i > 0; i--) {
        const struct halite_checkpoint *newest = all->pdata[i - 1];

        nearest = newest->memory ? newest : NULL;
    }
    return nearest ? halite_memory_path(catalogue, nearest->memory) : NULL;
}

static bool link_memory(const struct halite_catalogue *from, const struct halite_catalogue *to,
                        const char *name)
{
    g_autofree char *old = halite_memory_path(from, name), *new = halite_memory_path(to, name);

    return link(old, new) == 0;
}

char *memory_inherit(const struct history *h)
{
    g_autofree char *uuid = xml_text(h->live, CLONE_MARK "/@domain");
    g_autofree char *id = xml_text(h->live, CLONE_MARK "/@checkpoint");
    struct halite_error ignored; /* The image is self-contained then. */
    AUTO(halite_catalogue) *other =
        uuid && id && g_uuid_string_is_valid(uuid)
            ? halite_catalogue_open(h->root, uuid, HALITE_PEEK, &ignored)
            : NULL;
    const struct halite_checkpoint *origin = other ? halite_catalogue_find(other, id) : NULL;
    bool is_linked = origin && origin->memory && link_memory(other, h->catalogue, origin->memory);

    for (guint i = 0; is_linked && i < origin->ancestors->len; i++) {
        is_linked = link_memory(other, h->catalogue, origin->ancestors->pdata[i]);
    }
    return is_linked ? halite_memory_path(h->catalogue, origin->memory) : NULL;
}

bool memory_enter(const struct halite_catalogue *catalogue, struct halite_checkpoint *checkpoint,
                  const char *path, struct halite_error *err)
{
    AUTO(image_file) *image = image_file_open_index(path, err);
    g_autofree char *directory = halite_memory_path(catalogue, NULL);
    char id[HALITE_ID_TEXT_BYTES];

    if (!image) {
        return false;
    }
    g_ptr_array_set_size(checkpoint->ancestors, 0);
    for (uint32_t i = 0; i < halite_reader_info(image->reader)->ancestor_count; i++) {
        AUTO_FREE char *ancestor = halite_lineage_find(directory, image->reader, i, err);

        if (!ancestor) {
            return halite_fail_prefix(err, "%s", path);
        }
        g_ptr_array_add(checkpoint->ancestors, g_path_get_basename(ancestor));
    }
    /* The image's id lets a reader find it by name; the other keeps two copies apart. */
    halite_id_format(halite_reader_info(image->reader)->id, id);
    g_free(checkpoint->memory);
    checkpoint->memory = g_strdup_printf("%s-%.8s.sav", id, checkpoint->id);
    g_autofree char *named = halite_memory_path(catalogue, checkpoint->memory);

    return halite_layer_rename(path, named, err);
}

static bool is_owned(const struct halite_catalogue *catalogue, const char *name,
                     const struct halite_checkpoint *except)
{
    for (guint i = 0; i < catalogue->checkpoints->len; i++) {
        const struct halite_checkpoint *checkpoint = catalogue->checkpoints->pdata[i];

        if (checkpoint != except && g_strcmp0(checkpoint->memory, name) == 0) {
            return true;
        }
    }
    return false;
}

/* The paths of the images that borrow from this file. */
static GPtrArray *borrowers_of(const struct halite_catalogue *catalogue, const char *name)
{
    GPtrArray *paths = g_ptr_array_new_with_free_func(g_free);

    for (guint i = 0; i < catalogue->checkpoints->len; i++) {
        const struct halite_checkpoint *checkpoint = catalogue->checkpoints->pdata[i];

        if (checkpoint->memory &&
            g_ptr_array_find_with_equal_func(checkpoint->ancestors, name, g_str_equal, NULL)) {
            g_ptr_array_add(paths, halite_memory_path(catalogue, checkpoint->memory));
        }
    }
    return paths;
}

static bool retire(const struct halite_catalogue *catalogue, const char *name,
                   uint64_t *freed_bytes, bool dry_run, struct halite_error *err)
{
    g_autofree char *path = halite_memory_path(catalogue, name);
    g_autoptr(GPtrArray) users = borrowers_of(catalogue, name);

    return halite_lineage_retire(path, (const char *const *)users->pdata, users->len, freed_bytes,
                                 dry_run, err);
}

bool memory_tidy(struct halite_catalogue *catalogue, struct halite_error *err)
{
    g_autoptr(GHashTable) seen = g_hash_table_new(g_str_hash, g_str_equal);
    struct halite_error later;
    bool is_tidy = true;

    /* First, because shrinking a file needs room. */
    halite_catalogue_sweep(catalogue);
    for (guint i = 0; i < catalogue->checkpoints->len; i++) {
        const GPtrArray *names =
            ((struct halite_checkpoint *)catalogue->checkpoints->pdata[i])->ancestors;

        for (guint j = 0; j < names->len; j++) {
            struct halite_error *next = is_tidy ? err : &later;

            if (g_hash_table_add(seen, names->pdata[j]) &&
                !is_owned(catalogue, names->pdata[j], NULL)) {
                is_tidy &=
                    interrupt_check(next) && retire(catalogue, names->pdata[j], NULL, false, next);
            }
        }
    }
    return is_tidy;
}

/* A remnant counts only if it would go altogether, for the rest takes the index of every user. */
uint64_t memory_freed_bytes(const struct halite_catalogue *catalogue,
                            const struct halite_checkpoint *checkpoint)
{
    struct halite_error ignored;
    uint64_t bytes = 0;

    if (!checkpoint->memory || is_owned(catalogue, checkpoint->memory, checkpoint)) {
        return 0;
    }
    retire(catalogue, checkpoint->memory, &bytes, true, &ignored);
    for (guint i = 0; i < checkpoint->ancestors->len; i++) {
        const char *name = checkpoint->ancestors->pdata[i];
        g_autofree char *path = halite_memory_path(catalogue, name);
        g_autoptr(GPtrArray) users = borrowers_of(catalogue, name);

        if (users->len == 1 && !is_owned(catalogue, name, NULL)) {
            bytes += halite_layer_size_bytes(path);
        }
    }
    return bytes;
}
