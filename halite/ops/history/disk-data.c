/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What has been learnt of a disk is noted in extended attributes, so that it goes with the files.
 * Where there are no such attributes, more is read.
 *
 *   DIGEST  on the top layer: the digest, after a hash of the chain's stamps and DAMAGE notes. So
 * it lapses when any layer is written, or comes under suspicion. SCRUB   on the top layer: the sums
 * of its shares. DAMAGE  on each layer of a chain that was found with other data: the digest that
 * it had then.
 */
#include "halite/ops/history/disk-data.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "halite/catalogue/suspects.h"
#include "halite/disk/stamp.h"
#include "halite/job/interrupt.h"
#include "halite/job/progress.h"

#define DIGEST "user.halite.digest"
#define SCRUB "user.halite.scrub"
#define DAMAGE "user.halite.damage"
#define MAX_NOTE_BYTES (4 * KIB)

/* How much data is read in rotation. */
#define QUICK_BYTES (64 * MIB)
#define TURN_BYTES (128 * MIB)

bool show_verifying(G_GNUC_UNUSED void *opaque, uint64_t done_bytes, uint64_t total_bytes)
{
    struct halite_error ignored;

    return progress_step("Verifying", done_bytes, total_bytes, &ignored);
}

void note_damaged_image(const char *path)
{
    struct halite_error err;

    if (!halite_suspects_add_image(path, &err)) {
        progress_note("%s", err.message);
    }
}

static char *get_note(const char *path, const char *name)
{
    char note[MAX_NOTE_BYTES + 1] = "";

    return path && getxattr(path, name, note, MAX_NOTE_BYTES) >= 0 ? g_strdup(note) : NULL;
}

static bool set_note(const char *path, const char *name, const char *note)
{
    return setxattr(path, name, note, strlen(note), 0) == 0;
}

/* What a note on layer `first` must start with, or NULL if no stamp would show a write. */
static char *note_prefix(const GPtrArray *layers, unsigned first)
{
    g_autoptr(GString) stamps = g_string_new(NULL);

    for (guint i = first; i < layers->len; i++) {
        const struct halite_layer *layer = layers->pdata[i];
        g_autofree char *stamp = layer->path && layer->format ? stamp_of(layer->path) : NULL;
        g_autofree char *damage = get_note(layer->path, DAMAGE);

        if (!stamp || !stamp_is_telling(stamp)) {
            return NULL;
        }
        g_string_append_printf(stamps, "%s %s%s\n", layer->format, stamp, damage ?: "");
    }
    return g_compute_checksum_for_string(G_CHECKSUM_SHA256, stamps->str, -1);
}

char *disk_data_recall(const GPtrArray *layers, unsigned first)
{
    g_autofree char *note = get_note(halite_chain_path(layers, first), DIGEST);
    g_autofree char *prefix = note ? note_prefix(layers, first) : NULL;

    return prefix && g_str_has_prefix(note, prefix) ? g_strdup(note + strlen(prefix)) : NULL;
}

/* Whether there is a scrub for this digest: the one that was given, or else the layer's. */
static bool find_scrub(const char *path, const char *digest, struct halite_scrub *scrub)
{
    if (!halite_scrub_is_of(scrub, digest)) {
        g_autofree char *note = get_note(path, SCRUB);

        *scrub = halite_scrub_decode(note);
    }
    return halite_scrub_is_of(scrub, digest);
}

/* `prefix` is from before the reading, so that a write meanwhile makes the note lapse. */
static void note_digest(const GPtrArray *layers, const char *prefix,
                        const struct halite_scrub *scrub)
{
    g_autofree char *digest = halite_sums_format(&scrub->sums), *text = halite_scrub_encode(scrub);
    g_autofree char *note = g_strconcat(prefix ?: "", digest, NULL);

    if (prefix) {
        set_note(halite_chain_path(layers, 0), DIGEST, note);
    }
    set_note(halite_chain_path(layers, 0), SCRUB, text);
}

/*
 * Reads all data. If that is not as `expected`, which may be NULL, the layers from `first` down get
 * a note of damage. Returns the digest that it found.
 */
static char *read_whole(const GPtrArray *layers, const char *expected, unsigned first,
                        struct halite_scrub *scrub, struct halite_error *err)
{
    g_autofree char *prefix = note_prefix(layers, 0);
    bool is_read = halite_sums_read(layers, HALITE_ALL_SHARES, &scrub->sums, progress_step, err);

    if (!is_read) {
        return NULL;
    }
    g_autofree char *after = note_prefix(layers, 0);
    char *digest = halite_sums_format(&scrub->sums);

    if (expected && !g_str_equal(digest, expected) && g_strcmp0(prefix, after) == 0) {
        for (guint i = first; i < layers->len; i++) {
            set_note(halite_chain_path(layers, i), DAMAGE, digest);
        }
        g_free(prefix);
        prefix = note_prefix(layers, 0);
    }
    note_digest(layers, prefix, scrub);
    return digest;
}

/* Whether the next shares are as they were. The cause of a failure shows when all is read. */
static bool pass_turn(const GPtrArray *layers, unsigned count, struct halite_scrub *scrub)
{
    struct halite_error ignored;
    bool has_passed = halite_scrub_run(scrub, layers, count, progress_step, &ignored);

    return has_passed;
}

static unsigned shares_in_turn(const GPtrArray *layers)
{
    return halite_scrub_count_shares(layers, TURN_BYTES) ?: 1;
}

/* `known` is the digest of the chain beneath the top `depth` layers. */
static char *build_on(const GPtrArray *layers, unsigned depth, const char *known,
                      struct disk_memo *memo, struct halite_error *err)
{
    g_autofree char *prefix = note_prefix(layers, 0), *expected = NULL;
    struct halite_scrub *scrub = &memo->scrub;
    struct halite_error ignored; /* If it matters, reading all will meet it. */

    if (!find_scrub(halite_chain_path(layers, depth), known, scrub)) {
        expected = halite_digest_of(layers, depth, known, progress_step, &ignored);
    } else if (halite_sums_advance(layers, depth, &scrub->sums, progress_step, &ignored)) {
        expected = halite_sums_format(&scrub->sums);
        if (!memo->is_suspect && pass_turn(layers, shares_in_turn(layers), scrub)) {
            note_digest(layers, prefix, scrub);
            return g_steal_pointer(&expected);
        }
    }
    char *digest = read_whole(layers, expected, depth, scrub, err);

    memo->is_suspect = digest ? g_strcmp0(digest, expected) != 0 : err->code != HALITE_CANCELLED;
    if (digest && memo->is_suspect) {
        progress_note(
            "%s%s has been damaged or written since it was frozen, and earlier checkpoints "
            "on it may not restore. The guest may be reading wrong data too, and this "
            "checkpoint holds the disk as it is now. 'halite verify' shows which checkpoints "
            "are intact",
            halite_chain_path(layers, depth),
            depth + 1 < layers->len ? ", or an image beneath it," : "");
    }
    return digest;
}

bool disk_data_digest_with(const GPtrArray *layers, const char *backing_digest,
                           struct disk_memo *memo, char **digest, struct halite_error *err)
{
    g_autofree char *known = g_strdup(backing_digest);
    unsigned depth = 1;

    while (!known && depth < layers->len && !(known = disk_data_recall(layers, depth))) {
        depth++;
    }
    *digest = known ? build_on(layers, depth, known, memo, err)
                    : read_whole(layers, NULL, 0, &memo->scrub, err);
    if (*digest) {
        return true;
    }
    if (!interrupt_check(err)) {
        return false;
    }
    progress_note("this disk will be checked only by its files' sizes and times: %s", err->message);
    return true;
}

bool disk_data_digest(const GPtrArray *layers, const char *backing_digest, char **digest,
                      struct halite_error *err)
{
    return disk_data_digest_with(layers, backing_digest, &(struct disk_memo){ 0 }, digest, err);
}

/* A layer that cannot be told about must not hide one that is known to have changed. */
static bool check_stamps(const GPtrArray *layers, enum stamp_rigour rigour,
                         struct halite_error *err)
{
    bool are_same = true;

    for (guint i = 0; i < layers->len; i++) {
        const struct halite_layer *layer = layers->pdata[i];

        if (layer->path && !stamp_check(layer, rigour, err)) {
            are_same = false;
            if (err->code != HALITE_UNSUPPORTED) {
                break;
            }
        }
    }
    return are_same;
}

/* The layer to blame for other data: the only one whose stamp has changed, if there is one. */
static const char *find_culprit(const GPtrArray *layers)
{
    const char *culprit = NULL;

    for (guint i = 0; i < layers->len; i++) {
        const struct halite_layer *layer = layers->pdata[i];
        struct halite_error why;

        if (!stamp_check(layer, STAMP_EXACT, &why) && why.code == HALITE_CORRUPT) {
            if (culprit) {
                return NULL;
            }
            culprit = layer->path;
        }
    }
    return culprit;
}

static bool check_digest(const GPtrArray *layers, const char *digest, struct halite_scrub *scrub,
                         struct halite_error *err)
{
    const struct halite_layer *top = layers->pdata[0];
    g_autofree char *now = read_whole(layers, digest, 0, scrub, err);

    if (g_strcmp0(now, digest) == 0) {
        return true;
    }
    const char *culprit = find_culprit(layers);

    /* As when a guest is running on a layer that something was committed to. */
    if (!now) {
        return culprit && err->code == HALITE_IO &&
               halite_fail_prefix(err, "%s has been written since the checkpoint", culprit);
    }
    return halite_fail(err, HALITE_CORRUPT,
                       "%s%s has been %s since the checkpoint, and the guest would read other "
                       "data; put back a copy from that time",
                       culprit ?: top->path,
                       !culprit && layers->len > 1 ? ", or an image beneath it," : "",
                       culprit ? "written" : "written or damaged");
}

bool disk_data_seems_intact(const GPtrArray *layers, const char *digest)
{
    /* A note is newer than the stamps, and may tell of damage that they do not show. */
    g_autofree char *noted = disk_data_recall(layers, 0);
    struct halite_error ignored;

    if (noted) {
        return g_str_equal(noted, digest);
    }
    for (guint i = 0; i < layers->len; i++) {
        g_autofree char *damage = get_note(halite_chain_path(layers, i), DAMAGE);

        if (damage) {
            return false;
        }
    }
    return check_stamps(layers, STAMP_EXACT, &ignored);
}

bool disk_data_is_small(const GPtrArray *layers)
{
    return halite_scrub_count_shares(layers, QUICK_BYTES) == HALITE_SHARE_COUNT;
}

/* Whether the shares whose turn it is, if any, make it needless to read the rest. */
static bool pass_in_part(const GPtrArray *layers, const char *digest, enum disk_check how,
                         struct halite_scrub *scrub)
{
    unsigned count = how == CHECK_TURN ? shares_in_turn(layers)
                                       : MIN(halite_scrub_count_shares(layers, QUICK_BYTES), 1U);

    if (disk_data_is_small(layers)) {
        return false;
    }
    if (!count || !find_scrub(halite_chain_path(layers, 0), digest, scrub)) {
        return true;
    }
    if (!pass_turn(layers, count, scrub)) {
        return false;
    }
    g_autofree char *text = halite_scrub_encode(scrub);

    set_note(halite_chain_path(layers, 0), SCRUB, text);
    return true;
}

bool disk_data_check_with(const GPtrArray *layers, const char *digest, enum disk_check how,
                          struct disk_memo *memo, struct halite_error *err)
{
    struct halite_digest parsed;

    for (guint i = 0; i < (how == CHECK_PRESENT ? 1 : layers->len); i++) {
        const struct halite_layer *layer = layers->pdata[i];

        if (layer->path && !stamp_check(layer, STAMP_IGNORED, err)) {
            return false;
        }
    }
    if (how == CHECK_PRESENT) {
        return true;
    }
    /* A kind of digest from a later version is as good as none. */
    if (!halite_digest_parse(digest, &parsed)) {
        return check_stamps(layers, STAMP_LENIENT, err);
    }
    bool is_intact =
        (how != CHECK_ALL && !memo->is_suspect && disk_data_seems_intact(layers, digest) &&
         pass_in_part(layers, digest, how, &memo->scrub)) ||
        check_digest(layers, digest, &memo->scrub, err);

    if (is_intact || err->code != HALITE_CANCELLED) {
        memo->is_suspect = !is_intact;
    }
    return is_intact;
}

bool disk_data_check(const GPtrArray *layers, const char *digest, enum disk_check how,
                     struct halite_error *err)
{
    struct disk_memo memo = { 0 };

    if (disk_data_check_with(layers, digest, how, &memo, err)) {
        return true;
    }
    /* No note could be made, and there is no other place. A new time has the disk read again. */
    if (memo.is_suspect && err->code == HALITE_CORRUPT && disk_data_seems_intact(layers, digest)) {
        utimensat(AT_FDCWD, halite_chain_path(layers, 0), NULL, 0);
    }
    return false;
}

bool disk_data_check_each(const struct halite_checkpoint *checkpoint, disk_check_fn *check,
                          void *opaque, struct halite_error *err)
{
    struct halite_error doubt = { .code = HALITE_OK };

    for (guint i = 0; i < checkpoint->disks->len; i++) {
        if (!check(opaque, checkpoint->disks->pdata[i], err)) {
            if (err->code != HALITE_UNSUPPORTED) {
                return false;
            }
            doubt = *err;
        }
    }
    *err = doubt;
    return doubt.code == HALITE_OK;
}

static bool check_one(void *how, const struct halite_disk *disk, struct halite_error *err)
{
    return disk_data_check(disk->layers, disk->digest, *(enum disk_check *)how, err);
}

bool disk_data_check_all(const struct halite_checkpoint *checkpoint, enum disk_check how,
                         struct halite_error *err)
{
    return disk_data_check_each(checkpoint, check_one, &how, err);
}
