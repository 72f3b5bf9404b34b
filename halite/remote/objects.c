/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/objects.h"

#include <errno.h>
#include <nettle/sha2.h>
#include <sodium.h>
#include <sys/stat.h>
#include <zstd.h>

#include "halite/base/io.h"
#include "halite/job/parallel-for.h"
#include "halite/remote/damage.h"

#define RANGE_BYTES (4 * MIB)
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

bool halite_hash_matches(const void *bytes, size_t length, const uint8_t hash[HALITE_HASH_BYTES])
{
    uint8_t found[HALITE_HASH_BYTES];

    halite_hash(bytes, length, found);
    return memcmp(found, hash, sizeof(found)) == 0;
}

char *halite_hash_format(const uint8_t hash[HALITE_HASH_BYTES])
{
    return sodium_bin2hex(g_malloc(HEX_DIGITS + 1), HEX_DIGITS + 1, hash, HALITE_HASH_BYTES);
}

bool halite_hash_parse(const char *text, uint8_t hash[HALITE_HASH_BYTES])
{
    return text && strlen(text) == HEX_DIGITS &&
           sodium_hex2bin(hash, HALITE_HASH_BYTES, text, HEX_DIGITS, NULL, NULL, NULL) == 0;
}

bool halite_object_equal(const struct halite_object *a, const struct halite_object *b)
{
    return a->bytes == b->bytes && memcmp(a->hash, b->hash, sizeof(a->hash)) == 0;
}

bool halite_transfer_step(struct halite_transfer *transfer, const char *stage, uint64_t done_bytes,
                          uint64_t total_bytes, struct halite_error *err)
{
    return transfer->is_abandoned
               ? halite_fail(err, HALITE_CANCELLED, "another part of the push has failed")
               : progress_step(stage, done_bytes, total_bytes, err);
}

char *halite_key_of(const struct halite_transfer *transfer, const char *folder, const uint8_t *hash)
{
    uint8_t named[HALITE_HASH_BYTES];

    memcpy(named, hash, sizeof(named));
    if (transfer->remote->hash_name) {
        transfer->remote->hash_name(transfer->remote, named);
    }
    g_autofree char *hex = halite_hash_format(named);

    return g_strdup_printf("%s/%.2s/%s", folder, hex, hex);
}

static bool fail_damaged(const struct halite_transfer *transfer, const char *key, const char *how,
                         struct halite_error *err)
{
    return halite_fail(err, HALITE_CORRUPT,
                       "%s/%s is %s; copy it again, or push the checkpoint again with --force",
                       transfer->remote->url, key, how);
}

/* A push sees for itself what is missing, and reads what is small. */
static void note_damage(const struct halite_transfer *transfer, const char *key, uint64_t bytes)
{
    if (transfer->reuse) {
        halite_reuse_mark_damaged(transfer->reuse, key);
    }
    if (transfer->notes_damage && bytes > HALITE_SMALL_BYTES) {
        halite_damage_note(transfer->remote, key);
    }
}

bool halite_object_fail_damaged(const struct halite_transfer *transfer,
                                const struct halite_object *object, struct halite_error *err)
{
    g_autofree char *key = halite_key_of(transfer, HALITE_OBJECTS, object->hash);

    note_damage(transfer, key, object->bytes);
    return fail_damaged(transfer, key, "damaged", err);
}

static bool fail_to_get(const struct halite_transfer *transfer, const char *key, uint64_t bytes,
                        struct halite_error *err)
{
    if (err->code == HALITE_CORRUPT || err->os_errno == EIO) {
        note_damage(transfer, key, bytes);
    }
    return err->os_errno == ENOENT && fail_damaged(transfer, key, "missing", err);
}

struct candidate {
    struct halite_transfer *transfer;
    struct halite_object object;
    bool is_chunk;
};

static bool is_intact(void *opaque)
{
    const struct candidate *c = opaque;
    g_autofree uint8_t *chunk = c->is_chunk ? g_malloc(HALITE_CHUNK_BYTES) : NULL;

    return chunk ? halite_chunk_fetch(c->transfer, c->object.hash, chunk, IGNORE_ERROR)
                 : halite_object_fetch_file(c->transfer, &c->object, -1, IGNORE_ERROR);
}

static bool is_there(struct candidate *c)
{
    g_autofree char *key =
        halite_key_of(c->transfer, c->is_chunk ? HALITE_CHUNKS : HALITE_OBJECTS, c->object.hash);
    struct halite_reusable value = { key, c->object.bytes, c->is_chunk, is_intact, c };

    return !c->transfer->resends && halite_reuse_allows(c->transfer->reuse, &value);
}

bool halite_object_is_there(struct halite_transfer *transfer, const struct halite_object *object)
{
    return object->bytes && is_there(&(struct candidate){ transfer, *object, false });
}

/* A chunk's content shows that it is ours, so the journal need not name it. */
static bool put(struct halite_transfer *transfer, const char *folder, const uint8_t *hash,
                const struct halite_body *body, struct halite_error *err)
{
    g_autofree char *key = halite_key_of(transfer, folder, hash);

    if (!halite_journal_add(transfer->journal, g_str_equal(folder, HALITE_CHUNKS) ? NULL : key,
                            err) ||
        !transfer->remote->put(transfer->remote, key, body, err)) {
        return false;
    }
    transfer->sent_bytes +=
        body->bytes - MIN(body->resumed_bytes ? *body->resumed_bytes : 0, body->bytes);
    halite_reuse_mark_sent(transfer->reuse, key);
    return true;
}

bool halite_object_send(struct halite_transfer *transfer, const void *bytes, size_t length,
                        struct halite_object *object, struct halite_error *err)
{
    struct halite_body body = halite_body_of(bytes, length);

    halite_hash(bytes, length, object->hash);
    object->bytes = length;
    return halite_object_is_there(transfer, object) ||
           put(transfer, HALITE_OBJECTS, object->hash, &body, err);
}

struct file_body {
    struct halite_transfer *transfer;
    const char *stage;
    int fd;
    uint64_t start, bytes;
    _Atomic uint64_t read_bytes; /* In this stage. */
};

static bool read_file(void *opaque, void *buffer, size_t length, uint64_t offset,
                      struct halite_error *err)
{
    struct file_body *file = opaque;
    uint64_t done_bytes = atomic_fetch_add(&file->read_bytes, length) + length;

    return halite_transfer_step(file->transfer, file->stage, done_bytes, file->bytes, err) &&
           halite_read_at(file->fd, buffer, length, file->start + offset, err);
}

static bool hash_file(struct file_body *file, uint8_t *hash, struct halite_error *err)
{
    g_autofree uint8_t *buffer = g_malloc(RANGE_BYTES);
    struct sha256_ctx context;

    sha256_init(&context);
    for (uint64_t at = 0; at < file->bytes; at += RANGE_BYTES) {
        size_t length = MIN(file->bytes - at, RANGE_BYTES);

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
    struct file_body file = { transfer, "Hashing", fd, offset, object->bytes, 0 };
    _Atomic uint64_t resumed_bytes = 0;
    struct halite_body body = { object->bytes, read_file, &file, &resumed_bytes };

    if (!hash_file(&file, object->hash, err)) {
        return false;
    }
    if (halite_object_is_there(transfer, object)) {
        return true;
    }
    file.stage = "Sending";
    file.read_bytes = 0;
    return put(transfer, HALITE_OBJECTS, object->hash, &body, err);
}

/* `buffer` has `room`, and what the remote gives beyond `length` shows that the object is longer.
 */
static bool get_range(struct halite_transfer *transfer, const struct halite_object *object,
                      void *buffer, size_t length, size_t room, uint64_t offset,
                      struct halite_error *err)
{
    g_autofree char *key = halite_key_of(transfer, HALITE_OBJECTS, object->hash);
    size_t done;

    if (!transfer->remote->get(transfer->remote, key, buffer, room, offset, &done, err)) {
        return fail_to_get(transfer, key, object->bytes, err);
    }
    transfer->fetched_bytes += done;
    return done == length || fail_damaged(transfer, key, "of the wrong size", err);
}

bool halite_object_fetch_range(struct halite_transfer *transfer, const struct halite_object *object,
                               void *buffer, size_t length, uint64_t offset,
                               struct halite_error *err)
{
    return get_range(transfer, object, buffer, length, length, offset, err);
}

/* Ranges arrive in any order, and are taken in turn. */
struct download {
    struct halite_transfer *transfer;
    const struct halite_object *object;
    GString *memory; /* Or NULL. */
    int fd;          /* Or -1. */

    GMutex lock; /* For the rest, and for writing to those. */
    GCond turned;
    uint64_t turn;
    bool has_failed;
    struct sha256_ctx context;
};

static bool take_range(struct download *d, const uint8_t *bytes, size_t length,
                       struct halite_error *err)
{
    sha256_update(&d->context, length, bytes);
    if (d->memory) {
        g_string_append_len(d->memory, (const char *)bytes, (gssize)length);
        return true;
    }
    return halite_transfer_step(d->transfer, "Fetching", d->turn * RANGE_BYTES, d->object->bytes,
                                err) &&
           (d->fd < 0 || halite_write_all(d->fd, bytes, length, err));
}

static bool download_range(void *opaque, uint64_t index, struct halite_error *err)
{
    struct download *d = opaque;
    uint64_t left = d->object->bytes - index * RANGE_BYTES;
    size_t length = MIN(left, RANGE_BYTES), room = length + (length == left);
    g_autofree uint8_t *bytes = g_malloc(room);
    bool is_good = get_range(d->transfer, d->object, bytes, length, room, index * RANGE_BYTES, err);
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&d->lock);

    while (is_good && d->turn != index && !d->has_failed) {
        g_cond_wait(&d->turned, &d->lock);
    }
    is_good = is_good && (d->has_failed || take_range(d, bytes, length, err));
    d->has_failed |= !is_good;
    d->turn++;
    g_cond_broadcast(&d->turned);
    return is_good;
}

static bool fetch(struct halite_transfer *transfer, const struct halite_object *object,
                  GString *memory, int fd, struct halite_error *err)
{
    struct download d = { transfer, object, memory, .fd = fd };
    uint8_t hash[HALITE_HASH_BYTES];

    sha256_init(&d.context);
    if (!halite_parallel_for(transfer->remote->width, MAX(DIV_UP(object->bytes, RANGE_BYTES), 1),
                             download_range, &d, err)) {
        return false;
    }
    sha256_digest(&d.context, sizeof(hash), hash);
    return memcmp(hash, object->hash, sizeof(hash)) == 0 ||
           halite_object_fail_damaged(transfer, object, err);
}

char *halite_object_fetch(struct halite_transfer *transfer, const struct halite_object *object,
                          uint64_t max_bytes, struct halite_error *err)
{
    g_autofree char *key = halite_key_of(transfer, HALITE_OBJECTS, object->hash);
    GString *memory = g_string_new(NULL);
    bool is_fetched = object->bytes > max_bytes
                          ? fail_damaged(transfer, key, "too large for what it holds", err)
                          : fetch(transfer, object, memory, -1, err);

    return g_string_free(memory, !is_fetched);
}

bool halite_object_fetch_file(struct halite_transfer *transfer, const struct halite_object *object,
                              int fd, struct halite_error *err)
{
    return fetch(transfer, object, NULL, fd, err);
}

bool halite_chunk_is_there(struct halite_transfer *transfer, const uint8_t *hash)
{
    struct candidate candidate = { transfer, { .bytes = HALITE_CHUNK_BYTES }, true };

    memcpy(candidate.object.hash, hash, HALITE_HASH_BYTES);
    return is_there(&candidate);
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
    struct halite_body body = halite_body_of(packed, length);

    return put(transfer, HALITE_CHUNKS, hash, &body, err);
}

/* Fails with HALITE_CORRUPT unless the value is the chunk that belongs under that key. */
static bool get_chunk(struct halite_transfer *transfer, const char *key, uint8_t *chunk,
                      struct halite_error *err)
{
    g_autofree uint8_t *packed = g_malloc(MAX_PACKED_BYTES);
    uint8_t hash[HALITE_HASH_BYTES];
    size_t length;

    if (!transfer->remote->get(transfer->remote, key, packed, MAX_PACKED_BYTES, 0, &length, err)) {
        return false;
    }
    transfer->fetched_bytes += length;
    if (ZSTD_decompress(chunk, HALITE_CHUNK_BYTES, packed, length) != HALITE_CHUNK_BYTES) {
        return fail_damaged(transfer, key, "damaged", err);
    }
    halite_hash(chunk, HALITE_CHUNK_BYTES, hash);
    g_autofree char *own_key = halite_key_of(transfer, HALITE_CHUNKS, hash);

    return g_str_equal(own_key, key) || fail_damaged(transfer, key, "damaged", err);
}

bool halite_chunk_fetch(struct halite_transfer *transfer, const uint8_t *hash, uint8_t *chunk,
                        struct halite_error *err)
{
    g_autofree char *key = halite_key_of(transfer, HALITE_CHUNKS, hash);

    return get_chunk(transfer, key, chunk, err) ||
           fail_to_get(transfer, key, HALITE_CHUNK_BYTES, err);
}

bool halite_chunk_fits_key(struct halite_transfer *transfer, const char *key)
{
    g_autofree uint8_t *chunk = g_malloc(HALITE_CHUNK_BYTES);

    return get_chunk(transfer, key, chunk, IGNORE_ERROR);
}
