/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/catalogue/entries.h"

#include <string.h>

enum {
    MAX_NAME_BYTES = 128
};

struct halite_disk *halite_checkpoint_add_disk(struct halite_checkpoint *checkpoint,
                                               const char *target, uint64_t capacity_bytes)
{
    struct halite_disk *disk = halite_disk_new(target, capacity_bytes);

    g_ptr_array_add(checkpoint->disks, disk);
    return disk;
}

struct halite_checkpoint *halite_checkpoint_new(const char *name)
{
    struct halite_checkpoint *checkpoint = g_new0(struct halite_checkpoint, 1);

    checkpoint->id = g_uuid_string_random();
    checkpoint->name = g_strdup(name);
    checkpoint->created_us = g_get_real_time();
    checkpoint->ancestors = g_ptr_array_new_with_free_func(g_free);
    checkpoint->disks = halite_disks_new();
    checkpoint->left_out = g_ptr_array_new_with_free_func(g_free);
    checkpoint->clones = g_ptr_array_new_with_free_func(g_free);
    return checkpoint;
}

void halite_checkpoint_free(struct halite_checkpoint *checkpoint)
{
    if (checkpoint) {
        g_free(checkpoint->id);
        g_free(checkpoint->name);
        g_free(checkpoint->description);
        g_free(checkpoint->parent);
        g_free(checkpoint->memory);
        g_ptr_array_unref(checkpoint->ancestors);
        g_ptr_array_unref(checkpoint->disks);
        g_ptr_array_unref(checkpoint->left_out);
        g_ptr_array_unref(checkpoint->clones);
        g_free(checkpoint);
    }
}

static void claim_free(void *opaque)
{
    struct halite_claim *claim = opaque;

    g_free(claim->path);
    g_free(claim->source);
    g_free(claim->target);
    g_free(claim);
}

static void hold_free(void *opaque)
{
    struct halite_hold *hold = opaque;

    g_free(hold->file);
    g_free(hold->layer);
    g_free(hold);
}

void halite_catalogue_clear(struct halite_catalogue *catalogue)
{
    g_clear_pointer(&catalogue->domain, g_free);
    g_clear_pointer(&catalogue->current, g_free);
    g_clear_pointer(&catalogue->checkpoints, g_ptr_array_unref);
    g_clear_pointer(&catalogue->claims, g_ptr_array_unref);
    g_clear_pointer(&catalogue->holds, g_ptr_array_unref);
    halite_intent_clear(&catalogue->intent);
}

void halite_catalogue_reset(struct halite_catalogue *catalogue)
{
    halite_catalogue_clear(catalogue);
    catalogue->checkpoints = g_ptr_array_new_with_free_func((GDestroyNotify)halite_checkpoint_free);
    catalogue->claims = g_ptr_array_new_with_free_func(claim_free);
    catalogue->holds = g_ptr_array_new_with_free_func(hold_free);
    halite_intent_reset(&catalogue->intent, NULL);
}

/* The first element whose string at this offset is `key`. */
static void *find(const GPtrArray *array, size_t offset, const char *key)
{
    for (guint i = 0; key && i < array->len; i++) {
        if (g_strcmp0(G_STRUCT_MEMBER(char *, array->pdata[i], offset), key) == 0) {
            return array->pdata[i];
        }
    }
    return NULL;
}

struct halite_checkpoint *halite_catalogue_named(const struct halite_catalogue *catalogue,
                                                 const char *name)
{
    return find(catalogue->checkpoints, offsetof(struct halite_checkpoint, name), name);
}

struct halite_checkpoint *halite_catalogue_find(const struct halite_catalogue *catalogue,
                                                const char *id)
{
    return find(catalogue->checkpoints, offsetof(struct halite_checkpoint, id), id);
}

struct halite_claim *halite_catalogue_claim_of(const struct halite_catalogue *catalogue,
                                               const char *path)
{
    return find(catalogue->claims, offsetof(struct halite_claim, path), path);
}

GPtrArray *halite_catalogue_disks(const struct halite_catalogue *catalogue)
{
    GPtrArray *disks = g_ptr_array_new();

    FOR_EACH (const struct halite_checkpoint, checkpoint, catalogue->checkpoints) {
        g_ptr_array_extend(disks, checkpoint->disks, NULL, NULL);
    }
    return disks;
}

static bool is_valid_name(const char *name)
{
    if (!*name || *name == '-' || *name == '.' || strlen(name) > MAX_NAME_BYTES ||
        !g_utf8_validate(name, -1, NULL)) {
        return false;
    }
    for (const char *at = name; *at; at = g_utf8_next_char(at)) {
        gunichar character = g_utf8_get_char(at);

        if (!g_unichar_isgraph(character) || character == '@' || character == '/') {
            return false;
        }
    }
    return true;
}

bool halite_catalogue_check_name(const struct halite_catalogue *catalogue, const char *name,
                                 struct halite_error *err)
{
    if (!is_valid_name(name)) {
        return halite_fail(err, HALITE_INVALID,
                           "a checkpoint's name is up to %d bytes of UTF-8, without spaces, '@' or "
                           "'/', and does not start with '-' or '.'; choose another than '%s'",
                           MAX_NAME_BYTES, name);
    }
    return !halite_catalogue_named(catalogue, name) ||
           halite_fail(
               err, HALITE_INVALID,
               "there is a checkpoint '%s' already; choose another name, or rename or delete it",
               name);
}

void halite_catalogue_add(struct halite_catalogue *catalogue, struct halite_checkpoint *checkpoint)
{
    struct halite_checkpoint **all = (struct halite_checkpoint **)catalogue->checkpoints->pdata;
    guint at = catalogue->checkpoints->len;

    while (at > 0 && all[at - 1]->created_us > checkpoint->created_us) {
        at--;
    }
    g_ptr_array_insert(catalogue->checkpoints, (gint)at, checkpoint);
}

static void redirect(char **id, const struct halite_checkpoint *removed)
{
    if (g_strcmp0(*id, removed->id) == 0) {
        g_free(*id);
        *id = g_strdup(removed->parent);
    }
}

static void redirect_all(struct halite_catalogue *catalogue,
                         const struct halite_checkpoint *checkpoint)
{
    FOR_EACH (struct halite_checkpoint, other, catalogue->checkpoints) {
        if (other != checkpoint) {
            redirect(&other->parent, checkpoint);
        }
    }
    redirect(&catalogue->current, checkpoint);
}

void halite_catalogue_remove(struct halite_catalogue *catalogue,
                             struct halite_checkpoint *checkpoint)
{
    redirect_all(catalogue, checkpoint);
    g_ptr_array_remove(catalogue->checkpoints, checkpoint);
}

/* A restore takes the current checkpoint to hold what the guest wrote before it, and to last. */
void halite_catalogue_mark_deleted(struct halite_catalogue *catalogue,
                                   struct halite_checkpoint *checkpoint)
{
    g_autofree char *name = checkpoint->name;

    redirect_all(catalogue, checkpoint);
    checkpoint->name = g_strdup_printf("%s~%.8s", name, checkpoint->id);
    checkpoint->is_deleted = true;
}

struct halite_claim *halite_catalogue_claim(struct halite_catalogue *catalogue, const char *path)
{
    struct halite_claim *claim = halite_catalogue_claim_of(catalogue, path);

    if (!claim) {
        claim = g_new0(struct halite_claim, 1);
        claim->path = g_strdup(path);
        g_ptr_array_add(catalogue->claims, claim);
    }
    return claim;
}

void halite_catalogue_claim_top(struct halite_catalogue *catalogue, const char *path,
                                const char *target)
{
    if (!halite_catalogue_claim_of(catalogue, path)) {
        struct halite_claim *claim = halite_catalogue_claim(catalogue, path);

        claim->is_original = true;
        claim->target = g_strdup(target);
    }
}

void halite_catalogue_hold(struct halite_catalogue *catalogue, const char *file, const char *layer)
{
    FOR_EACH (const struct halite_hold, hold, catalogue->holds) {
        if (g_str_equal(hold->file, file) && g_str_equal(hold->layer, layer)) {
            return;
        }
    }
    struct halite_hold hold = { g_strdup(file), g_strdup(layer) };

    g_ptr_array_add(catalogue->holds, g_memdup2(&hold, sizeof(hold)));
}
