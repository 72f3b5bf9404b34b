/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/digests.h"

#include "halite/ops/history/integrity.h"
#include "halite/ops/history/read-only.h"

/* Whether `other` has the layers beneath the top of `disk`. */
static bool is_backing_of(const struct halite_disk *other, const struct halite_disk *disk)
{
    bool is_same = other->layers->len + 1 == disk->layers->len;

    for (guint i = 0; is_same && i < other->layers->len; i++) {
        const struct halite_layer *then = other->layers->pdata[i],
                                  *now = disk->layers->pdata[i + 1];

        is_same = g_str_equal(then->path, now->path);
    }
    return is_same;
}

/* The digest of what `disk` lies on, if a checkpoint has that; and then its memo. */
static const char *find_backing(const struct halite_catalogue *catalogue,
                                const struct halite_disk *disk, struct disk_memo *memo)
{
    for (guint i = catalogue->checkpoints->len; i > 0; i--) {
        const struct halite_checkpoint *checkpoint = catalogue->checkpoints->pdata[i - 1];

        for (guint j = 0; j < checkpoint->disks->len; j++) {
            const struct halite_disk *other = checkpoint->disks->pdata[j];

            if (other->digest && is_backing_of(other, disk)) {
                *memo = integrity_recall(catalogue, checkpoint, other);
                memo->is_suspect |= !disk_data_seems_intact(other->layers, other->digest);
                return other->digest;
            }
        }
    }
    return NULL;
}

static bool add_digest(const struct halite_catalogue *catalogue,
                       const struct halite_checkpoint *checkpoint, struct halite_disk *disk,
                       struct halite_error *err)
{
    struct disk_memo memo = { 0 };
    const char *backing = find_backing(catalogue, disk, &memo);

    if (!disk_data_digest_with(disk->layers, backing, &memo, &disk->digest, err)) {
        return false;
    }
    integrity_record(catalogue, checkpoint, disk, &memo);
    /* The damage is part of this one, which has just been read whole. */
    if (disk->digest && memo.is_suspect) {
        memo.is_suspect = false;
        integrity_record(catalogue, checkpoint, disk, &memo);
    }
    return true;
}

void history_add_digests(const struct history *h, struct halite_checkpoint *checkpoint)
{
    const GPtrArray *disks = checkpoint->disks;
    struct halite_error err;
    bool is_done = true;

    for (guint i = 0; is_done && i < disks->len; i++) {
        is_done = add_digest(h->catalogue, checkpoint, disks->pdata[i], &err);
    }
    if (!halite_catalogue_commit(h->catalogue, &err) || !is_done) {
        progress_note("the disks will be checked only by their files' sizes and times: %s",
                      err.message);
        return;
    }
    if (!read_only_record(h, checkpoint, &err)) {
        progress_note("a change of a read-only disk will go unnoticed: %s", err.message);
    }
    for (guint i = 0; i < disks->len; i++) {
        integrity_scrub_oldest(h->catalogue, checkpoint);
    }
}
