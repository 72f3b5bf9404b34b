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

static char *key_of_order(const struct halite_transfer *transfer,
                          const struct halite_manifest *manifest, const struct halite_part *disk)
{
    uint8_t hash[HALITE_HASH_BYTES];

    halite_read_order_hash(manifest, disk, hash);
    return halite_key_of(transfer, HALITE_READ_ORDERS, hash);
}

GArray *halite_read_order_get(struct halite_transfer *transfer,
                              const struct halite_manifest *manifest,
                              const struct halite_part *disk)
{
    g_autofree char *key = key_of_order(transfer, manifest, disk);
    GArray *numbers = g_array_new(false, false, sizeof(uint64_t));
    uint8_t bytes[MAX_BYTES] = { 0 };
    size_t length;

    if (transfer->remote->get(transfer->remote, key, bytes, MAX_BYTES, 0, &length, IGNORE_ERROR) &&
        memcmp(bytes, MAGIC, WORD_BYTES) == 0) {
        for (size_t i = 1; i < length / WORD_BYTES; i++) {
            g_array_append_vals(numbers, &(uint64_t){ load_le64(bytes + i * WORD_BYTES) }, 1);
        }
    }
    return numbers;
}

void halite_read_order_put(struct halite_transfer *transfer, const struct halite_manifest *manifest,
                           const struct halite_part *disk, const GArray *numbers)
{
    g_autofree char *key = key_of_order(transfer, manifest, disk);
    size_t count = MIN(numbers->len, HALITE_MAX_READ_ORDER);
    uint8_t bytes[MAX_BYTES] = MAGIC;

    for (size_t i = 0; i < count; i++) {
        store_le64(bytes + (i + 1) * WORD_BYTES, g_array_index(numbers, uint64_t, i));
    }
    halite_remote_put_bytes(transfer->remote, key, bytes, (count + 1) * WORD_BYTES, IGNORE_ERROR);
}
