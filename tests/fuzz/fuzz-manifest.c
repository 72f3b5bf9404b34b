/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A manifest that is accepted has names that are fit for files, is written back to the same effect,
 * and is found again by its name. Then its parts are fetched, with the sizes that it claims.
 */
#include "halite/remote/references.h"
#include "halite/remote/remote-image.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/golden-remote.h"

static void require_file_name(const char *name)
{
    require(*name && *name != '.' && !strchr(name, '/'));
}

static void write_back(const struct halite_manifest *manifest)
{
    g_autofree char *text = halite_manifest_encode(manifest);
    struct halite_error err;
    AUTO(halite_manifest) *copy = halite_manifest_decode(text, &err);

    require(copy);
    g_autofree char *again = halite_manifest_encode(copy);

    require(g_str_equal(text, again));
}

static void find_by_name(struct halite_transfer *transfer, const struct halite_manifest *manifest)
{
    g_autofree char *name = halite_manifest_full_name(manifest);
    struct halite_error err;

    require(halite_reference_put(transfer, name, &manifest->object, &err));
    AUTO(halite_manifest) *found = halite_reference_read(transfer, name, &err);

    require(found && halite_object_equal(&found->object, &manifest->object));
}

static void fetch_part(struct halite_transfer *transfer, const struct halite_part *part)
{
    struct halite_sent_disk disk = { part->object, part->digest };
    struct halite_error err;

    if (part->kind <= HALITE_PART_DISK) {
        require_file_name(part->name);
    }
    if (halite_part_is_disk(part)) {
        G_GNUC_UNUSED g_autoptr(GArray) hashes = halite_disk_list_chunks(transfer, &disk, &err);
    } else {
        g_free(halite_object_fetch(transfer, &part->object, HALITE_MAX_TEXT_BYTES, &err));
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct halite_transfer *transfer = golden_remote_reset();
    struct halite_object object = golden_remote_add(transfer, data, size);
    struct halite_error err;
    AUTO(halite_manifest) *manifest = halite_manifest_fetch(transfer, &object, &err);

    if (!manifest) {
        return 0;
    }
    require_file_name(manifest->uuid);
    require_file_name(manifest->checkpoint->id);
    write_back(manifest);
    find_by_name(transfer, manifest);
    for (guint i = 0; i < manifest->parts->len; i++) {
        fetch_part(transfer, manifest->parts->pdata[i]);
    }
    if (halite_manifest_find(manifest, HALITE_PART_MEMORY, NULL)) {
        halite_reader_free(halite_remote_image_open(transfer, manifest, NULL, NULL, &err));
    }
    return 0;
}
