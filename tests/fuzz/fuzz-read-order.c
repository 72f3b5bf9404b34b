/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The input is a read order, for a disk that has the chunks 0, 2 and 5, the last of them short.
 * Exactly the numbers of those lead to entries, and what is put from them reads back the same.
 */
#include "halite/base/bytes.h"
#include "halite/remote/read-order.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/golden-remote.h"

enum {
    ENTRY_BYTES = 56,
    WORD_BYTES = 8
};

static const uint64_t numbers[] = { 0, 2, 5 };

static const struct halite_chunk_map *make_map(struct halite_transfer *transfer)
{
    uint8_t bytes[ARRAY_COUNT(numbers) * ENTRY_BYTES] = { 0 };
    struct halite_error err;

    for (size_t i = 0; i < ARRAY_COUNT(numbers); i++) {
        store_le64(bytes + i * ENTRY_BYTES, numbers[i]);
    }
    struct halite_sent_disk disk = { golden_remote_add(transfer, bytes, sizeof(bytes)),
                                     { .disk_bytes = 5 * HALITE_CHUNK_BYTES + 512 } };

    return halite_chunk_map_open(transfer, &disk, &err);
}

static GArray *expect_entries(const uint8_t *data, size_t size)
{
    GArray *entries = g_array_new(false, false, sizeof(size_t));
    bool is_known = size >= WORD_BYTES && memcmp(data, "halord01", WORD_BYTES) == 0;

    for (size_t i = 1; is_known && i < size / WORD_BYTES && i <= HALITE_MAX_READ_ORDER; i++) {
        for (size_t entry = 0; entry < ARRAY_COUNT(numbers); entry++) {
            if (load_le64(data + i * WORD_BYTES) == numbers[entry]) {
                g_array_append_val(entries, entry);
            }
        }
    }
    return entries;
}

static bool are_equal(const GArray *a, const GArray *b)
{
    return a->len == b->len && (!a->len || !memcmp(a->data, b->data, a->len * sizeof(size_t)));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct halite_chunk_map *map;
    struct halite_transfer *transfer = golden_remote_reset();
    struct halite_manifest manifest = { .uuid = (char *)"uuid" };
    struct halite_part part = { .name = (char *)"vda" };
    struct halite_ordered_disk disk = { transfer, &manifest, &part,
                                        map = map ?: make_map(transfer) };
    uint8_t hash[HALITE_HASH_BYTES];
    struct halite_error err;

    halite_read_order_hash(&manifest, &part, hash);
    g_autofree char *key = halite_key_of(transfer, HALITE_READ_ORDERS, hash);

    require(map && halite_remote_put_bytes(transfer->remote, key, data, size, &err));
    g_autoptr(GArray) expected = expect_entries(data, size), entries = halite_read_order_get(&disk);

    require(are_equal(entries, expected));
    halite_read_order_put(&disk, entries);
    g_autoptr(GArray) again = halite_read_order_get(&disk);

    require(are_equal(again, expected));
    return 0;
}
