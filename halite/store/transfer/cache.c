/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The directory's flock is held while it changes. A file's users hold a shared flock on it. */
#include "halite/store/transfer/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "halite/store/transfer/remote-kind.h"

static int open_entry(int directory, const char *name, int flags)
{
    return openat(directory, name, flags | O_RDWR | O_NOFOLLOW | O_CLOEXEC, 0600);
}

/* Whoever else could put a file there could read the guest memory that went into it. */
static bool is_private(int directory)
{
    struct stat status;

    return fstat(directory, &status) == 0 && status.st_uid == geteuid() &&
           !(status.st_mode & (S_IWGRP | S_IWOTH));
}

static bool is_idle(int directory, const char *name)
{
    AUTO_CLOSE int fd = open_entry(directory, name, 0);

    return fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0;
}

static int compare_ages(const void *a, const void *b)
{
    int64_t first = (*(struct halite_listed *const *)a)->written_s;
    int64_t second = (*(struct halite_listed *const *)b)->written_s;

    return (first > second) - (first < second);
}

/* Evicts nothing unless that is enough. */
static bool make_room(const struct halite_cache *cache, int directory, uint64_t bytes)
{
    g_autoptr(GDir) names = g_dir_open(cache->directory, 0, NULL);
    g_autoptr(GPtrArray) idle = g_ptr_array_new_with_free_func(g_free);
    uint64_t idle_bytes = 0;

    for (const char *name; names && (name = g_dir_read_name(names));) {
        struct stat status;

        if (strspn(name, "0123456789abcdef") != 2 * HALITE_HASH_BYTES ||
            fstatat(directory, name, &status, AT_SYMLINK_NOFOLLOW) < 0) {
            continue;
        }
        if (is_idle(directory, name)) {
            halite_listing_add(idle, name, status.st_size, status.st_mtime);
            idle_bytes += status.st_size;
        } else {
            bytes += status.st_size;
        }
    }
    if (!names || bytes > cache->max_bytes) {
        return false;
    }
    g_ptr_array_sort(idle, compare_ages);
    for (guint i = 0; i < idle->len && idle_bytes > cache->max_bytes - bytes; i++) {
        const struct halite_listed *oldest = idle->pdata[i];

        idle_bytes -= unlinkat(directory, oldest->name, 0) == 0 ? oldest->bytes : 0;
    }
    return idle_bytes <= cache->max_bytes - bytes;
}

int halite_cache_open(const struct halite_cache *cache, const char *name, uint64_t bytes)
{
    AUTO_CLOSE int directory = open(cache->directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (directory < 0 || !is_private(directory) || flock(directory, LOCK_EX) < 0) {
        return -1;
    }
    AUTO_CLOSE int fd = open_entry(directory, name, 0);

    if (fd < 0 && cache->admits && make_room(cache, directory, bytes)) {
        fd = open_entry(directory, name, O_CREAT);
    }
    if (fd < 0 || flock(fd, LOCK_SH) < 0 || ftruncate(fd, (off_t)bytes) < 0) {
        return -1;
    }
    futimens(fd, NULL);
    return take_fd(&fd);
}
