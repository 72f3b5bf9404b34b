/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/digests.h"

#include "halite/catalogue/integrity.h"
#include "halite/catalogue/read-only.h"
#include "halite/virt/save-file.h"

#define READ_ONLY_DISKS                                                                            \
    DISKS_WITH_SOURCE "[readonly][not(.//encryption | .//slices | .//@protocol)]"

static bool record_read_only(const struct history *h, const struct halite_checkpoint *checkpoint,
                             struct halite_error *err)
{
    if (!checkpoint->memory) {
        return true;
    }
    g_autofree char *path = halite_memory_path(h->catalogue, checkpoint->memory);
    AUTO(save_file) *file = save_file_open(path, err);
    g_autoptr(GPtrArray) disks = file ? history_read_disks(h, file->doc, READ_ONLY_DISKS) : NULL;

    return disks && read_only_record(h->catalogue, checkpoint, disks, err);
}

void history_add_digests(const struct history *h, struct halite_checkpoint *checkpoint)
{
    const GPtrArray *disks = checkpoint->disks;
    struct halite_error err;
    bool is_done = true;

    for (guint i = 0; is_done && i < disks->len; i++) {
        is_done = integrity_add_digest(h->catalogue, checkpoint, disks->pdata[i], &err);
    }
    if (!halite_catalogue_commit(h->catalogue, &err) || !is_done) {
        progress_note("the disks will be checked only by their files' sizes and times: %s",
                      err.message);
        return;
    }
    if (!record_read_only(h, checkpoint, &err)) {
        progress_note("a change of a read-only disk will go unnoticed: %s", err.message);
    }
    for (guint i = 0; i < disks->len; i++) {
        integrity_scrub_oldest(h->catalogue, checkpoint);
    }
}
