/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A digest that has been worked out is noted in an extended attribute of the top layer, after a
 * hash of the chain's stamps. So the note goes with the file, and lapses when any layer is written.
 * Where there are no such attributes, more is read.
 */
#include "halite/cli/domain/disk-data.h"

#include <sys/xattr.h>

#include "halite/cli/domain/interrupt.h"
#include "halite/cli/domain/stamp.h"
#include "halite/cli/image/progress-bar.h"
#include "halite/store/disk/digest.h"

#define NOTE "user.halite.digest"

bool show_step(const char *stage, uint64_t done_bytes, uint64_t total_bytes,
               struct halite_error *err)
{
    if (stage) {
        progress_bar_draw(stage, done_bytes, total_bytes);
    }
    return interrupt_check(err);
}

void disk_data_add_backing(struct halite_disk *disk, xmlNode *element)
{
    while ((element = xml_find(element, "backingStore[source]"))) {
        g_autofree char *path = xml_text(element, "source/@file | source/@dev");
        g_autofree char *format = xml_text(element, "self::*[not(source/slices)]/format/@type");

        halite_disk_add_layer(disk, path, format, NULL);
    }
}

/* What a note on layer `first` must start with, or NULL if no stamp would show a write. */
static char *note_prefix(const GPtrArray *layers, unsigned first)
{
    g_autoptr(GString) stamps = g_string_new(NULL);

    for (guint i = first; i < layers->len; i++) {
        const struct halite_layer *layer = layers->pdata[i];
        g_autofree char *stamp = layer->path && layer->format ? stamp_of(layer->path) : NULL;

        if (!stamp || !stamp_is_telling(stamp)) {
            return NULL;
        }
        g_string_append_printf(stamps, "%s %s\n", layer->format, stamp);
    }
    return g_compute_checksum_for_string(G_CHECKSUM_SHA256, stamps->str, -1);
}

char *disk_data_recall(const GPtrArray *layers, unsigned first)
{
    const struct halite_layer *layer = layers->pdata[first];
    char note[256] = "";

    if (!layer->path || getxattr(layer->path, NOTE, note, sizeof(note) - 1) < 0) {
        return NULL;
    }
    g_autofree char *prefix = note_prefix(layers, first);

    return prefix && g_str_has_prefix(note, prefix) ? g_strdup(note + strlen(prefix)) : NULL;
}

static char *read_and_note(const GPtrArray *layers, unsigned depth, const char *known,
                           struct halite_error *err)
{
    const struct halite_layer *top = layers->pdata[0];
    g_autofree char *prefix = note_prefix(layers, 0);
    char *digest = halite_digest_of(layers, depth, known, show_step, err);

    progress_bar_clear();
    if (digest && prefix) {
        g_autofree char *note = g_strconcat(prefix, digest, NULL);

        setxattr(top->path, NOTE, note, strlen(note), 0);
    }
    return digest;
}

bool disk_data_digest(const GPtrArray *layers, const char *backing_digest, char **digest,
                      struct halite_error *err)
{
    g_autofree char *known = g_strdup(backing_digest);
    unsigned depth = 1;

    while (!known && depth < layers->len && !(known = disk_data_recall(layers, depth))) {
        depth++;
    }
    if ((*digest = read_and_note(layers, depth, known, err))) {
        return true;
    }
    if (!interrupt_check(err)) {
        return false;
    }
    say_note("this disk will be checked only by its files' sizes and times: %s", err->message);
    return true;
}

/* A layer that cannot be told about must not hide one that is known to have changed. */
static bool check_stamps(const GPtrArray *layers, bool allows_rounding, struct halite_error *err)
{
    bool are_same = true;

    for (guint i = 0; i < layers->len; i++) {
        const struct halite_layer *layer = layers->pdata[i];

        if (layer->path && !(allows_rounding && stamp_is_rounded(layer->path, layer->stamp)) &&
            !stamp_check(layer->path, layer->stamp, false, err)) {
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

        if (!stamp_check(layer->path, layer->stamp, false, &why) && why.code == HALITE_CORRUPT) {
            if (culprit) {
                return NULL;
            }
            culprit = layer->path;
        }
    }
    return culprit;
}

static bool check_digest(const GPtrArray *layers, const char *digest, struct halite_error *err)
{
    const struct halite_layer *top = layers->pdata[0];
    g_autofree char *now = read_and_note(layers, 0, NULL, err);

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

bool disk_data_check(const GPtrArray *layers, const char *digest, enum disk_check how,
                     struct halite_error *err)
{
    struct halite_digest parsed;

    for (guint i = 0; i < (how == CHECK_PRESENT ? 1 : layers->len); i++) {
        const struct halite_layer *layer = layers->pdata[i];

        if (layer->path && !stamp_check(layer->path, layer->stamp, true, err)) {
            return false;
        }
    }
    if (how == CHECK_PRESENT) {
        return true;
    }
    /* A kind of digest from a later version is as good as none. */
    if (!halite_digest_parse(digest, &parsed)) {
        return check_stamps(layers, true, err);
    }
    /* A note is newer than the stamps, and may tell of damage that they do not show. */
    g_autofree char *noted = disk_data_recall(layers, 0);

    return (how == CHECK_QUICK &&
            (noted ? g_str_equal(noted, digest) : check_stamps(layers, false, err))) ||
           check_digest(layers, digest, err);
}

bool disk_data_check_all(const struct halite_checkpoint *checkpoint, enum disk_check how,
                         struct halite_error *err)
{
    struct halite_error doubt = { .code = HALITE_OK };

    for (guint i = 0; i < checkpoint->disks->len; i++) {
        const struct halite_disk *disk = checkpoint->disks->pdata[i];

        if (!disk_data_check(disk->layers, disk->digest, how, err)) {
            if (err->code != HALITE_UNSUPPORTED) {
                return false;
            }
            doubt = *err;
        }
    }
    *err = doubt;
    return doubt.code == HALITE_OK;
}
