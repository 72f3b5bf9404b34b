/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Threads take chunks from a list in turn. Each writes only the tasks that it took. */
#include "halite/remote/chunks.h"

#include <errno.h>

#include "halite/base/bytes.h"
#include "halite/base/threads.h"
#include "halite/disk/raw-file.h"
#include "halite/job/parallel-for.h"
#include "halite/remote/share.h"

/* An entry of the map. */
enum {
    AT_NUMBER = 0,
    AT_HASH = 8,
    AT_TERMS = AT_HASH + HALITE_HASH_BYTES,
    ENTRY_BYTES = AT_TERMS + 16
};

G_STATIC_ASSERT(HALITE_CHUNK_BYTES ==
                64 * HALITE_DISK_BLOCK_BYTES); /* A word of a bitmap of grains. */

struct task {
    uint64_t number;
    bool has_data;  /* Whether the local disk may have more than zeros here. */
    bool is_listed; /* Whether the rest is valid. If not, the chunk is zeros. */
    uint8_t hash[HALITE_HASH_BYTES];
    unsigned __int128 terms; /* Its part of the digest. */
};

struct halite_chunk_map {
    struct halite_transfer *transfer;
    uint64_t disk_bytes;
    GArray *tasks;
};

struct job {
    struct halite_transfer *transfer;
    const char *stage;
    struct halite_nbd *view;
    GArray *tasks;
    /* It has room for two chunks. */
    bool (*run)(struct job *job, struct task *task, uint8_t *room, struct halite_error *err);
    GAsyncQueue *rooms; /* Those that are not in use. */

    /* Of an export. */
    const struct halite_chunk_map *map;
    int fd;

    /* Of a verification. Whoever sets the flag writes the error, which is read after the job. */
    atomic_bool has_loss;
    struct halite_error loss;
};

static bool run_task(void *opaque, uint64_t index, struct halite_error *err)
{
    struct job *job = opaque;
    uint8_t *room = g_async_queue_try_pop(job->rooms) ?: g_malloc(2 * HALITE_CHUNK_BYTES);
    bool is_done = halite_transfer_step(job->transfer, job->stage, index * HALITE_CHUNK_BYTES,
                                        job->tasks->len * HALITE_CHUNK_BYTES, err) &&
                   job->run(job, &g_array_index(job->tasks, struct task, index), room, err);

    g_async_queue_push(job->rooms, room);
    return is_done;
}

static bool run_job(struct job *job, struct halite_error *err)
{
    G_GNUC_UNUSED g_autoptr(GAsyncQueue) rooms = job->rooms = g_async_queue_new_full(g_free);
    const struct halite_remote *remote = job->transfer->remote;

    /* Some are busy with the disk or the processor, and keep no request in flight. */
    return halite_parallel_for(remote->width +
                                   (remote->is_on_network ? halite_threads_default_count() : 0),
                               job->tasks->len, run_task, job, err);
}

static uint64_t chunk_count(uint64_t disk_bytes)
{
    return DIV_UP(disk_bytes, HALITE_CHUNK_BYTES);
}

static void decode_entry(const uint8_t *entry, struct task *task)
{
    task->is_listed = true;
    memcpy(task->hash, entry + AT_HASH, sizeof(task->hash));
    task->terms =
        (unsigned __int128)load_le64(entry + AT_TERMS + 8) << 64 | load_le64(entry + AT_TERMS);
}

static void encode_entry(const struct task *task, uint8_t *entry)
{
    store_le64(entry + AT_NUMBER, task->number);
    memcpy(entry + AT_HASH, task->hash, sizeof(task->hash));
    store_le64(entry + AT_TERMS, (uint64_t)task->terms);
    store_le64(entry + AT_TERMS + 8, (uint64_t)(task->terms >> 64));
}

static bool fail_map(const struct halite_transfer *transfer, struct halite_error *err)
{
    return halite_fail(
        err, HALITE_CORRUPT,
        "the list of a disk's chunks in %s is damaged; push the checkpoint again with --force",
        transfer->remote->url);
}

/* A task for each chunk that the map lists. */
static GArray *decode_map(struct halite_transfer *transfer, const struct halite_sent_disk *sent,
                          const uint8_t *map, struct halite_error *err)
{
    uint64_t count = chunk_count(sent->digest.disk_bytes), least = 0, at = 0;
    g_autoptr(GArray) tasks = g_array_new(false, false, sizeof(struct task));
    unsigned __int128 sum = 0;

    for (; sent->map.bytes - at >= ENTRY_BYTES; at += ENTRY_BYTES) {
        struct task task = { .number = load_le64(map + at + AT_NUMBER) };

        if (task.number < least || task.number >= count) {
            break;
        }
        decode_entry(map + at, &task);
        g_array_append_val(tasks, task);
        least = task.number + 1;
        sum += task.terms;
    }
    if (at != sent->map.bytes || sum != sent->digest.sum) {
        fail_map(transfer, err);
        return NULL;
    }
    return g_steal_pointer(&tasks);
}

static GArray *read_map(struct halite_transfer *transfer, const struct halite_sent_disk *sent,
                        struct halite_error *err)
{
    g_autofree void *map = halite_object_fetch(
        transfer, &sent->map, chunk_count(sent->digest.disk_bytes) * ENTRY_BYTES, err);

    return map ? decode_map(transfer, sent, map, err) : NULL;
}

/* A task for each chunk that the view may have data in, or that `sent` lists, which may be NULL. */
static GArray *list_tasks(struct halite_transfer *transfer, struct halite_nbd *view,
                          const struct halite_sent_disk *sent, struct halite_error *err)
{
    g_autoptr(GArray) listed = sent ? read_map(transfer, sent, err) : NULL;
    AUTO_FREE uint64_t *data = sent && !listed ? NULL : halite_nbd_map_data(view, err);

    if (!data) {
        return NULL;
    }
    GArray *tasks = g_array_new(false, false, sizeof(struct task));

    for (uint64_t number = 0, next = 0; number < chunk_count(halite_nbd_bytes(view)); number++) {
        struct task task = { .number = number };

        if (listed && next < listed->len &&
            g_array_index(listed, struct task, next).number == number) {
            task = g_array_index(listed, struct task, next++);
        }
        task.has_data = data[number];
        if (task.has_data || task.is_listed) {
            g_array_append_val(tasks, task);
        }
    }
    return tasks;
}

GArray *halite_disk_list_chunks(struct halite_transfer *transfer,
                                const struct halite_sent_disk *sent, struct halite_error *err)
{
    g_autoptr(GArray) tasks = read_map(transfer, sent, err);
    GArray *hashes = tasks ? g_array_new(false, false, HALITE_HASH_BYTES) : NULL;

    for (guint i = 0; tasks && i < tasks->len; i++) {
        g_array_append_vals(hashes, g_array_index(tasks, struct task, i).hash, 1);
    }
    return hashes;
}

static unsigned __int128 terms_of(const struct task *task, const uint8_t *chunk)
{
    return halite_digest_terms(chunk, HALITE_CHUNK_BYTES, task->number * HALITE_CHUNK_BYTES);
}

static bool check_chunk(const struct halite_transfer *transfer, const struct task *task,
                        const uint8_t *chunk, uint64_t disk_bytes, struct halite_error *err)
{
    uint64_t within = MIN(disk_bytes - task->number * HALITE_CHUNK_BYTES, HALITE_CHUNK_BYTES);

    return (terms_of(task, chunk) == task->terms &&
            halite_is_zero(chunk + within, HALITE_CHUNK_BYTES - within)) ||
           fail_map(transfer, err);
}

static bool read_chunk(struct job *job, const struct task *task, uint8_t *chunk,
                       struct halite_error *err)
{
    return halite_nbd_read(job->view, chunk, HALITE_CHUNK_BYTES, task->number * HALITE_CHUNK_BYTES,
                           err);
}

static bool send_chunk(struct job *job, struct task *task, uint8_t *chunk, struct halite_error *err)
{
    if (task->is_listed ? halite_chunk_is_there(job->transfer, task->hash) : !task->has_data) {
        return true;
    }
    if (!read_chunk(job, task, chunk, err)) {
        return false;
    }
    task->is_listed = !halite_is_zero(chunk, HALITE_CHUNK_BYTES);
    task->terms = terms_of(task, chunk);
    return !task->is_listed || halite_chunk_send(job->transfer, chunk, task->hash, err);
}

/* Leaves listed what the top layers have not touched, and to be read only what they have. */
static bool forget_touched(GArray *tasks, struct halite_nbd *view, unsigned depth,
                           struct halite_error *err)
{
    AUTO_FREE uint64_t *touched = halite_nbd_map_top(view, depth, err);

    for (guint i = 0; touched && i < tasks->len; i++) {
        struct task *task = &g_array_index(tasks, struct task, i);

        task->is_listed &= !touched[task->number];
        task->has_data &= touched[task->number] != 0;
    }
    return touched;
}

static bool send_map(struct halite_transfer *transfer, const GArray *tasks,
                     struct halite_sent_disk *sent, struct halite_error *err)
{
    g_autofree uint8_t *map = g_malloc_n(tasks->len + 1, ENTRY_BYTES);
    size_t length = 0;

    for (guint i = 0; i < tasks->len; i++) {
        const struct task *task = &g_array_index(tasks, struct task, i);

        if (task->is_listed) {
            encode_entry(task, map + length);
            length += ENTRY_BYTES;
            sent->digest.sum += task->terms;
        }
    }
    return halite_object_send(transfer, map, length, &sent->map, err);
}

bool halite_disk_send(struct halite_transfer *transfer, const GPtrArray *layers, unsigned depth,
                      const struct halite_sent_disk *below, struct halite_sent_disk *sent,
                      struct halite_error *err)
{
    AUTO(halite_nbd) *view = halite_nbd_open(layers, 0, false, err);

    if (!view) {
        return false;
    }
    *sent = (struct halite_sent_disk){ .digest.disk_bytes = halite_nbd_bytes(view) };
    /* A map that cannot be used only costs reading the whole disk. */
    g_autoptr(GArray) tasks = below && below->digest.disk_bytes <= sent->digest.disk_bytes
                                  ? list_tasks(transfer, view, below, err)
                                  : NULL;

    if (tasks ? !forget_touched(tasks, view, depth, err)
              : !(tasks = list_tasks(transfer, view, NULL, err))) {
        return false;
    }
    struct job job = { transfer, "Sending disk", view, tasks, .run = send_chunk };

    return run_job(&job, err) && send_map(transfer, tasks, sent, err);
}

static bool write_differences(struct job *job, const struct task *task, const uint8_t *old,
                              const uint8_t *new, struct halite_error *err)
{
    for (size_t from = 0, to; from < HALITE_CHUNK_BYTES; from = to + HALITE_DISK_BLOCK_BYTES) {
        for (to = from;
             to < HALITE_CHUNK_BYTES && memcmp(old + to, new + to, HALITE_DISK_BLOCK_BYTES) != 0;) {
            to += HALITE_DISK_BLOCK_BYTES;
        }
        if (!halite_nbd_write(job->view, new + from, to - from,
                              task->number * HALITE_CHUNK_BYTES + from, err)) {
            return false;
        }
    }
    return true;
}

static bool fetch_chunk(struct job *job, struct task *task, uint8_t *room, struct halite_error *err)
{
    uint8_t *old = room, *new = room + HALITE_CHUNK_BYTES;
    bool is_there = false;

    if (!task->has_data) {
        memset(old, 0, HALITE_CHUNK_BYTES);
    } else if (!read_chunk(job, task, old, err)) {
        return false;
    } else if (task->is_listed) {
        is_there = halite_hash_matches(old, HALITE_CHUNK_BYTES, task->hash);
    }
    if (is_there) {
        new = old;
    } else if (!task->is_listed) {
        memset(new, 0, HALITE_CHUNK_BYTES);
    } else if (!halite_chunk_fetch(job->transfer, task->hash, new, err)) {
        return false;
    }
    return check_chunk(job->transfer, task, new, halite_nbd_bytes(job->view), err) &&
           (is_there || write_differences(job, task, old, new, err));
}

bool halite_disk_fetch(struct halite_transfer *transfer, const struct halite_sent_disk *sent,
                       const GPtrArray *layers, struct halite_error *err)
{
    AUTO(halite_nbd) *view = halite_nbd_open(layers, 0, true, err);

    if (view && halite_nbd_bytes(view) != sent->digest.disk_bytes) {
        return fail_map(transfer, err);
    }
    g_autoptr(GArray) tasks = view ? list_tasks(transfer, view, sent, err) : NULL;
    struct job job = { transfer, "Fetching disk", view, tasks, .run = fetch_chunk };

    return tasks && run_job(&job, err) && halite_nbd_flush(view, err);
}

/* It goes on after damage, so that all of that is noted. */
static bool verify_chunk(struct job *job, struct task *task, uint8_t *chunk,
                         struct halite_error *err)
{
    struct halite_shared_value value = { HALITE_CHUNKS, task->hash,
                                         (uint64_t)task->terms + task->number };

    if (!halite_share_is_due(job->transfer, value)) {
        return true;
    }
    if (halite_chunk_fetch(job->transfer, task->hash, chunk, err)) {
        if (terms_of(task, chunk) != task->terms) {
            return fail_map(job->transfer, err);
        }
        halite_share_mark_intact(job->transfer, value);
        return true;
    }
    if (!atomic_exchange(&job->has_loss, true)) {
        job->loss = *err;
    }
    return halite_is_lost(err) || err->os_errno == EIO;
}

bool halite_disk_verify(struct halite_transfer *transfer, const struct halite_sent_disk *sent,
                        struct halite_error *err)
{
    g_autoptr(GArray) tasks = read_map(transfer, sent, err);
    struct job job = { transfer, "Verifying", NULL, tasks, .run = verify_chunk };

    if (!tasks || !run_job(&job, err)) {
        return false;
    }
    *err = job.loss;
    return !job.has_loss;
}

size_t halite_map_entry_count(const struct halite_object *map)
{
    return map->bytes / ENTRY_BYTES;
}

static struct halite_chunk_map *map_new(struct halite_transfer *transfer,
                                        const struct halite_sent_disk *sent, GArray *tasks)
{
    struct halite_chunk_map map = { transfer, sent->digest.disk_bytes, tasks };

    return tasks ? g_memdup2(&map, sizeof(map)) : NULL;
}

struct halite_chunk_map *halite_chunk_map_open(struct halite_transfer *transfer,
                                               const struct halite_sent_disk *sent,
                                               struct halite_error *err)
{
    return map_new(transfer, sent, read_map(transfer, sent, err));
}

struct halite_chunk_map *halite_chunk_map_decode(struct halite_transfer *transfer,
                                                 const struct halite_sent_disk *sent,
                                                 const void *bytes, struct halite_error *err)
{
    return map_new(transfer, sent, decode_map(transfer, sent, bytes, err));
}

struct halite_disk_range halite_chunk_map_range(const struct halite_chunk_map *map, size_t entry)
{
    uint64_t start = entry < map->tasks->len
                         ? g_array_index(map->tasks, struct task, entry).number * HALITE_CHUNK_BYTES
                         : map->disk_bytes;

    return (struct halite_disk_range){ start, MIN(start + HALITE_CHUNK_BYTES, map->disk_bytes) };
}

size_t halite_chunk_map_seek(const struct halite_chunk_map *map, uint64_t offset)
{
    size_t low = 0, high = map->tasks->len;

    while (low < high) {
        size_t middle = (low + high) / 2;

        if (halite_chunk_map_range(map, middle).end <= offset) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

bool halite_chunk_map_fetch(const struct halite_chunk_map *map, size_t entry, uint8_t *chunk,
                            struct halite_error *err)
{
    const struct task *task = &g_array_index(map->tasks, struct task, entry);

    return halite_chunk_fetch(map->transfer, task->hash, chunk, err) &&
           check_chunk(map->transfer, task, chunk, map->disk_bytes, err);
}

static bool export_chunk(struct job *job, struct task *task, uint8_t *chunk,
                         struct halite_error *err)
{
    size_t entry = task - (struct task *)job->tasks->data;
    struct halite_disk_range range = halite_chunk_map_range(job->map, entry);

    return halite_chunk_map_fetch(job->map, entry, chunk, err) &&
           halite_raw_write(job->fd, chunk, range.end - range.start, range.start, err);
}

bool halite_disk_export(struct halite_transfer *transfer, const struct halite_sent_disk *sent,
                        int fd, struct halite_error *err)
{
    g_autoptr(GArray) tasks = read_map(transfer, sent, err);
    struct halite_chunk_map map = { transfer, sent->digest.disk_bytes, tasks };
    struct job job = {
        transfer, "Fetching disk", NULL, tasks, export_chunk, .map = &map, .fd = fd
    };

    return tasks &&
           (ftruncate(fd, (off_t)map.disk_bytes) == 0 ||
            halite_fail_errno(err, errno, "cannot write")) &&
           run_job(&job, err);
}
