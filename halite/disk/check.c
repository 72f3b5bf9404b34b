/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What is known of a disk is cached in extended attributes, so that it goes with the files. Where
 * there are no such attributes, more is read.
 *
 *   DIGEST  on the top layer: the digest, after a hash of the chain's stamps and DAMAGE attributes.
 *           So it lapses when any layer is written, or is found damaged.
 *   SCRUB   on the top layer: the sums of its parts.
 *   DAMAGE  on each layer of a chain that was found with other data: the digest that it had then.
 */
#include "halite/disk/check.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "halite/disk/stamp.h"
#include "halite/disk/stub.h"
#include "halite/job/interrupt.h"
#include "halite/job/progress.h"

#define DIGEST "user.halite.digest"
#define SCRUB "user.halite.scrub"
#define DAMAGE "user.halite.damage"
#define MAX_ATTRIBUTE_BYTES (4 * KIB)

/* How much data is read in rotation. */
#define QUICK_BYTES (64 * MIB)
#define SCRUB_BYTES (128 * MIB)

static char *get_attribute(const char *path, const char *name)
{
    char value[MAX_ATTRIBUTE_BYTES + 1] = "";

    return path && getxattr(path, name, value, MAX_ATTRIBUTE_BYTES) >= 0 ? g_strdup(value) : NULL;
}

static void set_attribute(const char *path, const char *name, const char *value)
{
    setxattr(path, name, value, strlen(value), 0);
}

/* What the DIGEST of layer `first` must start with, or NULL if no stamp would show a write. */
static char *cache_key(const GPtrArray *layers, unsigned first)
{
    g_autoptr(GString) stamps = g_string_new(NULL);

    for (guint i = first; i < layers->len; i++) {
        const struct halite_layer *layer = layers->pdata[i];
        g_autofree char *stamp = layer->path && layer->format ? stamp_of(layer->path) : NULL;
        g_autofree char *damage = get_attribute(layer->path, DAMAGE);

        if (!stamp || !stamp_shows_writes(stamp)) {
            return NULL;
        }
        g_string_append_printf(stamps, "%s %s%s\n", layer->format, stamp, damage ?: "");
    }
    return g_compute_checksum_for_string(G_CHECKSUM_SHA256, stamps->str, -1);
}

char *disk_data_cached_digest(const GPtrArray *layers, unsigned first)
{
    g_autofree char *value = get_attribute(halite_chain_path(layers, first), DIGEST);
    g_autofree char *key = value ? cache_key(layers, first) : NULL;

    return key && g_str_has_prefix(value, key) ? g_strdup(value + strlen(key)) : NULL;
}

/* Whether there is a scrub for this digest: the one that was given, or else the layer's. */
static bool find_scrub(const char *path, const char *digest, struct halite_scrub *scrub)
{
    if (!halite_scrub_is_of(scrub, digest)) {
        g_autofree char *value = get_attribute(path, SCRUB);

        *scrub = halite_scrub_decode(value);
    }
    return halite_scrub_is_of(scrub, digest);
}

/* `key` is from before the reading, so that a write meanwhile makes the cached digest lapse. */
static void cache_digest(const GPtrArray *layers, const char *key, const struct halite_scrub *scrub)
{
    g_autofree char *digest = halite_sums_format(&scrub->sums), *text = halite_scrub_encode(scrub);
    g_autofree char *value = g_strconcat(key ?: "", digest, NULL);

    if (key) {
        set_attribute(halite_chain_path(layers, 0), DIGEST, value);
    }
    set_attribute(halite_chain_path(layers, 0), SCRUB, text);
}

/*
 * Reads all data. If that is not as `expected`, which may be NULL, the layers from `first` down get
 * the DAMAGE attribute. Returns the digest that it found.
 */
static char *read_all_data(const GPtrArray *layers, const char *expected, unsigned first,
                           struct halite_scrub *scrub, struct halite_error *err)
{
    g_autofree char *key = cache_key(layers, 0);

    if (!halite_sums_read(layers, HALITE_ALL_PARTS, &scrub->sums, err)) {
        return NULL;
    }
    g_autofree char *after = cache_key(layers, 0);
    char *digest = halite_sums_format(&scrub->sums);

    if (expected && !g_str_equal(digest, expected) && g_strcmp0(key, after) == 0) {
        for (guint i = first; i < layers->len; i++) {
            set_attribute(halite_chain_path(layers, i), DAMAGE, digest);
        }
        g_free(key);
        key = cache_key(layers, 0);
    }
    cache_digest(layers, key, scrub);
    return digest;
}

static unsigned parts_per_scrub(const GPtrArray *layers)
{
    return halite_scrub_count_parts(layers, SCRUB_BYTES) ?: 1;
}

/* `known` is the digest of the chain beneath the top `depth` layers. */
static char *digest_from_backing(const GPtrArray *layers, unsigned depth, const char *known,
                                 struct disk_check_state *state, struct halite_error *err)
{
    g_autofree char *key = cache_key(layers, 0), *expected = NULL;
    struct halite_scrub *scrub = &state->scrub;
    struct halite_error ignored; /* If it matters, reading all will meet it. */

    if (!find_scrub(halite_chain_path(layers, depth), known, scrub)) {
        expected = halite_digest_of(layers, depth, known, &ignored);
    } else if (halite_sums_advance(layers, depth, &scrub->sums, &ignored)) {
        expected = halite_sums_format(&scrub->sums);
        if (!state->is_suspect &&
            halite_scrub_run(scrub, layers, parts_per_scrub(layers), &ignored)) {
            cache_digest(layers, key, scrub);
            return g_steal_pointer(&expected);
        }
    }
    char *digest = read_all_data(layers, expected, depth, scrub, err);

    state->is_suspect = digest ? g_strcmp0(digest, expected) != 0 : err->code != HALITE_CANCELLED;
    if (digest && state->is_suspect) {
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

bool disk_data_digest_with(struct halite_disk *disk, const char *backing_digest,
                           struct disk_check_state *state, struct halite_error *err)
{
    const GPtrArray *layers = disk->layers;
    g_autofree char *known = g_strdup(backing_digest);
    unsigned depth = 1;

    if (halite_chain_find_stub(layers)) {
        progress_note(
            "disk %s is still being fetched, and will be checked only by its files' sizes "
            "and times",
            disk->target);
        return true;
    }
    while (!known && depth < layers->len && !(known = disk_data_cached_digest(layers, depth))) {
        depth++;
    }
    disk->digest = known ? digest_from_backing(layers, depth, known, state, err)
                         : read_all_data(layers, NULL, 0, &state->scrub, err);
    if (disk->digest) {
        return true;
    }
    if (!interrupt_check(err)) {
        return false;
    }
    progress_note("disk %s will be checked only by its files' sizes and times: %s", disk->target,
                  err->message);
    return true;
}

bool disk_data_digest(struct halite_disk *disk, struct halite_error *err)
{
    return disk_data_digest_with(disk, NULL, &(struct disk_check_state){ 0 }, err);
}

/* A layer that cannot be told about must not hide one that is known to have changed. */
static bool check_stamps(const GPtrArray *layers, enum stamp_match match, struct halite_error *err)
{
    bool are_same = true;

    FOR_EACH (const struct halite_layer, layer, layers) {
        if (layer->path && !stamp_check(layer, match, err)) {
            are_same = false;
            if (err->code != HALITE_UNSUPPORTED) {
                break;
            }
        }
    }
    return are_same;
}

/* The only layer whose stamp has changed, if there is one. */
static const char *find_changed_layer(const GPtrArray *layers)
{
    const char *changed = NULL;

    FOR_EACH (const struct halite_layer, layer, layers) {
        struct halite_error why;

        if (!stamp_check(layer, STAMP_EXACT, &why) && why.code == HALITE_CORRUPT) {
            if (changed) {
                return NULL;
            }
            changed = layer->path;
        }
    }
    return changed;
}

static bool check_digest(const GPtrArray *layers, const char *digest, struct halite_scrub *scrub,
                         struct halite_error *err)
{
    const struct halite_layer *top = layers->pdata[0];
    g_autofree char *now = read_all_data(layers, digest, 0, scrub, err);

    if (g_strcmp0(now, digest) == 0) {
        return true;
    }
    const char *changed = find_changed_layer(layers);

    /* As when a guest is running on a layer that something was committed to. */
    if (!now) {
        return changed && err->code == HALITE_IO &&
               halite_fail_prefix(err, "%s has been written since the checkpoint", changed);
    }
    return halite_fail(err, HALITE_CORRUPT,
                       "%s%s has been %s since the checkpoint, and the guest would read other "
                       "data; put back a copy from that time",
                       changed ?: top->path,
                       !changed && layers->len > 1 ? ", or an image beneath it," : "",
                       changed ? "written" : "written or damaged");
}

bool disk_data_seems_intact(const struct halite_disk *disk)
{
    const GPtrArray *layers = disk->layers;
    /* The cached digest is newer than the stamps, and may tell of damage that they do not show. */
    g_autofree char *cached = disk_data_cached_digest(layers, 0);

    if (halite_chain_find_stub(layers)) {
        return true;
    }
    if (cached) {
        return g_strcmp0(cached, disk->digest) == 0;
    }
    FOR_EACH (struct halite_layer, layer, layers) {
        g_autofree char *damage = get_attribute(layer->path, DAMAGE);

        if (damage) {
            return false;
        }
    }
    return check_stamps(layers, STAMP_EXACT, IGNORE_ERROR);
}

bool disk_data_is_small(const struct halite_disk *disk)
{
    return halite_scrub_count_parts(disk->layers, QUICK_BYTES) == HALITE_PART_COUNT;
}

/* Whether the next parts, if any, make it needless to read the rest. */
static bool partial_check_passes(const struct halite_disk *disk, enum disk_check how,
                                 struct halite_scrub *scrub)
{
    const GPtrArray *layers = disk->layers;
    unsigned count = how == CHECK_SCRUB ? parts_per_scrub(layers)
                                        : MIN(halite_scrub_count_parts(layers, QUICK_BYTES), 1U);
    struct halite_error ignored; /* The cause shows when all is read. */

    if (disk_data_is_small(disk)) {
        return false;
    }
    if (!count || !find_scrub(halite_chain_path(layers, 0), disk->digest, scrub)) {
        return true;
    }
    if (!halite_scrub_run(scrub, layers, count, &ignored)) {
        return false;
    }
    g_autofree char *text = halite_scrub_encode(scrub);

    set_attribute(halite_chain_path(layers, 0), SCRUB, text);
    return true;
}

bool disk_data_check_with(const struct halite_disk *disk, enum disk_check how,
                          struct disk_check_state *state, struct halite_error *err)
{
    const GPtrArray *layers = disk->layers;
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
    /* What lies beneath a stub is checked as it arrives. */
    if (how != CHECK_ALL && halite_chain_find_stub(layers)) {
        g_autoptr(GPtrArray) upper = g_ptr_array_new();

        for (guint i = 0; i + 2 < layers->len; i++) {
            g_ptr_array_add(upper, layers->pdata[i]);
        }
        return check_stamps(upper, STAMP_LENIENT, err);
    }
    if (!halite_chain_await(layers, err)) {
        return false;
    }
    /* A kind of digest from a later version is as good as none. */
    if (!halite_digest_parse(disk->digest, &parsed)) {
        return check_stamps(layers, STAMP_LENIENT, err);
    }
    bool is_intact = (how != CHECK_ALL && !state->is_suspect && disk_data_seems_intact(disk) &&
                      partial_check_passes(disk, how, &state->scrub)) ||
                     check_digest(layers, disk->digest, &state->scrub, err);

    if (is_intact || err->code != HALITE_CANCELLED) {
        state->is_suspect = !is_intact;
    }
    return is_intact;
}

bool disk_data_check(const struct halite_disk *disk, enum disk_check how, struct halite_error *err)
{
    struct disk_check_state state = { 0 };

    if (disk_data_check_with(disk, how, &state, err)) {
        return true;
    }
    /* No attribute could be set. A new time is the only other way to have it read again. */
    if (state.is_suspect && err->code == HALITE_CORRUPT && disk_data_seems_intact(disk)) {
        utimensat(AT_FDCWD, halite_disk_top(disk)->path, NULL, 0);
    }
    return false;
}
