/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The input is a disk's size, then its map. The digest is made to fit, as a forger would. A map
 * that is accepted lists chunks of the disk, each once and in order; those are then fetched.
 */
#include "halite/base/bytes.h"
#include "halite/remote/chunks.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/golden-remote.h"

enum {
    AT_HASH = 8,
    AT_TERMS = AT_HASH + HALITE_HASH_BYTES,
    ENTRY_BYTES = AT_TERMS + 16
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct halite_transfer *transfer = golden_remote_reset();
    struct halite_error err;

    /* A manifest has no larger one. */
    if (size < sizeof(uint64_t) || load_le64(data) > HALITE_MAX_DISK_BYTES) {
        return 0;
    }
    const uint8_t *map = data + sizeof(uint64_t);
    struct halite_sent_disk disk = { golden_remote_add(transfer, map, size - sizeof(uint64_t)),
                                     { .disk_bytes = load_le64(data) } };
    size_t count = disk.map.bytes / ENTRY_BYTES;

    for (size_t i = 0; i < count; i++) {
        const uint8_t *terms = map + i * ENTRY_BYTES + AT_TERMS;

        disk.digest.sum += (unsigned __int128)load_le64(terms + 8) << 64 | load_le64(terms);
    }
    g_autoptr(GArray) hashes = halite_disk_list_chunks(transfer, &disk, &err);

    if (!hashes) {
        return 0;
    }
    require(disk.map.bytes % ENTRY_BYTES == 0 && hashes->len == count);
    for (size_t i = 0; i < count; i++) {
        const uint8_t *entry = map + i * ENTRY_BYTES;

        require(load_le64(entry) < DIV_UP(disk.digest.disk_bytes, HALITE_CHUNK_BYTES));
        require(!i || load_le64(entry - ENTRY_BYTES) < load_le64(entry));
        require(!memcmp(hashes->data + i * HALITE_HASH_BYTES, entry + AT_HASH, HALITE_HASH_BYTES));
    }
    halite_disk_verify(transfer, &disk, &err);
    return 0;
}
