/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/catalogue/integrity.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "halite/catalogue/image-file.h"
#include "halite/catalogue/read-only.h"
#include "halite/catalogue/suspects.h"
#include "halite/job/progress.h"
#include "halite/read/verify.h"

#define SCRUB "scrub"

bool show_verifying(G_GNUC_UNUSED void *opaque, uint64_t done_bytes, uint64_t total_bytes)
{
    return progress_step("Verifying", done_bytes, total_bytes, IGNORE_ERROR);
}

static struct disk_check_state load_state(const struct halite_catalogue *catalogue,
                                          const struct halite_checkpoint *checkpoint,
                                          const struct halite_disk *disk)
{
    g_autofree char *name = halite_disk_file_name(SCRUB, disk);
    g_autofree char *text = halite_checkpoint_read(catalogue, checkpoint, name, IGNORE_ERROR);

    return (struct disk_check_state){ halite_scrub_decode(text),
                                      halite_suspects_have(catalogue, checkpoint, disk) };
}

void integrity_record(const struct halite_catalogue *catalogue,
                      const struct halite_checkpoint *checkpoint, const struct halite_disk *disk,
                      const struct disk_check_state *state)
{
    g_autofree char *name = halite_disk_file_name(SCRUB, disk);
    g_autofree char *text = halite_scrub_encode(&state->scrub);
    struct halite_error err;
    g_autofree char *old = halite_checkpoint_read(catalogue, checkpoint, name, &err);

    if (state->is_suspect) {
        halite_suspects_add(catalogue, checkpoint, disk);
        return;
    }
    halite_suspects_remove(catalogue, checkpoint, disk);
    /* Without it, the next checkpoint only reads more. */
    if (halite_scrub_is_of(&state->scrub, disk->digest) && g_strcmp0(text, old) != 0) {
        halite_checkpoint_write(catalogue, checkpoint, name, text, &err);
    }
}

bool integrity_check_disk(const struct halite_catalogue *catalogue,
                          const struct halite_checkpoint *checkpoint,
                          const struct halite_disk *disk, enum disk_check how,
                          struct halite_error *err)
{
    if (!catalogue || how == CHECK_PRESENT) {
        return disk_data_check(disk, how, err);
    }
    struct disk_check_state state = load_state(catalogue, checkpoint, disk);
    bool is_intact = disk_data_check_with(disk, how, &state, err);

    if (disk->digest && (is_intact || err->code != HALITE_CANCELLED)) {
        integrity_record(catalogue, checkpoint, disk, &state);
    } else if (is_intact && state.is_suspect) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "disk %s shares an image with a damaged checkpoint, and has no digest "
                           "to be checked by; use --trust-disks to accept it as it is",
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

bool integrity_check_disks(const struct halite_catalogue *catalogue,
                           const struct halite_checkpoint *checkpoint, enum disk_check how,
                           struct halite_error *err)
{
    struct halite_error undecided = { .code = HALITE_OK };

    FOR_EACH (const struct halite_disk, disk, checkpoint->disks) {
        if (!integrity_check_disk(catalogue, checkpoint, disk, how, err)) {
            if (err->code != HALITE_UNSUPPORTED) {
                return false;
            }
            undecided = *err;
        }
    }
    *err = undecided;
    return undecided.code == HALITE_OK;
}

bool integrity_check(const struct halite_catalogue *catalogue,
                     const struct halite_checkpoint *checkpoint, enum disk_check how,
                     struct halite_error *err)
{
    return check_memory(catalogue, checkpoint, err) &&
           read_only_check(catalogue, checkpoint, how, err) &&
           integrity_check_disks(catalogue, checkpoint, how, err);
}

/* Whether `other` has the layers beneath the top of `disk`. */
static bool is_backing_of(const struct halite_disk *other, const struct halite_disk *disk)
{
    bool is_same = other->layers->len + 1 == disk->layers->len;

    for (guint i = 0; is_same && i < other->layers->len; i++) {
        is_same = g_str_equal(halite_chain_path(other->layers, i),
                              halite_chain_path(disk->layers, i + 1));
    }
    return is_same;
}

/* The digest of what `disk` lies on, if a checkpoint has that; and then its state. */
static const char *find_backing(const struct halite_catalogue *catalogue,
                                const struct halite_disk *disk, struct disk_check_state *state)
{
    for (guint i = catalogue->checkpoints->len; i > 0; i--) {
        const struct halite_checkpoint *checkpoint = catalogue->checkpoints->pdata[i - 1];

        FOR_EACH (const struct halite_disk, other, checkpoint->disks) {
            if (other->digest && is_backing_of(other, disk)) {
                *state = load_state(catalogue, checkpoint, other);
                state->is_suspect |= !disk_data_seems_intact(other);
                return other->digest;
            }
        }
    }
    return NULL;
}

bool integrity_add_digest(const struct halite_catalogue *catalogue,
                          const struct halite_checkpoint *checkpoint, struct halite_disk *disk,
                          struct halite_error *err)
{
    struct disk_check_state state = { 0 };
    const char *backing = find_backing(catalogue, disk, &state);

    if (!disk_data_digest_with(disk, backing, &state, err)) {
        return false;
    }
    integrity_record(catalogue, checkpoint, disk, &state);
    /* The damage is part of this one, which has just been read whole. */
    if (disk->digest && state.is_suspect) {
        state.is_suspect = false;
        integrity_record(catalogue, checkpoint, disk, &state);
    }
    return true;
}

static char *scrub_path(const struct halite_catalogue *catalogue,
                        const struct halite_checkpoint *checkpoint, const struct halite_disk *disk)
{
    g_autofree char *name = halite_disk_file_name(SCRUB, disk);

    return halite_checkpoint_path(catalogue, checkpoint, name);
}

/* When it was last scrubbed is the time of its scrub's file. INT64_MAX if it never is. */
static int64_t last_scrub_ns(const struct halite_catalogue *catalogue,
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

    FOR_EACH (const struct halite_checkpoint, checkpoint, catalogue->checkpoints) {
        FOR_EACH (const struct halite_disk, disk, checkpoint->disks) {
            int64_t time_ns =
                checkpoint == except ? INT64_MAX : last_scrub_ns(catalogue, checkpoint, disk);

            if (time_ns < oldest_ns) {
                oldest_ns = time_ns;
                owner = checkpoint;
                chosen = disk;
            }
        }
    }
    if (!chosen) {
        return;
    }
    g_autofree char *path = scrub_path(catalogue, owner, chosen);

    utimensat(AT_FDCWD, path, NULL, 0);
    /* A restore will read it whole in the other cases. */
    if (!disk_data_is_small(chosen) && disk_data_seems_intact(chosen) &&
        !integrity_check_disk(catalogue, owner, chosen, CHECK_SCRUB, &err) &&
        err.code != HALITE_CANCELLED) {
        progress_note("the earlier checkpoint %s@%s cannot be restored: %s", catalogue->domain,
                      owner->name, err.message);
    }
}
