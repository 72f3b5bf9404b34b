/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/disk/scrub.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>

#include "halite/disk/layer-file.h"

#define FIRST_WORDS "halite-scrub 1 "

bool halite_scrub_is_of(const struct halite_scrub *scrub, const char *digest)
{
    g_autofree char *total = halite_sums_format(&scrub->sums);

    return g_strcmp0(total, digest) == 0;
}

/* A block device does not say how much of it is in use. */
static uint64_t stored_bytes(const char *path)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    uint64_t bytes;

    return ioctl(fd, BLKGETSIZE64, &bytes) == 0 ? bytes : halite_layer_size_bytes(path);
}

unsigned halite_scrub_count_parts(const GPtrArray *layers, uint64_t bytes)
{
    uint64_t total = 1;

    FOR_EACH (const struct halite_layer, layer, layers) {
        if (!layer->path || !layer->format || access(layer->path, R_OK) < 0) {
            return 0;
        }
        g_autofree char *data_file = halite_layer_data_file(layer->path, layer->format);

        total += stored_bytes(data_file ?: layer->path);
    }
    return MIN(HALITE_PART_COUNT, bytes * HALITE_PART_COUNT / total);
}

bool halite_scrub_run(struct halite_scrub *scrub, const GPtrArray *layers, unsigned count,
                      struct halite_error *err)
{
    struct halite_sums found;
    uint32_t parts = 0;

    for (unsigned i = 0; i < count; i++) {
        parts |= UINT32_C(1) << (scrub->next + i) % HALITE_PART_COUNT;
    }
    if (!halite_sums_read(layers, parts, &found, err)) {
        return false;
    }
    for (unsigned i = 0; i < HALITE_PART_COUNT; i++) {
        if (found.disk_bytes != scrub->sums.disk_bytes ||
            (parts >> i & 1 && found.parts[i] != scrub->sums.parts[i])) {
            return halite_fail(err, HALITE_CORRUPT,
                               "the disk's data has changed since it was last read");
        }
    }
    scrub->next = (scrub->next + count) % HALITE_PART_COUNT;
    return true;
}

char *halite_scrub_encode(const struct halite_scrub *scrub)
{
    GString *text = g_string_new(NULL);

    g_string_printf(text, FIRST_WORDS "%u\n", scrub->next);
    for (unsigned i = 0; i < HALITE_PART_COUNT; i++) {
        g_autofree char *line = halite_digest_format(
            &(struct halite_digest){ scrub->sums.disk_bytes, scrub->sums.parts[i] });

        g_string_append_printf(text, "%s\n", line);
    }
    return g_string_free(text, false);
}

struct halite_scrub halite_scrub_decode(const char *text)
{
    g_auto(GStrv) lines = g_strsplit(text ?: "", "\n", -1);
    struct halite_scrub scrub = { 0 }, none = { 0 };
    guint64 next;

    if (g_strv_length(lines) <= HALITE_PART_COUNT || !g_str_has_prefix(lines[0], FIRST_WORDS) ||
        !g_ascii_string_to_unsigned(lines[0] + strlen(FIRST_WORDS), 10, 0, HALITE_PART_COUNT - 1,
                                    &next, NULL)) {
        return none;
    }
    scrub.next = (unsigned)next;
    for (unsigned i = 0; i < HALITE_PART_COUNT; i++) {
        struct halite_digest part;

        if (!halite_digest_parse(lines[i + 1], &part)) {
            return none;
        }
        scrub.sums.disk_bytes = part.disk_bytes;
        scrub.sums.parts[i] = part.sum;
    }
    return scrub;
}
