/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A file in the cache is the object, then its list. A piece counts as there if it has its hash, so
 * a crash or a full disk costs only fetching again. Whoever fetches a range holds a lock on it.
 * What comes from an encrypted remote is encrypted again before it is written.
 */
#include "halite/remote/cached-object.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "halite/job/parallel-for.h"

/* Enough for the largest image. */
#define MAX_LIST_BYTES (2 * GIB)
/* Enough for a run, wherever it starts. */
#define MAX_PIECES (HALITE_RUN_BYTES / HALITE_PIECE_BYTES + 1)

enum {
    LOCK_POLL_US = 1000,
    /* Its holder may be stopped, or cut off from a bucket that we can reach. */
    LOCK_PATIENCE_US = 20 * G_USEC_PER_SEC,
    /* Of a piece that arrives wrong. */
    ATTEMPTS = 3
};

/* One allocation, as a source must be. Its fd is the cache's file, or -1. */
struct cached_object {
    struct halite_source source;
    struct halite_transfer *transfer;
    struct halite_object object, list;
    char name[2 * HALITE_HASH_BYTES + sizeof("-18446744073709551615")]; /* In the cache. */
    uint8_t *hashes;                                                    /* NULL without a list. */
    atomic_uchar *is_known;  /* By piece: the file has been seen to have it. */
    atomic_uchar *is_locked; /* By piece, and then for the list: a thread of ours has it. */
    atomic_bool is_full;     /* A write to the file has failed. */
};

/* Some pieces in a row. */
struct run {
    uint64_t first;
    unsigned count;
    uint8_t *bytes;
    bool is_here[MAX_PIECES];
};

static uint64_t count_pieces(uint64_t bytes)
{
    return DIV_UP(bytes, HALITE_PIECE_BYTES);
}

bool halite_pieces_send(struct halite_transfer *transfer, int fd, uint64_t offset,
                        struct halite_object *pieces, struct halite_error *err)
{
    struct stat status;

    if (fstat(fd, &status) < 0) {
        return halite_fail_errno(err, errno, "cannot read");
    }
    g_autoptr(GByteArray) list = g_byte_array_new();
    g_autofree uint8_t *piece = g_malloc(HALITE_PIECE_BYTES);

    for (; offset < (uint64_t)status.st_size; offset += HALITE_PIECE_BYTES) {
        size_t length = MIN(status.st_size - offset, HALITE_PIECE_BYTES);
        uint8_t hash[HALITE_HASH_BYTES];

        if (!halite_transfer_step(transfer, NULL, 0, 0, err) ||
            !halite_read_at(fd, piece, length, offset, err)) {
            return false;
        }
        halite_hash(piece, length, hash);
        g_byte_array_append(list, hash, sizeof(hash));
    }
    return halite_object_send(transfer, list->data, list->len, pieces, err);
}

/* Byte N of the file's lock space stands for piece N. */
static bool set_lock(const struct cached_object *self, short type, uint64_t piece, unsigned count)
{
    struct flock lock = { .l_type = type, .l_start = (off_t)piece, .l_len = count };

    return fcntl(self->source.fd, F_OFD_SETLK, &lock) == 0 || errno != EAGAIN;
}

static void unlock_pieces(const struct cached_object *self, uint64_t piece, unsigned count)
{
    if (count) {
        set_lock(self, F_UNLCK, piece, count);
    }
    for (unsigned i = 0; i < count; i++) {
        self->is_locked[piece + i] = false;
    }
}

/* Threads share the fd, and so its locks. They cannot open it anew, since they may have lost the
 * right. Returns how many to unlock. */
static unsigned lock_pieces(const struct cached_object *self, uint64_t piece, unsigned count)
{
    for (uint64_t start_us = halite_now_us();
         halite_cached_object_is_kept(&self->source) &&
         halite_now_us() - start_us < LOCK_PATIENCE_US &&
         halite_transfer_step(self->transfer, NULL, 0, 0, IGNORE_ERROR);
         g_usleep(LOCK_POLL_US)) {
        unsigned held = 0;

        while (held < count && !atomic_exchange(&self->is_locked[piece + held], true)) {
            held++;
        }
        if (held == count && set_lock(self, F_WRLCK, piece, count)) {
            return count;
        }
        unlock_pieces(self, piece, held);
    }
    return 0;
}

/* A hole is not worth hashing, and shows a file that was cut and has grown again. */
static bool load(const struct cached_object *self, uint8_t *bytes, size_t length, uint64_t offset)
{
    struct halite_remote *remote = self->transfer->remote;

    if (self->source.fd < 0 ||
        !halite_read_at(self->source.fd, bytes, length, offset, IGNORE_ERROR) ||
        halite_is_zero(bytes, length)) {
        return false;
    }
    if (remote->crypt_file) {
        remote->crypt_file(remote, self->name, bytes, length, offset);
    }
    return true;
}

static bool store(struct cached_object *self, const uint8_t *bytes, size_t length, uint64_t offset)
{
    struct halite_remote *remote = self->transfer->remote;

    if (!halite_cached_object_is_kept(&self->source)) {
        return false;
    }
    g_autofree uint8_t *encrypted = remote->crypt_file ? g_memdup2(bytes, length) : NULL;

    if (encrypted) {
        remote->crypt_file(remote, self->name, encrypted, length, offset);
    }
    if (pwrite(self->source.fd, encrypted ?: bytes, length, (off_t)offset) != (ssize_t)length) {
        self->is_full = true;
    }
    return !self->is_full;
}

/* Of `count` pieces from that one. */
static size_t bytes_of(const struct cached_object *self, uint64_t piece, unsigned count)
{
    return MIN(count * HALITE_PIECE_BYTES, self->object.bytes - piece * HALITE_PIECE_BYTES);
}

static bool is_right(const struct cached_object *self, uint64_t piece, const uint8_t *bytes)
{
    return halite_hash_matches(bytes, bytes_of(self, piece, 1),
                               self->hashes + piece * HALITE_HASH_BYTES);
}

static void load_run(const struct cached_object *self, struct run *run)
{
    for (unsigned i = 0; i < run->count; i++) {
        uint64_t piece = run->first + i;
        uint8_t *bytes = run->bytes + i * HALITE_PIECE_BYTES;
        size_t length = bytes_of(self, piece, 1);
        bool was_known = self->is_known[piece];

        self->is_known[piece] = run->is_here[i] =
            load(self, bytes, length, piece * HALITE_PIECE_BYTES) &&
            (was_known || is_right(self, piece, bytes));
    }
}

static bool fetch_within(struct cached_object *self, struct run *run, unsigned from, unsigned to,
                         struct halite_error *err)
{
    if (!halite_object_fetch_range(self->transfer, &self->object,
                                   run->bytes + from * HALITE_PIECE_BYTES,
                                   bytes_of(self, run->first + from, to - from),
                                   (run->first + from) * HALITE_PIECE_BYTES, err)) {
        return false;
    }
    for (unsigned i = from; i < to; i++) {
        uint64_t piece = run->first + i;
        const uint8_t *bytes = run->bytes + i * HALITE_PIECE_BYTES;

        run->is_here[i] = is_right(self, piece, bytes);
        self->is_known[piece] = run->is_here[i] && store(self, bytes, bytes_of(self, piece, 1),
                                                         piece * HALITE_PIECE_BYTES);
    }
    return true;
}

static bool fill_run(struct cached_object *self, struct run *run, struct halite_error *err)
{
    load_run(self, run);
    for (unsigned from = 0, attempts = 0; from < run->count;) {
        unsigned to = from;

        while (to < run->count && !run->is_here[to]) {
            to++;
        }
        if (to == from) {
            from++;
            attempts = 0;
        } else if (attempts++ == ATTEMPTS) {
            return halite_object_fail_damaged(self->transfer, &self->object, err);
        } else if (!fetch_within(self, run, from, to, err)) {
            return false;
        }
    }
    return true;
}

static bool knows_all(const struct cached_object *self, const struct run *run)
{
    for (unsigned i = 0; i < run->count; i++) {
        if (!self->is_known[run->first + i]) {
            return false;
        }
    }
    return true;
}

static ssize_t read_object(struct halite_source *source, void *buffer, size_t length,
                           uint64_t offset, struct halite_error *err)
{
    struct cached_object *self = (struct cached_object *)source;
    uint64_t skipped = offset % HALITE_PIECE_BYTES;

    length =
        MIN(MIN(length, HALITE_RUN_BYTES), self->object.bytes - MIN(offset, self->object.bytes));
    if (!length) {
        return 0;
    }
    if (!self->hashes) {
        return halite_object_fetch_range(self->transfer, &self->object, buffer, length, offset, err)
                   ? (ssize_t)length
                   : -1;
    }
    struct run run = { offset / HALITE_PIECE_BYTES, .count = count_pieces(skipped + length) };

    if (knows_all(self, &run) && load(self, buffer, length, offset)) {
        return (ssize_t)length;
    }
    g_autofree uint8_t *bytes = run.bytes = g_malloc(run.count * HALITE_PIECE_BYTES);

    unsigned locked = lock_pieces(self, run.first, run.count);
    bool is_filled = fill_run(self, &run, err);

    unlock_pieces(self, run.first, locked);
    if (!is_filled) {
        return -1;
    }
    memcpy(buffer, bytes + skipped, length);
    return (ssize_t)length;
}

static bool get_list(struct cached_object *self, struct halite_error *err)
{
    const struct halite_object *list = &self->list;

    if (load(self, self->hashes, list->bytes, self->object.bytes) &&
        halite_hash_matches(self->hashes, list->bytes, list->hash)) {
        return true;
    }
    g_autofree char *fetched = halite_object_fetch(self->transfer, list, MAX_LIST_BYTES, err);

    if (fetched) {
        memcpy(self->hashes, fetched, list->bytes);
        store(self, self->hashes, list->bytes, self->object.bytes);
    }
    return fetched;
}

bool halite_cached_object_load(struct halite_source *cached, struct halite_error *err)
{
    struct cached_object *self = (struct cached_object *)cached;
    uint64_t count = count_pieces(self->object.bytes);
    unsigned locked = lock_pieces(self, count, 1);
    bool is_loaded = !self->hashes || get_list(self, err);

    unlock_pieces(self, count, locked);
    return is_loaded;
}

/* The list is what fixes the contents, so no manifest can spoil another's file. */
static char *name_in_cache(const struct halite_transfer *transfer, const struct halite_part *part)
{
    g_autofree char *key = halite_key_of(transfer, HALITE_OBJECTS, part->pieces.hash);

    return g_strdup_printf("%s-%" PRIu64, strrchr(key, '/') + 1, part->object.bytes);
}

void halite_cached_object_evict(const struct halite_transfer *transfer,
                                const struct halite_part *part, const struct halite_cache *cache)
{
    g_autofree char *name = name_in_cache(transfer, part);

    halite_cache_evict(cache, name);
}

struct halite_source *halite_cached_object_open(struct halite_transfer *transfer,
                                                const struct halite_part *part,
                                                const struct halite_cache *cache,
                                                struct halite_error *err)
{
    const struct halite_object *list = &part->pieces;
    uint64_t count = list->bytes ? count_pieces(part->object.bytes) : 0;

    if (list->bytes != count * HALITE_HASH_BYTES || list->bytes > MAX_LIST_BYTES) {
        halite_object_fail_damaged(transfer, list, err);
        return NULL;
    }
    struct cached_object *self = halite_alloc(1, sizeof(*self) + list->bytes + 2 * count + 1, err);

    if (!self) {
        return NULL;
    }
    g_autofree char *name = name_in_cache(transfer, part);

    g_strlcpy(self->name, name, sizeof(self->name));
    self->source.read = read_object;
    self->source.bytes = part->object.bytes;
    self->source.fd =
        cache && count ? halite_cache_open(cache, name, part->object.bytes + list->bytes) : -1;
    self->transfer = transfer;
    self->object = part->object;
    self->hashes = count ? (uint8_t *)(self + 1) : NULL;
    self->is_known = (atomic_uchar *)(self + 1) + list->bytes;
    self->is_locked = self->is_known + count;
    self->list = *list;
    return &self->source;
}

bool halite_cached_object_is_kept(const struct halite_source *cached)
{
    return cached->fd >= 0 && !((const struct cached_object *)cached)->is_full;
}

struct copy {
    struct cached_object *cached;
    uint64_t offset, end, base;
    int fd;
};

static bool copy_run(void *opaque, uint64_t index, struct halite_error *err)
{
    const struct copy *c = opaque;
    uint64_t start = (c->offset / HALITE_RUN_BYTES + index) * HALITE_RUN_BYTES;
    uint64_t offset = MAX(start, c->offset),
             length = MIN(start + HALITE_RUN_BYTES, c->end) - offset;
    g_autofree uint8_t *bytes = g_malloc(length);

    return halite_transfer_step(c->cached->transfer, "Fetching", offset - c->offset,
                                c->end - c->offset, err) &&
           halite_source_read(&c->cached->source, bytes, length, offset, err) &&
           halite_write_at(c->fd, bytes, length, c->base + offset, err);
}

bool halite_cached_object_copy(struct halite_source *cached, uint64_t offset, uint64_t bytes,
                               int fd, uint64_t base, struct halite_error *err)
{
    struct copy copy = { (struct cached_object *)cached, offset, offset + bytes, base, fd };

    return halite_parallel_for(copy.cached->transfer->remote->width,
                               DIV_UP(copy.end, HALITE_RUN_BYTES) - offset / HALITE_RUN_BYTES,
                               copy_run, &copy, err);
}
