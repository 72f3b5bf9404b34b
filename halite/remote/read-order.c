/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/read-order.h"

#include "halite/base/bytes.h"

#define MAGIC "halord01"

enum {
    WORD_BYTES = 8,
    MAX_BYTES = (1 + HALITE_MAX_READ_ORDER) * WORD_BYTES
};

void halite_read_order_hash(const struct halite_manifest *manifest, const struct halite_part *disk,
                            uint8_t hash[HALITE_HASH_BYTES])
{
    g_autofree char *name = g_strconcat(manifest->uuid, "/", disk->name, NULL);

    halite_hash(name, strlen(name), hash);
}

static char *key_of_order(const struct halite_ordered_disk *disk)
{
    uint8_t hash[HALITE_HASH_BYTES];

    halite_read_order_hash(disk->manifest, disk->part, hash);
    return halite_key_of(disk->transfer, HALITE_READ_ORDERS, hash);
}

static void add_entry(GArray *entries, const struct halite_chunk_map *map, uint64_t number)
{
    /* A number that wraps here finds a chunk with another. */
    size_t entry = halite_chunk_map_seek(map, number * HALITE_CHUNK_BYTES);
    struct halite_disk_range range = halite_chunk_map_range(map, entry);

    if (range.start < range.end && range.start / HALITE_CHUNK_BYTES == number) {
        g_array_append_val(entries, entry);
    }
}

GArray *halite_read_order_get(const struct halite_ordered_disk *disk)
{
    struct halite_remote *remote = disk->transfer->remote;
    g_autofree char *key = key_of_order(disk);
    GArray *entries = g_array_new(false, false, sizeof(size_t));
    uint8_t bytes[MAX_BYTES] = { 0 };
    size_t length;

    if (remote->get(remote, key, bytes, MAX_BYTES, 0, &length, IGNORE_ERROR) &&
        memcmp(bytes, MAGIC, WORD_BYTES) == 0) {
        for (size_t i = 1; i < length / WORD_BYTES; i++) {
            add_entry(entries, disk->map, load_le64(bytes + i * WORD_BYTES));
        }
    }
    return entries;
}

void halite_read_order_put(const struct halite_ordered_disk *disk, const GArray *entries)
{
    g_autofree char *key = key_of_order(disk);
    size_t count = MIN(entries->len, HALITE_MAX_READ_ORDER);
    uint8_t bytes[MAX_BYTES] = MAGIC;

    for (size_t i = 0; i < count; i++) {
        uint64_t start = halite_chunk_map_range(disk->map, g_array_index(entries, size_t, i)).start;

        store_le64(bytes + (i + 1) * WORD_BYTES, start / HALITE_CHUNK_BYTES);
    }
    halite_remote_put_bytes(disk->transfer->remote, key, bytes, (count + 1) * WORD_BYTES,
                            IGNORE_ERROR);
}
