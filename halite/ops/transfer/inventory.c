/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/transfer/inventory.h"

#include <errno.h>

#include "halite/remote/index.h"

void inventory_describe(struct halite_manifest *manifest)
{
    FOR_EACH (const struct halite_part, part, manifest->parts) {
        if (part->kind == HALITE_PART_MEMORY) {
            manifest->checkpoint->memory = g_strdup(part->name);
        } else if (part->kind == HALITE_PART_DISK) {
            halite_checkpoint_add_disk(manifest->checkpoint, part->name, part->digest.disk_bytes)
                ->digest = halite_digest_format(&part->digest);
        }
    }
}

struct remote_listing *remote_list(const char *url, const char *key_file, struct halite_error *err)
{
    AUTO(location) *location = location_open(url, key_file, false, err);
    g_autoptr(GPtrArray) names = !location ? NULL
                                 : location->full_name
                                     ? location_choose(location, location->full_name, err)
                                     : location_list(location, err);

    if (!names) {
        return NULL;
    }
    GPtrArray *manifests = halite_references_read(&location->transfer, names, true);
    struct remote_listing listing = { g_strdup(location->plain->url), manifests,
                                      names->len - manifests->len };

    for (guint i = 0; i < manifests->len; i++) {
        inventory_describe(manifests->pdata[i]);
    }
    return g_memdup2(&listing, sizeof(listing));
}

void remote_listing_free(struct remote_listing *listing)
{
    if (listing) {
        g_free(listing->url);
        g_ptr_array_unref(listing->manifests);
        g_free(listing);
    }
}

char *inventory_find_parent(struct location *location, const struct halite_manifest *manifest)
{
    const char *id = manifest->checkpoint->parent;
    struct halite_error ignored;
    g_autoptr(GPtrArray) names =
        id ? halite_references_list(&location->transfer, manifest->domain, &ignored) : NULL;
    g_autoptr(GPtrArray) all =
        names ? halite_references_read(&location->transfer, names, false) : NULL;

    for (guint i = 0; all && i < all->len; i++) {
        const struct halite_checkpoint *other =
            ((struct halite_manifest *)all->pdata[i])->checkpoint;

        if (g_str_equal(other->id, id)) {
            return g_strdup(other->name);
        }
    }
    return NULL;
}

bool inventory_verify_part(struct location *location, const struct halite_part *part,
                           struct halite_error *err)
{
    struct halite_transfer *transfer = &location->transfer;
    struct halite_sent_disk disk = { part->object, part->digest };

    return halite_part_is_disk(part)
               ? halite_disk_verify(transfer, &disk, err)
               : halite_object_fetch_file(transfer, &part->object, -1, err) &&
                     (!part->pieces.bytes ||
                      halite_object_fetch_file(transfer, &part->pieces, -1, err));
}

bool inventory_verify_index(struct location *location, struct halite_error *err)
{
    struct halite_remote *remote = location->transfer.remote;

    if (!halite_remote_has(remote, HALITE_INDEX, err)) {
        return err->os_errno == ENOENT;
    }
    AUTO(halite_index) *index = halite_index_open(&location->transfer, false, err);

    if (!index || !halite_index_check_found(index, err)) {
        return false;
    }
    if (!halite_index_check_complete(index, err)) {
        progress_note("%s", err->message);
    }
    return true;
}
