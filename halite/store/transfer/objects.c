/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/store/transfer/objects.h"

#include <errno.h>
#include <nettle/base16.h>
#include <nettle/sha2.h>
#include <sys/stat.h>
#include <zstd.h>

#include "halite/base/io.h"

#define OBJECTS "objects"
#define CHUNKS "chunks"
#define PIECE_BYTES (4 * MIB)
#define MAX_PACKED_BYTES ZSTD_COMPRESSBOUND(HALITE_CHUNK_BYTES)

enum {
    HEX_DIGITS = 2 * HALITE_HASH_BYTES,
    ZSTD_LEVEL = 1
};

void halite_hash(const void *bytes, size_t length, uint8_t hash[HALITE_HASH_BYTES])
{
    struct sha256_ctx context;

    sha256_init(&context);
    sha256_update(&context, length, bytes);
    sha256_digest(&context, HALITE_HASH_BYTES, hash);
}

char *halite_hash_format(const uint8_t hash[HALITE_HASH_BYTES])
{
    char *text = g_malloc0(HEX_DIGITS + 1);

    base16_encode_update(text, HALITE_HASH_BYTES, hash);
    return text;
}

bool halite_hash_parse(const char *text, uint8_t hash[HALITE_HASH_BYTES])
{
    struct base16_decode_ctx context;
    size_t length;

    base16_decode_init(&context);
    return text && strlen(text) == HEX_DIGITS &&
           base16_decode_update(&context, &length, hash, HEX_DIGITS, text) &&
           length == HALITE_HASH_BYTES;
}

static char *key_of(const char *folder, const uint8_t *hash)
{
    g_autofree char *hex = halite_hash_format(hash);

    return g_strdup_printf("%s/%.2s/%s", folder, hex, hex);
}

static bool fail_damaged(const struct halite_transfer *transfer, const char *key, const char *how,
                         struct halite_error *err)
{
    return halite_fail(err, HALITE_CORRUPT,
                       "%s/%s is %s; copy it again, or push the checkpoint again with --force",
                       transfer->remote->url, key, how);
}

static bool fail_to_get(const struct halite_transfer *transfer, const char *key,
                        struct halite_error *err)
{
    return err->os_errno == ENOENT && fail_damaged(transfer, key, "missing", err);
}

/* 0 if it is not there. Where asking fails, so will putting, which reports why. */
static uint64_t stored_bytes(struct halite_transfer *transfer, const char *key)
{
    struct halite_error ignored;
    uint64_t bytes;

    return !transfer->resends && transfer->remote->has(transfer->remote, key, &bytes, &ignored)
               ? bytes
               : 0;
}

bool halite_object_is_there(struct halite_transfer *transfer, const struct halite_object *object)
{
    g_autofree char *key = key_of(OBJECTS, object->hash);

    return object->bytes && stored_bytes(transfer, key) == object->bytes;
}

static bool put_bytes(struct halite_transfer *transfer, const char *folder, const uint8_t *hash,
                      const void *bytes, size_t length, struct halite_error *err)
{
    g_autofree char *key = key_of(folder, hash);

    transfer->sent_bytes += length;
    return halite_remote_put_bytes(transfer->remote, key, bytes, length, err);
}

bool halite_object_send(struct halite_transfer *transfer, const void *bytes, size_t length,
                        struct halite_object *object, struct halite_error *err)
{
    halite_hash(bytes, length, object->hash);
    object->bytes = length;
    return halite_object_is_there(transfer, object) ||
           put_bytes(transfer, OBJECTS, object->hash, bytes, length, err);
}

struct file_body {
    struct halite_transfer *transfer;
    const char *stage;
    int fd;
    uint64_t start, bytes;
};

static bool read_file(void *opaque, void *buffer, size_t length, uint64_t offset,
                      struct halite_error *err)
{
    const struct file_body *file = opaque;

    return file->transfer->step(file->stage, offset, file->bytes, err) &&
           halite_read_at(file->fd, buffer, length, file->start + offset, err);
}

static bool hash_file(struct file_body *file, uint8_t *hash, struct halite_error *err)
{
    g_autofree uint8_t *buffer = g_malloc(PIECE_BYTES);
    struct sha256_ctx context;

    sha256_init(&context);
    for (uint64_t at = 0; at < file->bytes; at += PIECE_BYTES) {
        size_t length = MIN(file->bytes - at, PIECE_BYTES);

        if (!read_file(file, buffer, length, at, err)) {
            return false;
        }
        sha256_update(&context, length, buffer);
    }
    sha256_digest(&context, HALITE_HASH_BYTES, hash);
    return true;
}

bool halite_object_send_file(struct halite_transfer *transfer, int fd, uint64_t offset,
                             struct halite_object *object, struct halite_error *err)
{
    struct stat status;

    if (fstat(fd, &status) < 0) {
        return halite_fail_errno(err, errno, "cannot read");
    }
    object->bytes = (uint64_t)status.st_size - MIN(offset, (uint64_t)status.st_size);
    struct file_body file = { transfer, "Hashing", fd, offset, object->bytes };
    struct halite_body body = { object->bytes, read_file, &file };

    if (!hash_file(&file, object->hash, err)) {
        return false;
    }
    if (halite_object_is_there(transfer, object)) {
        return true;
    }
    g_autofree char *key = key_of(OBJECTS, object->hash);

    file.stage = "Sending";
    transfer->sent_bytes += object->bytes;
    return transfer->remote->put(transfer->remote, key, &body, err);
}

/* Into `memory`, which it allocates, or else to `fd`. */
static bool fetch(struct halite_transfer *transfer, const struct halite_object *object,
                  char **memory, int fd, struct halite_error *err)
{
    struct halite_remote *remote = transfer->remote;
    g_autofree char *key = key_of(OBJECTS, object->hash);
    uint8_t hash[HALITE_HASH_BYTES];
    struct sha256_ctx context;
    uint64_t bytes;

    if (!remote->has(remote, key, &bytes, err)) {
        return fail_to_get(transfer, key, err);
    }
    if (bytes != object->bytes) {
        return fail_damaged(transfer, key, "of the wrong size", err);
    }
    g_autofree char *buffer = halite_alloc(memory ? bytes + 1 : PIECE_BYTES, 1, err);

    if (!buffer) {
        return false;
    }
    sha256_init(&context);
    for (uint64_t at = 0; at < bytes; at += PIECE_BYTES) {
        char *piece = buffer + (memory ? at : 0);
        size_t length;

        if (!remote->get(remote, key, piece, MIN(bytes - at, PIECE_BYTES), at, &length, err) ||
            (!memory && (!transfer->step("Fetching", at, bytes, err) ||
                         !halite_write_all(fd, piece, length, err)))) {
            return false;
        }
        sha256_update(&context, length, (const uint8_t *)piece);
        transfer->fetched_bytes += length;
    }
    sha256_digest(&context, sizeof(hash), hash);
    if (memcmp(hash, object->hash, sizeof(hash)) != 0) {
        return fail_damaged(transfer, key, "damaged", err);
    }
    if (memory) {
        *memory = g_steal_pointer(&buffer);
    }
    return true;
}

char *halite_object_fetch(struct halite_transfer *transfer, const struct halite_object *object,
                          uint64_t max_bytes, struct halite_error *err)
{
    g_autofree char *key = key_of(OBJECTS, object->hash);
    char *memory = NULL;

    if (object->bytes > max_bytes) {
        fail_damaged(transfer, key, "too large for what it holds", err);
    } else {
        fetch(transfer, object, &memory, -1, err);
    }
    return memory;
}

bool halite_object_fetch_file(struct halite_transfer *transfer, const struct halite_object *object,
                              int fd, struct halite_error *err)
{
    return fetch(transfer, object, NULL, fd, err);
}

bool halite_chunk_is_there(struct halite_transfer *transfer, const uint8_t *hash)
{
    g_autofree char *key = key_of(CHUNKS, hash);

    return stored_bytes(transfer, key);
}

bool halite_chunk_send(struct halite_transfer *transfer, const uint8_t *chunk,
                       uint8_t hash[HALITE_HASH_BYTES], struct halite_error *err)
{
    halite_hash(chunk, HALITE_CHUNK_BYTES, hash);
    if (halite_chunk_is_there(transfer, hash)) {
        return true;
    }
    g_autofree uint8_t *packed = g_malloc(MAX_PACKED_BYTES);
    size_t length = ZSTD_compress(packed, MAX_PACKED_BYTES, chunk, HALITE_CHUNK_BYTES, ZSTD_LEVEL);

    if (ZSTD_isError(length)) {
        return halite_fail(err, HALITE_IO, "cannot compress: %s", ZSTD_getErrorName(length));
    }
    return put_bytes(transfer, CHUNKS, hash, packed, length, err);
}

bool halite_chunk_fetch(struct halite_transfer *transfer, const uint8_t *hash, uint8_t *chunk,
                        struct halite_error *err)
{
    g_autofree char *key = key_of(CHUNKS, hash);
    g_autofree uint8_t *packed = g_malloc(MAX_PACKED_BYTES);
    uint8_t found[HALITE_HASH_BYTES];
    size_t length;

    if (!transfer->remote->get(transfer->remote, key, packed, MAX_PACKED_BYTES, 0, &length, err)) {
        return fail_to_get(transfer, key, err);
    }
    transfer->fetched_bytes += length;
    if (ZSTD_decompress(chunk, HALITE_CHUNK_BYTES, packed, length) != HALITE_CHUNK_BYTES) {
        return fail_damaged(transfer, key, "damaged", err);
    }
    halite_hash(chunk, HALITE_CHUNK_BYTES, found);
    return memcmp(found, hash, sizeof(found)) == 0 || fail_damaged(transfer, key, "damaged", err);
}
