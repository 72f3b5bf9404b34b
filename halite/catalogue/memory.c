/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/catalogue/memory.h"

#include "halite/catalogue/image-file.h"
#include "halite/catalogue/template-keys.h"
#include "halite/convert/lineage.h"
#include "halite/disk/layer-file.h"
#include "halite/job/interrupt.h"

char *memory_parent(const struct halite_catalogue *catalogue)
{
    const GPtrArray *all = catalogue->checkpoints;
    const struct halite_checkpoint *nearest = halite_catalogue_find(catalogue, catalogue->current);

    /* The bound ends a record in which a checkpoint descends from itself. */
    for (guint steps = 0; nearest && !nearest->memory; steps++) {
        nearest = steps < all->len ? halite_catalogue_find(catalogue, nearest->parent) : NULL;
    }
    return nearest ? halite_memory_path(catalogue, nearest->memory)
                   : memory_newest(catalogue, false);
}

char *memory_newest(const struct halite_catalogue *catalogue, bool is_deleted)
{
    for (guint i = catalogue->checkpoints->len; i > 0; i--) {
        const struct halite_checkpoint *checkpoint = catalogue->checkpoints->pdata[i - 1];

        if (checkpoint->memory && checkpoint->is_deleted == is_deleted) {
            return halite_memory_path(catalogue, checkpoint->memory);
        }
    }
    return NULL;
}

static bool link_memory(const struct halite_catalogue *from, const struct halite_catalogue *to,
                        const char *name)
{
    g_autofree char *old = halite_memory_path(from, name), *new = halite_memory_path(to, name);

    return link(old, new) == 0;
}

char *memory_inherit(const struct halite_catalogue *catalogue, const char *uuid, const char *id)
{
    g_autofree char *root = g_path_get_dirname(catalogue->directory);
    struct halite_error ignored; /* The image is self-contained then. */
    AUTO(halite_catalogue) *other = uuid && id && g_uuid_string_is_valid(uuid)
                                        ? halite_catalogue_open(root, uuid, HALITE_PEEK, &ignored)
                                        : NULL;
    const struct halite_checkpoint *origin = other ? halite_catalogue_find(other, id) : NULL;
    bool is_linked = origin && origin->memory && link_memory(other, catalogue, origin->memory);

    for (guint i = 0; is_linked && i < origin->ancestors->len; i++) {
        is_linked = link_memory(other, catalogue, origin->ancestors->pdata[i]);
    }
    return is_linked ? halite_memory_path(catalogue, origin->memory) : NULL;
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

        /* It may be a fork's, which is not synced when it is written. */
        if (!ancestor || !halite_layer_sync(ancestor, err)) {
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

/* A file in memory/. */
struct memory_file {
    unsigned owner_count;             /* Checkpoints whose own image it is. */
    GPtrArray *users;                 /* The names of the images that borrow from it. */
    struct halite_borrower *borrower; /* What it borrows itself, once that has been read. */
};

struct memory_files {
    const struct halite_catalogue *catalogue;
    GHashTable *by_name;
};

static void memory_file_free(void *opaque)
{
    struct memory_file *file = opaque;

    g_ptr_array_unref(file->users);
    halite_borrower_free(file->borrower);
    g_free(file);
}

static struct memory_file *file_named(const struct memory_files *files, const char *name)
{
    struct memory_file *file = g_hash_table_lookup(files->by_name, name);

    if (!file) {
        file = g_new0(struct memory_file, 1);
        file->users = g_ptr_array_new();
        g_hash_table_insert(files->by_name, (char *)name, file);
    }
    return file;
}

struct memory_files *memory_files_new(const struct halite_catalogue *catalogue)
{
    struct memory_files *files = g_new(struct memory_files, 1);

    files->catalogue = catalogue;
    files->by_name = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, memory_file_free);
    FOR_EACH (const struct halite_checkpoint, checkpoint, catalogue->checkpoints) {
        if (!checkpoint->memory) {
            continue;
        }
        file_named(files, checkpoint->memory)->owner_count++;
        FOR_EACH (char, ancestor, checkpoint->ancestors) {
            g_ptr_array_add(file_named(files, ancestor)->users, checkpoint->memory);
        }
    }
    return files;
}

void memory_files_free(struct memory_files *files)
{
    if (files) {
        g_hash_table_unref(files->by_name);
        g_free(files);
    }
}

static bool shrink(const struct memory_files *files, const char *name, uint64_t *freed_bytes,
                   bool dry_run, struct halite_error *err)
{
    const GPtrArray *names = file_named(files, name)->users;
    g_autofree struct halite_borrower **users = g_new(struct halite_borrower *, names->len + 1);
    g_autofree char *path = halite_memory_path(files->catalogue, name);

    for (guint i = 0; i < names->len; i++) {
        struct memory_file *user = file_named(files, names->pdata[i]);

        if (!user->borrower) {
            g_autofree char *own = halite_memory_path(files->catalogue, names->pdata[i]);

            user->borrower = halite_borrower_read(own, err);
        }
        if (!(users[i] = user->borrower)) {
            return false;
        }
    }
    return halite_lineage_retire(path, users, names->len, freed_bytes, dry_run, err);
}

bool memory_free_unused(struct halite_catalogue *catalogue, struct halite_error *err)
{
    AUTO(memory_files) *files = memory_files_new(catalogue);
    struct halite_error later;
    bool is_freed = true;

    /* First, because shrinking a file needs room. */
    halite_catalogue_sweep(catalogue);
    template_keys_sweep(catalogue);
    FOR_EACH_KEY (name, files->by_name) {
        struct halite_error *next = is_freed ? err : &later;

        /* Where it or one of its users is missing, all stays as it is, for that may come back. */
        if (!file_named(files, name)->owner_count) {
            is_freed &= interrupt_check(next) &&
                        (shrink(files, name, NULL, false, next) || next->os_errno == ENOENT);
        }
    }
    return is_freed;
}

/* An ancestor counts only if it would go altogether: more takes the index of every user. */
uint64_t memory_freed_bytes(const struct memory_files *files,
                            const struct halite_checkpoint *checkpoint)
{
    uint64_t bytes = 0;

    if (!checkpoint->memory || file_named(files, checkpoint->memory)->owner_count > 1) {
        return 0;
    }
    shrink(files, checkpoint->memory, &bytes, true, IGNORE_ERROR);
    FOR_EACH (const char, name, checkpoint->ancestors) {
        const struct memory_file *file = file_named(files, name);

        if (file->users->len == 1 && !file->owner_count) {
            g_autofree char *path = halite_memory_path(files->catalogue, name);

            bytes += halite_layer_size_bytes(path);
        }
    }
    return bytes;
}
