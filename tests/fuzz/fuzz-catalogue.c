/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A record that is accepted is written back to the same effect, and leads to no path outside the
 * catalogue but those of layers. Its checkpoints can be pruned and removed.
 */
#include "halite/catalogue/catalogue.h"
#include "halite/catalogue/record.h"
#include "halite/catalogue/retention.h"
#include "tests/fuzz/fuzz.h"

#define AUTO_RECORD __attribute__((cleanup(halite_catalogue_clear))) struct halite_catalogue

static bool decode(struct halite_catalogue *catalogue, const char *text)
{
    static char directory[] = "/catalogue";
    struct halite_error err;

    catalogue->directory = directory;
    halite_catalogue_reset(catalogue);
    return halite_catalogue_decode(catalogue, text, &err);
}

static void write_back(const struct halite_catalogue *catalogue)
{
    g_autofree char *text = halite_catalogue_encode(catalogue);
    AUTO_RECORD copy = { 0 };

    require(decode(&copy, text));
    g_autofree char *again = halite_catalogue_encode(&copy);

    require(g_str_equal(text, again));
}

/* Takes the path. */
static void require_in(char *path, const char *directory)
{
    g_autofree char *plain = g_canonicalize_filename(path, "/");
    g_autofree char *parent = g_path_get_dirname(plain);

    require(g_str_equal(parent, directory));
    g_free(path);
}

static void check_paths(const struct halite_catalogue *catalogue,
                        const struct halite_checkpoint *checkpoint)
{
    require_in(halite_checkpoint_path(catalogue, checkpoint, NULL), "/catalogue/files");
    if (checkpoint->memory) {
        require_in(halite_memory_path(catalogue, checkpoint->memory), "/catalogue/memory");
    }
    for (guint i = 0; i < checkpoint->ancestors->len; i++) {
        require_in(halite_memory_path(catalogue, checkpoint->ancestors->pdata[i]),
                   "/catalogue/memory");
    }
    for (guint i = 0; i < checkpoint->disks->len; i++) {
        const struct halite_disk *disk = checkpoint->disks->pdata[i];
        const struct halite_layer *top = disk->layers->pdata[0];

        require(disk->target && *top->path == '/' && top->format);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const uint32_t counts[HALITE_RETENTION_RULES] = { 0, 1, 1, 1, 1, 2 };
    g_autofree char *text = memcpy(g_malloc0(size + 1), data, size);
    AUTO_RECORD catalogue = { 0 };

    if (!decode(&catalogue, text)) {
        return 0;
    }
    write_back(&catalogue);
    for (guint i = 0; i < catalogue.checkpoints->len; i++) {
        check_paths(&catalogue, catalogue.checkpoints->pdata[i]);
    }
    g_autoptr(GTimeZone) zone = g_time_zone_new_offset(3600);
    g_autoptr(GPtrArray) expired = halite_retention_expired(catalogue.checkpoints, counts, zone);

    require(!expired->len || expired->len < catalogue.checkpoints->len);
    for (guint i = 0; i < expired->len; i++) {
        halite_catalogue_remove(&catalogue, expired->pdata[i]);
    }
    write_back(&catalogue);
    return 0;
}
