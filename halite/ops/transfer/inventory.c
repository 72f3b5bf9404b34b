/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/transfer/inventory.h"

#include <errno.h>

#include "halite/job/progress.h"
#include "halite/remote/holds.h"
#include "halite/remote/index.h"
#include "halite/remote/share.h"
#include "halite/text/times.h"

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

char *inventory_find_parent(struct location *location, const struct halite_manifest *manifest)
{
    const char *id = manifest->checkpoint->parent;
    g_autoptr(GPtrArray) names =
        id ? halite_references_list(&location->transfer, manifest->domain, IGNORE_ERROR) : NULL;
    g_autoptr(GPtrArray) all =
        names ? halite_references_read(&location->transfer, names, false) : NULL;

    FOR_EACH (const struct halite_manifest, other, all) {
        if (g_str_equal(other->checkpoint->id, id)) {
            return g_strdup(other->checkpoint->name);
        }
    }
    return NULL;
}

void inventory_describe_holds(struct location *location, json_object *list)
{
    struct halite_error err;
    g_autoptr(GPtrArray) holds = halite_holds_list(&location->transfer, &err);

    if (!holds) {
        progress_note("any holds are left out: %s", err.message);
    }
    FOR_EACH (const struct halite_listed, hold, holds) {
        g_autofree char *host = halite_hold_read(&location->transfer, hold->name, &err);
        g_autofree char *created = hold->written_s > 0
                                       ? format_utc_time((uint64_t)hold->written_s * G_USEC_PER_SEC)
                                       : NULL;
        json_object *entry = json_append_object(list);

        json_add_text(entry, "name", hold->name);
        json_add_text(entry, "host", host);
        json_add_text(entry, "created", created);
    }
}

static bool verify_object(struct halite_transfer *transfer, const struct halite_object *object,
                          struct halite_error *err)
{
    struct halite_shared_value value = { HALITE_OBJECTS, object->hash, object->bytes };

    if (!halite_share_is_due(transfer, value)) {
        return true;
    }
    if (!halite_object_fetch_file(transfer, object, -1, err)) {
        return false;
    }
    halite_share_mark_intact(transfer, value);
    return true;
}

bool inventory_verify_part(struct location *location, const struct halite_part *part,
                           struct halite_error *err)
{
    struct halite_transfer *transfer = &location->transfer;
    struct halite_sent_disk disk = { part->object, part->digest };

    return halite_part_is_disk(part)
               ? halite_disk_verify(transfer, &disk, err)
               : verify_object(transfer, &part->object, err) &&
                     (!part->pieces.bytes || verify_object(transfer, &part->pieces, err));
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
