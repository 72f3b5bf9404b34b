/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/write/hashes.h"

#include <errno.h>
#include <nettle/umac.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "halite/base/io.h"
#include "halite/base/util.h"

#define MAGIC "\x89HALHSH\n"

/* All bytes, so it has no padding. The hashes follow it. */
struct header {
    char magic[sizeof(MAGIC) - 1];
    struct halite_id image;
    struct halite_hash_key key;
    uint8_t checksum[8];
};

struct halite_hasher {
    struct umac128_ctx start;
};

void halite_hashes_clear(struct halite_hashes *hashes)
{
    free(hashes->items);
    *hashes = (struct halite_hashes){ 0 };
}

bool halite_hash_key_new(struct halite_hash_key *key, struct halite_error *err)
{
    return getrandom(key, sizeof(*key), 0) == sizeof(*key) ||
           halite_fail_errno(err, errno, "cannot get a random key for the hashes of the pages");
}

struct halite_hasher *halite_hasher_new(const struct halite_hash_key *key, struct halite_error *err)
{
    struct halite_hasher *hasher = halite_alloc(1, sizeof(*hasher), err);

    if (hasher) {
        umac128_set_key(&hasher->start, key->bytes);
    }
    return hasher;
}

/* Every page has the same nonce: these are compared, and never shown to those who choose pages. */
struct halite_hash halite_hasher_run(const struct halite_hasher *hasher, const uint8_t *page)
{
    struct umac128_ctx context = hasher->start;
    struct halite_hash hash;

    umac128_update(&context, HALITE_PAGE_BYTES, page);
    umac128_digest(&context, sizeof(hash.bytes), hash.bytes);
    return hash;
}

static struct header header_of(const struct halite_hashes *hashes)
{
    struct header header = { .image = hashes->image, .key = hashes->key };

    memcpy(header.magic, MAGIC, sizeof(header.magic));
    store_le64(header.checksum,
               XXH3_64bits_withSeed(hashes->items, hashes->count * sizeof(*hashes->items),
                                    XXH3_64bits(&header, offsetof(struct header, checksum))));
    return header;
}

bool halite_hashes_read(int fd, const uint8_t image_id[static HALITE_IMAGE_ID_BYTES],
                        struct halite_hashes *hashes)
{
    struct header header;
    struct stat status;

    if (fstat(fd, &status) < 0 || !S_ISREG(status.st_mode) ||
        !halite_read_at(fd, &header, sizeof(header), 0, IGNORE_ERROR) ||
        memcmp(&header.image, image_id, sizeof(header.image)) != 0) {
        return false;
    }
    uint64_t count = ((uint64_t)status.st_size - sizeof(header)) / sizeof(*hashes->items);

    *hashes = (struct halite_hashes){ header.image, header.key, NULL, (uint32_t)count };
    if (count > HALITE_MAX_PAGES ||
        !(hashes->items = halite_alloc(count, sizeof(*hashes->items), IGNORE_ERROR)) ||
        !halite_read_at(fd, hashes->items, count * sizeof(*hashes->items), sizeof(header),
                        IGNORE_ERROR)) {
        return false;
    }
    struct header expected = header_of(hashes);

    return memcmp(&header, &expected, sizeof(header)) == 0;
}

bool halite_hashes_write(int fd, const struct halite_hashes *hashes, struct halite_error *err)
{
    struct header header = header_of(hashes);

    if (ftruncate(fd, 0) < 0 || lseek(fd, 0, SEEK_SET) < 0) {
        return halite_fail_errno(err, errno, "cannot write the hashes of the pages");
    }
    return halite_write_all(fd, &header, sizeof(header), err) &&
           halite_write_all(fd, hashes->items, hashes->count * sizeof(*hashes->items), err);
}
