/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A disk in a remote, as a plugin for nbdkit. It reads its job and the remote's settings, and gives
 * up root before its first request.
 *
 * With a base, it fills that, and exits when it is complete. Without one, as for export-disk, it
 * fetches only what is read, and keeps the latest chunks in memory.
 */
#define NBDKIT_API_VERSION 2
/* A client that wants several requests in flight opens several connections. */
#define THREAD_MODEL NBDKIT_THREAD_MODEL_SERIALIZE_REQUESTS

#include <errno.h>
#include <nbdkit-plugin.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "halite/disk/stub.h"
#include "halite/ops/transfer/fetch-job.h"
#include "halite/remote/lazy-disk.h"
#include "halite/service/work.h"

enum {
    KEPT_CHUNKS = 32
};

/* Constant once it serves. */
static struct {
    int job_fd, base_fd;
    GDir *memory_jobs; /* The filling thread's. */
    struct fetch_job job;
    const struct halite_part *part;
    const struct halite_chunk_map *map;
    struct halite_lazy_disk *lazy; /* Or NULL. */
} plugin = { .job_fd = -1, .base_fd = -1 };

struct kept_chunk {
    size_t entry;
    uint8_t bytes[HALITE_CHUNK_BYTES];
};

static GMutex kept_mutex;
static GQueue kept; /* The latest first. */

static int configure(const char *key, const char *value)
{
    if (g_str_equal(key, "memory-jobs")) {
        plugin.memory_jobs = g_dir_open(value, 0, NULL);
        return 0;
    }
    return nbdkit_parse_int(key, value,
                            g_str_equal(key, "base") ? &plugin.base_fd : &plugin.job_fd);
}

static void log_note(const char *message)
{
    nbdkit_error("%s@%s, disk %s: %s", plugin.job.manifest->domain,
                 plugin.job.manifest->checkpoint->name, plugin.part->name, message);
}

/* The service starts a worker that fails again and again, so only the trailer is told. */
static _Noreturn void give_up(const struct halite_error *err)
{
    if (plugin.base_fd >= 0 && plugin.part) {
        halite_trailer_set_failure(plugin.base_fd, plugin.part->digest.disk_bytes, err->message);
    } else {
        nbdkit_error("%s", err->message);
    }
    _exit(EXIT_FAILURE);
}

/* A directory's files are only root's to read. Changing the user forgets the parent's signal. */
static bool leave_root(const struct location *location, struct halite_error *err)
{
    pid_t parent = getppid();

    return geteuid() != 0 || !location->plain->is_on_network ||
           (work_drop_privileges(err) &&
            ((prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent) ||
             halite_fail(err, HALITE_CANCELLED, "interrupted")));
}

static bool open_disk(struct halite_error *err)
{
    static const struct progress_observer observer = { .note = log_note };
    g_autofree char *path = g_strdup_printf("/proc/self/fd/%d", plugin.job_fd);
    struct fetch_job *job = &plugin.job;

    if (!fetch_job_enter(path, job, err)) {
        return false;
    }
    plugin.part = job->manifest->parts->pdata[0];
    progress_observe(&observer);
    struct location *location = fetch_job_open_location(job, err);

    if (!location || !leave_root(location, err)) {
        return false;
    }
    location->transfer.notes_damage = true;
    if (plugin.base_fd < 0) {
        struct halite_sent_disk sent = { plugin.part->object, plugin.part->digest };

        return (plugin.map = halite_chunk_map_open(&location->transfer, &sent, err));
    }
    plugin.lazy =
        halite_lazy_disk_open(&location->transfer, job->manifest, plugin.part, plugin.base_fd, err);
    return plugin.lazy && (plugin.map = halite_lazy_disk_map(plugin.lazy));
}

/* No guest can do anything without its memory, so that comes before every disk's. */
static bool is_memory_being_fetched(void)
{
    bool is_found = false;

    if (plugin.memory_jobs) {
        g_dir_rewind(plugin.memory_jobs);
        for (const char *name; !is_found && (name = g_dir_read_name(plugin.memory_jobs));) {
            is_found = g_str_has_suffix(name, FETCH_JOB_SUFFIX);
        }
    }
    return is_found;
}

static void *fill_and_exit(G_GNUC_UNUSED void *opaque)
{
    struct halite_error err;

    if (!halite_lazy_disk_fill(plugin.lazy, is_memory_being_fetched, &err)) {
        give_up(&err);
    }
    _exit(EXIT_SUCCESS);
}

static int start(void)
{
    struct halite_error err;
    pthread_t thread;

    /* A core would hold keys and credentials. */
    prctl(PR_SET_DUMPABLE, 0);
    setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
    if (!open_disk(&err) ||
        (plugin.lazy && !halite_thread_start(&thread, "halite-sync", fill_and_exit, NULL, &err))) {
        give_up(&err);
    }
    return 0;
}

static int is_other_chunk(const void *chunk, const void *entry)
{
    return ((const struct kept_chunk *)chunk)->entry != *(const size_t *)entry;
}

static bool read_unkept(size_t entry, void *buffer, size_t length, uint64_t offset,
                        struct halite_error *err)
{
    g_mutex_lock(&kept_mutex);
    GList *link = g_queue_find_custom(&kept, &entry, is_other_chunk);
    g_autofree struct kept_chunk *chunk = link ? link->data : NULL;

    if (link) {
        g_queue_delete_link(&kept, link);
    } else {
        g_mutex_unlock(&kept_mutex);
        chunk = g_new(struct kept_chunk, 1);
        chunk->entry = entry;
        if (!halite_chunk_map_fetch(plugin.map, entry, chunk->bytes, err)) {
            log_note(err->message);
            return false;
        }
        g_mutex_lock(&kept_mutex);
    }
    memcpy(buffer, chunk->bytes + offset % HALITE_CHUNK_BYTES, length);
    g_queue_push_head(&kept, g_steal_pointer(&chunk));
    chunk = kept.length > KEPT_CHUNKS ? g_queue_pop_tail(&kept) : NULL;
    g_mutex_unlock(&kept_mutex);
    return true;
}

/* The stretch from `offset` that is all in one chunk, or else all zeros. */
struct stretch {
    size_t entry;
    uint64_t bytes;
    bool is_zero;
};

static struct stretch find_stretch(uint64_t offset, uint64_t end)
{
    size_t entry = halite_chunk_map_seek(plugin.map, offset);
    struct halite_disk_range range = halite_chunk_map_range(plugin.map, entry);
    bool is_zero = offset < range.start;

    return (struct stretch){ entry, MIN(is_zero ? range.start : range.end, end) - offset, is_zero };
}

static int read_range(G_GNUC_UNUSED void *handle, void *buffer, uint32_t count, uint64_t offset,
                      G_GNUC_UNUSED uint32_t flags)
{
    struct halite_error err;
    struct stretch s;

    for (uint64_t at = offset; at < offset + count; at += s.bytes) {
        uint8_t *to = (uint8_t *)buffer + (at - offset);

        s = find_stretch(at, offset + count);
        if (s.is_zero) {
            memset(to, 0, s.bytes);
        } else if (plugin.lazy ? !halite_lazy_disk_read(plugin.lazy, s.entry, to, s.bytes, at, &err)
                               : !read_unkept(s.entry, to, s.bytes, at, &err)) {
            nbdkit_set_error(EIO);
            return -1;
        }
    }
    return 0;
}

static int list_extents(G_GNUC_UNUSED void *handle, uint32_t count, uint64_t offset,
                        G_GNUC_UNUSED uint32_t flags, struct nbdkit_extents *extents)
{
    struct stretch s;

    for (uint64_t at = offset; at < offset + count; at += s.bytes) {
        s = find_stretch(at, offset + count);
        if (nbdkit_add_extent(extents, at, s.bytes,
                              s.is_zero ? NBDKIT_EXTENT_HOLE | NBDKIT_EXTENT_ZERO : 0) < 0) {
            return -1;
        }
    }
    return 0;
}

static void *open_connection(G_GNUC_UNUSED int is_read_only)
{
    return NBDKIT_HANDLE_NOT_NEEDED;
}

static int64_t get_size(G_GNUC_UNUSED void *handle)
{
    return (int64_t)plugin.part->digest.disk_bytes;
}

static struct nbdkit_plugin description = {
    .name = "halite",
    .version = HALITE_VERSION,
    .description = "For the halite program's own use; see halite-export-disk(1).",
    .config = configure,
    .after_fork = start,
    .open = open_connection,
    .get_size = get_size,
    .pread = read_range,
    .extents = list_extents,
};

struct nbdkit_plugin *plugin_init(void);
NBDKIT_REGISTER_PLUGIN(description)
