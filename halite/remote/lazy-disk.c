/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Whoever needs a chunk fetches it on its own thread, so a guest's read queues behind nothing. The
 * fillers take the rest: first what the guest read last time, and then onward from its last miss.
 * The caller of halite_lazy_disk_fill() sets their pace, and records chunks once they are synced.
 */
#include "halite/remote/lazy-disk.h"

#include "halite/base/io.h"
#include "halite/disk/raw-file.h"
#include "halite/disk/stub.h"
#include "halite/job/progress.h"
#include "halite/remote/read-order.h"

enum {
    TICK_US = 50 * 1000,
    SYNC_US = G_USEC_PER_SEC,
    /* A guest that has had to wait is likely to miss again. */
    YIELD_US = 200 * 1000,
    /* A guest that is starting needs the link for its memory, and the processors too. */
    HEAD_START_US = 2 * G_USEC_PER_SEC,
    RECORD_US = 30 * G_USEC_PER_SEC,
    /* A damaged chunk is paid for each time that it is fetched. */
    MAX_PAUSE_DOUBLINGS = 6
};

struct chunk {
    bool is_present, is_taken;
    bool is_ordered; /* It is in `first_reads`. */
    uint8_t losses;  /* How often it has been found missing or damaged. */
};

struct halite_lazy_disk {
    /* Constant. */
    struct halite_transfer *transfer;
    const struct halite_manifest *manifest;
    const struct halite_part *part;
    struct halite_chunk_map *map;
    size_t count;
    int fd;
    gint64 head_start_end_us;

    /* Under the mutex, which is not held across a request. */
    GMutex mutex;
    GCond changed;
    struct chunk *chunks; /* By entry of the map. */
    size_t missing_count, lost_count;
    bool is_failing;
    GArray *unrecorded;  /* Of size_t: the entries that are present, unknown to the trailer. */
    GArray *first_reads; /* A read order. NULL once that has been put, or if it is not the first. */
    GArray *last_order;  /* The one that the remote had. */
    size_t order_cursor, cursor;
    unsigned filling_count, waiting_count;
    gint64 first_read_us, missed_us;
    bool is_link_wanted;
};

static uint64_t flags_offset(const struct halite_lazy_disk *disk)
{
    return disk->part->digest.disk_bytes + HALITE_TRAILER_AT_FLAGS;
}

/* With the map at hand, a host that starts in an outage serves what it has. */
static bool load_map(struct halite_lazy_disk *disk, struct halite_error *err)
{
    struct halite_sent_disk sent = { disk->part->object, disk->part->digest };
    uint64_t offset = flags_offset(disk) + disk->count;
    g_autofree void *bytes = g_malloc(sent.map.bytes);

    if (!halite_read_at(disk->fd, bytes, sent.map.bytes, offset, err) ||
        !halite_hash_matches(bytes, sent.map.bytes, sent.map.hash)) {
        g_free(bytes);
        if (!(bytes = halite_object_fetch(disk->transfer, &sent.map, sent.map.bytes, err))) {
            return false;
        }
    }
    return (disk->map = halite_chunk_map_decode(disk->transfer, &sent, bytes, err)) &&
           halite_write_at(disk->fd, bytes, sent.map.bytes, offset, err);
}

struct halite_lazy_disk *halite_lazy_disk_open(struct halite_transfer *transfer,
                                               const struct halite_manifest *manifest,
                                               const struct halite_part *part, int base_fd,
                                               struct halite_error *err)
{
    struct halite_lazy_disk disk = { transfer, manifest, part, .fd = base_fd,
                                     .count = halite_map_entry_count(&part->object) };
    struct halite_trailer trailer;
    g_autofree uint8_t *flags = NULL;

    if (!halite_trailer_read(base_fd, part->digest.disk_bytes, &trailer, &flags, err)) {
        return NULL;
    }
    if (trailer.chunk_count != disk.count) {
        return halite_fail_null(err, HALITE_CORRUPT, "its file is that of another disk");
    }
    if (!load_map(&disk, err)) {
        return NULL;
    }
    disk.chunks = g_new0(struct chunk, disk.count);
    for (size_t i = 0; i < disk.count; i++) {
        disk.chunks[i].is_present = flags[i];
    }
    disk.missing_count = disk.count - trailer.present_count;
    disk.is_failing = *trailer.failure;
    disk.head_start_end_us = trailer.has_map ? 0 : g_get_monotonic_time() + HEAD_START_US;
    disk.unrecorded = g_array_new(false, false, sizeof(size_t));
    disk.first_reads = trailer.has_map ? NULL : g_array_new(false, false, sizeof(size_t));
    return g_memdup2(&disk, sizeof(disk));
}

const struct halite_chunk_map *halite_lazy_disk_map(const struct halite_lazy_disk *disk)
{
    return disk->map;
}

static bool store(const struct halite_lazy_disk *disk, size_t entry, struct halite_error *err)
{
    g_autofree uint8_t *bytes = g_malloc(HALITE_CHUNK_BYTES);
    struct halite_disk_range range = halite_chunk_map_range(disk->map, entry);

    return halite_chunk_map_fetch(disk->map, entry, bytes, err) &&
           halite_raw_write(disk->fd, bytes, range.end - range.start, range.start, err);
}

/* A loss is what the user has to hear of, even while other chunks arrive. */
static void report_locked(struct halite_lazy_disk *disk, const struct halite_error *failure,
                          bool is_lost)
{
    if ((disk->lost_count && !is_lost) || (!failure && !disk->is_failing)) {
        return;
    }
    if (failure && !disk->is_failing) {
        progress_note("%s; this is tried again until it works", failure->message);
    }
    disk->is_failing = failure;
    halite_trailer_set_failure(disk->fd, disk->part->digest.disk_bytes,
                               failure ? failure->message : "");
}

/* It lets go of the mutex meanwhile. After a failure it pauses, so that nobody tries too often. */
static bool fetch_locked(struct halite_lazy_disk *disk, size_t entry, struct halite_error *err)
{
    struct chunk *chunk = &disk->chunks[entry];

    chunk->is_taken = true;
    g_mutex_unlock(&disk->mutex);
    bool is_stored = store(disk, entry, err), is_lost = !is_stored && halite_is_lost(err);

    g_mutex_lock(&disk->mutex);
    if (is_stored) {
        disk->missing_count--;
        disk->lost_count -= chunk->losses != 0;
        g_array_append_val(disk->unrecorded, entry);
    } else if (is_lost) {
        disk->lost_count += !chunk->losses;
        chunk->losses = MIN(chunk->losses + 1, MAX_PAUSE_DOUBLINGS + 1);
    }
    report_locked(disk, is_stored ? NULL : err, is_lost);
    if (!is_stored) {
        unsigned pause_s = is_lost ? 1u << (chunk->losses - 1) : 1;

        g_mutex_unlock(&disk->mutex);
        sleep(pause_s);
        g_mutex_lock(&disk->mutex);
    }
    chunk->is_present = is_stored;
    chunk->is_taken = false;
    g_cond_broadcast(&disk->changed);
    return is_stored;
}

static void add_to_order_locked(struct halite_lazy_disk *disk, size_t entry)
{
    if (disk->first_reads && !disk->chunks[entry].is_ordered &&
        disk->first_reads->len < HALITE_MAX_READ_ORDER) {
        disk->chunks[entry].is_ordered = true;
        g_array_append_val(disk->first_reads, entry);
    }
}

bool halite_lazy_disk_read(struct halite_lazy_disk *disk, size_t entry, void *buffer, size_t length,
                           uint64_t offset, struct halite_error *err)
{
    const struct chunk *chunk = &disk->chunks[entry];
    bool is_present = true;

    g_mutex_lock(&disk->mutex);
    disk->first_read_us = disk->first_read_us ?: g_get_monotonic_time();
    add_to_order_locked(disk, entry);
    if (!chunk->is_present) {
        /* A chunk that is lost would hold the others up for nothing. */
        bool counts = !chunk->losses;

        disk->waiting_count += counts;
        disk->cursor = entry + 1;
        while (chunk->is_taken) {
            g_cond_wait(&disk->changed, &disk->mutex);
        }
        is_present = chunk->is_present || fetch_locked(disk, entry, err);
        disk->waiting_count -= counts;
        disk->missed_us = counts ? g_get_monotonic_time() : disk->missed_us;
    }
    g_mutex_unlock(&disk->mutex);
    return is_present && halite_read_at(disk->fd, buffer, length, offset, err);
}

static bool is_free_locked(const struct halite_lazy_disk *disk, size_t entry)
{
    return !disk->chunks[entry].is_present && !disk->chunks[entry].is_taken;
}

static unsigned filler_count(const struct halite_lazy_disk *disk)
{
    return MAX(disk->transfer->remote->width / 2, 1);
}

/* The count if a filler has nothing to do now. After the head start, one always goes on. */
static size_t choose_locked(struct halite_lazy_disk *disk)
{
    while (disk->last_order && disk->order_cursor < disk->last_order->len) {
        size_t entry = g_array_index(disk->last_order, size_t, disk->order_cursor++);

        if (is_free_locked(disk, entry)) {
            return entry;
        }
    }
    gint64 now_us = g_get_monotonic_time();

    if (disk->filling_count
            ? disk->is_link_wanted || disk->waiting_count || now_us - disk->missed_us < YIELD_US
            : disk->is_link_wanted && now_us < disk->head_start_end_us) {
        return disk->count;
    }
    for (size_t tried = 0; tried < disk->count; tried++) {
        size_t entry = disk->cursor++ % disk->count;

        if (is_free_locked(disk, entry)) {
            return entry;
        }
    }
    return disk->count;
}

static void *fill(void *opaque)
{
    struct halite_lazy_disk *disk = opaque;
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&disk->mutex);

    while (disk->missing_count) {
        size_t entry = choose_locked(disk);

        if (entry == disk->count) {
            g_cond_wait_until(&disk->changed, &disk->mutex, g_get_monotonic_time() + TICK_US);
            continue;
        }
        disk->filling_count++;
        fetch_locked(disk, entry, IGNORE_ERROR);
        disk->filling_count--;
    }
    return NULL;
}

/* On a thread of its own, since the remote may be away. The guest's reads go before last time's. */
static void *keep_order(void *opaque)
{
    struct halite_lazy_disk *disk = opaque;
    struct halite_ordered_disk ordered = { disk->transfer, disk->manifest, disk->part, disk->map };
    GArray *last_order = halite_read_order_get(&ordered);

    g_mutex_lock(&disk->mutex);
    disk->last_order = last_order;
    g_cond_broadcast(&disk->changed);
    while (disk->missing_count &&
           (!disk->first_read_us || g_get_monotonic_time() - disk->first_read_us < RECORD_US)) {
        g_cond_wait_until(&disk->changed, &disk->mutex, g_get_monotonic_time() + SYNC_US);
    }
    bool is_new = disk->first_reads && disk->first_reads->len;

    for (size_t i = 0; is_new && i < last_order->len; i++) {
        add_to_order_locked(disk, g_array_index(last_order, size_t, i));
    }
    g_autoptr(GArray) order = g_steal_pointer(&disk->first_reads);

    g_mutex_unlock(&disk->mutex);
    if (is_new) {
        halite_read_order_put(&ordered, order);
    }
    return NULL;
}

/* A flag is written only after the sync of its data, so it may reach the disk at any time. */
static bool record(const struct halite_lazy_disk *disk, const GArray *entries,
                   struct halite_error *err)
{
    bool is_recorded = !entries->len || halite_sync(disk->fd, err);

    for (guint i = 0; is_recorded && i < entries->len; i++) {
        is_recorded = halite_write_at(disk->fd, "\1", 1,
                                      flags_offset(disk) + g_array_index(entries, size_t, i), err);
    }
    return is_recorded;
}

bool halite_lazy_disk_fill(struct halite_lazy_disk *disk, bool (*is_link_wanted)(void),
                           struct halite_error *err)
{
    pthread_t filler, keeper;
    gint64 synced_us = g_get_monotonic_time();

    disk->is_link_wanted = is_link_wanted();
    for (unsigned i = 0; i < filler_count(disk); i++) {
        if (!halite_thread_start(&filler, "halite-fill", fill, disk, err)) {
            return false;
        }
    }
    if (!halite_thread_start(&keeper, "halite-order", keep_order, disk, err)) {
        return false;
    }
    for (bool is_filled = false; !is_filled;) {
        g_autoptr(GArray) entries = g_array_new(false, false, sizeof(size_t));

        g_usleep(TICK_US);
        bool is_wanted = is_link_wanted();

        g_mutex_lock(&disk->mutex);
        disk->is_link_wanted = is_wanted;
        is_filled = !disk->missing_count;
        if (is_filled || g_get_monotonic_time() - synced_us > SYNC_US) {
            g_array_append_vals(entries, disk->unrecorded->data, disk->unrecorded->len);
            g_array_set_size(disk->unrecorded, 0);
            synced_us = g_get_monotonic_time();
        }
        g_mutex_unlock(&disk->mutex);
        if (!record(disk, entries, err)) {
            return false;
        }
    }
    pthread_join(keeper, NULL);
    return true;
}
