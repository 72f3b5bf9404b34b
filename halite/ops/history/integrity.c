/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/integrity.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "halite/catalogue/image-file.h"
#include "halite/catalogue/suspects.h"
#include "halite/disk/layer-file.h"
#include "halite/job/progress.h"
#include "halite/ops/history/read-only.h"
#include "halite/read/verify.h"
#include "halite/virt/preflight.h"

#define SCRUB "scrub"

struct disk_memo integrity_recall(const struct halite_catalogue *catalogue,
                                  const struct halite_checkpoint *checkpoint,
                                  const struct halite_disk *disk)
{
    struct halite_error ignored;
    g_autofree char *name = halite_disk_file_name(SCRUB, disk);
    g_autofree char *text = halite_checkpoint_read(catalogue, checkpoint, name, &ignored);

    return (struct disk_memo){ halite_scrub_decode(text),
                               halite_suspects_have(catalogue, checkpoint, disk) };
}

void integrity_record(const struct halite_catalogue *catalogue,
                      const struct halite_checkpoint *checkpoint, const struct halite_disk *disk,
                      const struct disk_memo *memo)
{
    g_autofree char *name = halite_disk_file_name(SCRUB, disk);
    g_autofree char *text = halite_scrub_encode(&memo->scrub);
    struct halite_error err;
    g_autofree char *old = halite_checkpoint_read(catalogue, checkpoint, name, &err);

    if (memo->is_suspect) {
        if (!halite_suspects_add(catalogue, checkpoint, disk, &err)) {
            progress_note("%s", err.message);
        }
        return;
    }
    halite_suspects_remove(catalogue, checkpoint, disk);
    /* Without it, the next checkpoint only reads more. */
    if (halite_scrub_is_of(&memo->scrub, disk->digest) && g_strcmp0(text, old) != 0) {
        halite_checkpoint_write(catalogue, checkpoint, name, text, &err);
    }
}

bool integrity_check_disk(const struct halite_catalogue *catalogue,
                          const struct halite_checkpoint *checkpoint,
                          const struct halite_disk *disk, enum disk_check how,
                          struct halite_error *err)
{
    if (how == CHECK_PRESENT) {
        return disk_data_check(disk->layers, disk->digest, how, err);
    }
    struct disk_memo memo = integrity_recall(catalogue, checkpoint, disk);
    bool is_intact = disk_data_check_with(disk->layers, disk->digest, how, &memo, err);

    if (disk->digest && (is_intact || err->code != HALITE_CANCELLED)) {
        integrity_record(catalogue, checkpoint, disk, &memo);
    } else if (is_intact && memo.is_suspect) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "disk %s shares an image with a damaged checkpoint, and has no digest "
                           "to be checked by; --trust-disks takes it as it is",
                           disk->target);
    }
    return is_intact;
}

static bool check_memory(const struct halite_catalogue *catalogue,
                         const struct halite_checkpoint *checkpoint, struct halite_error *err)
{
    if (!checkpoint->memory || !halite_suspects_have(catalogue, checkpoint, NULL)) {
        return true;
    }
    g_autofree char *path = halite_memory_path(catalogue, checkpoint->memory);
    struct halite_verify_observer observer = { .progress = show_verifying };
    AUTO(image_file) *image = image_file_open(path, err);
    bool is_intact = image && (halite_verify(image->reader, &observer, err) ||
                               halite_fail_prefix(err, "%s", path));

    if (is_intact) {
        halite_suspects_remove(catalogue, checkpoint, NULL);
    }
    return is_intact;
}

struct subject {
    const struct halite_catalogue *catalogue;
    const struct halite_checkpoint *checkpoint;
    enum disk_check how;
};

static bool check_one(void *opaque, const struct halite_disk *disk, struct halite_error *err)
{
    const struct subject *subject = opaque;

    return integrity_check_disk(subject->catalogue, subject->checkpoint, disk, subject->how, err);
}

bool integrity_check(const struct halite_catalogue *catalogue,
                     const struct halite_checkpoint *checkpoint, enum disk_check how,
                     struct halite_error *err)
{
    struct subject subject = { catalogue, checkpoint, how };

    return check_memory(catalogue, checkpoint, err) &&
           read_only_check(catalogue, checkpoint, how, err) &&
           disk_data_check_each(checkpoint, check_one, &subject, err);
}

static bool check_is_there(const char *path, struct halite_error *err)
{
    return access(path, F_OK) == 0 || errno == EACCES ||
           halite_fail(err, HALITE_IO, "%s: %s; put it back", path, g_strerror(errno));
}

static bool check_layers_are_there(G_GNUC_UNUSED void *opaque, const struct halite_disk *disk,
                                   struct halite_error *err)
{
    for (guint i = 0; i < disk->layers->len; i++) {
        const struct halite_layer *layer = disk->layers->pdata[i];
        g_autofree char *data_file = halite_layer_data_file(layer->path, layer->format);

        if (!check_is_there(layer->path, err) || (data_file && !check_is_there(data_file, err))) {
            return halite_fail_prefix(err, "disk %s", disk->target);
        }
    }
    return true;
}

bool integrity_check_presence(virConnect *connection, const struct halite_catalogue *catalogue,
                              const struct halite_checkpoint *checkpoint, struct halite_error *err)
{
    if (!disk_data_check_each(checkpoint, check_layers_are_there, NULL, err)) {
        return false;
    }
    if (!checkpoint->memory) {
        return true;
    }
    for (guint i = 0; i < checkpoint->ancestors->len; i++) {
        g_autofree char *path = halite_memory_path(catalogue, checkpoint->ancestors->pdata[i]);

        if (!check_is_there(path, err)) {
            return false;
        }
    }
    g_autofree char *path = halite_memory_path(catalogue, checkpoint->memory);
    AUTO(save_file) *file = save_file_open(path, err);

    return file && preflight_check_read_only(connection, file->doc, "the checkpoint", err);
}

static char *scrub_path(const struct halite_catalogue *catalogue,
                        const struct halite_checkpoint *checkpoint, const struct halite_disk *disk)
{
    g_autofree char *name = halite_disk_file_name(SCRUB, disk);

    return halite_checkpoint_path(catalogue, checkpoint, name);
}

/* When it last had a turn is the time of its scrub's file. INT64_MAX if it gets none. */
static int64_t last_turn_ns(const struct halite_catalogue *catalogue,
                            const struct halite_checkpoint *checkpoint,
                            const struct halite_disk *disk)
{
    g_autofree char *path = scrub_path(catalogue, checkpoint, disk);
    struct stat status;

    return disk->digest && stat(path, &status) == 0 &&
                   !halite_suspects_have(catalogue, checkpoint, disk)
               ? status.st_mtim.tv_sec * INT64_C(1000000000) + status.st_mtim.tv_nsec
               : INT64_MAX;
}

void integrity_scrub_oldest(const struct halite_catalogue *catalogue,
                            const struct halite_checkpoint *except)
{
    const struct halite_checkpoint *owner = NULL;
    const struct halite_disk *chosen = NULL;
    int64_t oldest_ns = INT64_MAX;
    struct halite_error err;

    for (guint i = 0; i < catalogue->checkpoints->len; i++) {
        const struct halite_checkpoint *checkpoint = catalogue->checkpoints->pdata[i];

        for (guint j = 0; checkpoint != except && j < checkpoint->disks->len; j++) {
            int64_t time_ns = last_turn_ns(catalogue, checkpoint, checkpoint->disks->pdata[j]);

            if (time_ns < oldest_ns) {
                oldest_ns = time_ns;
                owner = checkpoint;
                chosen = checkpoint->disks->pdata[j];
            }
        }
    }
    if (!chosen) {
        return;
    }
    g_autofree char *path = scrub_path(catalogue, owner, chosen);

    utimensat(AT_FDCWD, path, NULL, 0);
    /* A restore will read it whole in the other cases. */
    if (!disk_data_is_small(chosen->layers) &&
        disk_data_seems_intact(chosen->layers, chosen->digest) &&
        !integrity_check_disk(catalogue, owner, chosen, CHECK_TURN, &err) &&
        err.code != HALITE_CANCELLED) {
        progress_note("the earlier checkpoint %s@%s cannot be restored: %s", catalogue->domain,
                      owner->name, err.message);
    }
}
