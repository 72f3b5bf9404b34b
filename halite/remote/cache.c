/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The directory's flock is held while it changes. A file's users hold a shared flock on it. */
#include "halite/remote/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "halite/remote/storage/remote-kind.h"

#define NAME "^[0-9a-f]{64}-[0-9]+"
#define SUFFIX ".1"

static bool is_entry(const char *name, const char *pattern)
{
    return g_regex_match_simple(pattern, name, G_REGEX_RAW | G_REGEX_DOLLAR_ENDONLY, 0);
}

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

        if (!is_entry(name, NAME "\\" SUFFIX "$") ||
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

static void remove_entry(const struct halite_cache *cache, const char *name, const char *suffix)
{
    g_autofree char *path = g_strconcat(cache->directory, "/", name, suffix, NULL);

    unlink(path);
}

void halite_cache_evict(const struct halite_cache *cache, const char *name)
{
    remove_entry(cache, name, SUFFIX);
}

void halite_cache_purge(const struct halite_cache *cache)
{
    g_autoptr(GDir) names = g_dir_open(cache->directory, 0, NULL);

    for (const char *name; names && (name = g_dir_read_name(names));) {
        if (is_entry(name, NAME "$")) {
            remove_entry(cache, name, "");
        }
    }
}

int halite_cache_open(const struct halite_cache *cache, const char *name, uint64_t bytes)
{
    g_autofree char *file = g_strconcat(name, SUFFIX, NULL);
    AUTO_CLOSE int directory = open(cache->directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (directory < 0 || !is_private(directory) || flock(directory, LOCK_EX) < 0) {
        return -1;
    }
    AUTO_CLOSE int fd = open_entry(directory, file, 0);

    if (fd < 0 && cache->may_add && make_room(cache, directory, bytes)) {
        fd = open_entry(directory, file, O_CREAT);
    }
    if (fd < 0 || flock(fd, LOCK_SH) < 0 || ftruncate(fd, (off_t)bytes) < 0) {
        return -1;
    }
    futimens(fd, NULL);
    return take_fd(&fd);
}
