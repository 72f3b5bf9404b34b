/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A directory as a remote. A key is a file's path in it; no link below it is followed. */
#include "halite/remote/storage/remote-kind.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "halite/base/io.h"
#include "halite/base/output.h"
#include "halite/base/threads.h"
#include "halite/remote/storage/bandwidth.h"

#define PIECE_BYTES (4 * MIB)

struct directory {
    struct halite_remote remote;
    int fd;
};

G_DEFINE_AUTOPTR_CLEANUP_FUNC(DIR, closedir)

static bool fail(struct halite_remote *remote, const char *verb, const char *key,
                 struct halite_error *err)
{
    return halite_fail_errno(err, errno, "cannot %s %s/%s", verb, remote->url, key);
}

/* Opens the folder that holds `key`, and points *name at the key's last component. */
static int open_folder(struct halite_remote *remote, const char *key, bool creates,
                       const char **name)
{
    int fd = fcntl(((struct directory *)remote)->fd, F_DUPFD_CLOEXEC, 0);

    for (const char *slash; fd >= 0 && (slash = strchr(key, '/')); key = slash + 1) {
        g_autofree char *part = g_strndup(key, (size_t)(slash - key));
        AUTO_CLOSE int parent = fd;

        if (creates && (mkdirat(parent, part, 0700) == 0 ? fsync(parent) < 0 : errno != EEXIST)) {
            return -1;
        }
        fd = openat(parent, part, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    }
    *name = key;
    return fd;
}

/* Returns the fd of the key's folder, or -1. Anything but a plain file is as good as nothing. */
static int find_file(struct halite_remote *remote, const char *key, const char **name,
                     struct stat *status)
{
    AUTO_CLOSE int folder = open_folder(remote, key, false, name);

    if (folder < 0 || fstatat(folder, *name, status, AT_SYMLINK_NOFOLLOW) < 0) {
        return -1;
    }
    errno = ENOENT;
    return S_ISREG(status->st_mode) ? take_fd(&folder) : -1;
}

static bool directory_has(struct halite_remote *remote, const char *key,
                          struct halite_stored *stored, struct halite_error *err)
{
    struct stat status;
    const char *name;
    AUTO_CLOSE int folder = find_file(remote, key, &name, &status);

    if (folder < 0) {
        return fail(remote, "read", key, err);
    }
    *stored = (struct halite_stored){ (uint64_t)status.st_size, .written_s = status.st_mtime };
    return true;
}

static bool directory_put(struct halite_remote *remote, const char *key,
                          const struct halite_body *body, struct halite_error *err)
{
    const char *name;
    AUTO_CLOSE int folder = open_folder(remote, key, true, &name);

    if (folder < 0) {
        return fail(remote, "write", key, err);
    }
    AUTO(halite_output) *output = halite_output_open_at(folder, name, err);
    g_autofree uint8_t *buffer = g_malloc(MIN(body->bytes, PIECE_BYTES));
    bool is_written = output;

    for (uint64_t at = 0; is_written && at < body->bytes; at += PIECE_BYTES) {
        size_t length = MIN(body->bytes - at, PIECE_BYTES);

        if (!body->read(body->opaque, buffer, length, at, err)) {
            return false;
        }
        halite_bandwidth_spend(length);
        is_written = halite_write_all(halite_output_fd(output), buffer, length, err);
    }
    return (is_written && halite_output_commit(output, err)) ||
           halite_fail_prefix(err, "%s", remote->url);
}

static bool directory_get(struct halite_remote *remote, const char *key, void *buffer,
                          size_t length, uint64_t offset, size_t *done, struct halite_error *err)
{
    struct stat status;
    const char *name;
    AUTO_CLOSE int folder = find_file(remote, key, &name, &status);
    AUTO_CLOSE int fd =
        folder < 0
            ? -1
            : openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);

    if (fd < 0) {
        return fail(remote, "read", key, err);
    }
    *done = MIN(length, (uint64_t)status.st_size - MIN(offset, (uint64_t)status.st_size));
    halite_bandwidth_spend(*done);
    return halite_read_at(fd, buffer, *done, offset, err) ||
           halite_fail_prefix(err, "%s/%s", remote->url, key);
}

static bool is_temporary(const char *name)
{
    return g_str_has_prefix(name, ".halite-") &&
           g_regex_match_simple("-[0-9a-f]{16}\\z", name, G_REGEX_RAW, 0);
}

/* Of `folder`/`within`. No key's name starts with a dot, but that of a file being written may. */
static bool list_folder(struct halite_remote *remote, const char *folder, const char *within,
                        bool is_hidden, GPtrArray *files, GPtrArray *folders,
                        struct halite_error *err)
{
    g_autofree char *key = g_strconcat(folder, "/", within, NULL);
    const char *name;
    int fd = open_folder(remote, key, false, &name);
    g_autoptr(DIR) stream = fd < 0 ? NULL : fdopendir(fd);

    if (!stream && errno == ENOENT) {
        return true;
    }
    for (struct dirent *entry; stream && (errno = 0, entry = readdir(stream));) {
        g_autofree char *path = g_strconcat(within, entry->d_name, NULL);
        struct stat status;

        if (fstatat(fd, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) < 0) {
            if (errno != ENOENT) {
                break;
            }
        } else if (!S_ISDIR(status.st_mode)) {
            if (is_hidden ? is_temporary(entry->d_name) : *entry->d_name != '.') {
                halite_listing_add(files, path, status.st_size, status.st_mtime);
            }
        } else if (folders && *entry->d_name != '.') {
            g_ptr_array_add(folders, g_strconcat(path, "/", NULL));
        }
    }
    return !errno || fail(remote, "list", key, err);
}

static GPtrArray *list_files(struct halite_remote *remote, const char *folder, bool is_hidden,
                             struct halite_error *err)
{
    g_autoptr(GPtrArray) files = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GPtrArray) folders = g_ptr_array_new_with_free_func(g_free);
    bool is_listed = list_folder(remote, folder, "", is_hidden, files, folders, err);

    for (guint i = 0; is_listed && i < folders->len; i++) {
        is_listed = list_folder(remote, folder, folders->pdata[i], is_hidden, files, NULL, err);
    }
    return is_listed ? g_steal_pointer(&files) : NULL;
}

static GPtrArray *directory_list(struct halite_remote *remote, const char *folder,
                                 struct halite_error *err)
{
    return list_files(remote, folder, false, err);
}

static bool directory_remove(struct halite_remote *remote, const char *key,
                             struct halite_error *err)
{
    const char *name;
    AUTO_CLOSE int folder = open_folder(remote, key, false, &name);

    if (folder < 0 || unlinkat(folder, name, 0) < 0) {
        return errno == ENOENT || fail(remote, "remove", key, err);
    }
    return halite_sync(folder, err);
}

static bool directory_abort_puts(struct halite_remote *remote, const char *folder,
                                 G_GNUC_UNUSED GHashTable *keys, struct halite_error *err)
{
    g_autoptr(GPtrArray) files = list_files(remote, folder, true, err);

    FOR_EACH (const struct halite_listed, file, files) {
        g_autofree char *key = g_strconcat(folder, "/", file->name, NULL);

        if (!directory_remove(remote, key, err)) {
            return false;
        }
    }
    return files;
}

static void directory_free(struct halite_remote *remote)
{
    close(((struct directory *)remote)->fd);
    g_free(remote->url);
    g_free(remote);
}

struct halite_remote *halite_directory_open(const char *url, bool creates, struct halite_error *err)
{
    g_autofree char *host = NULL;
    g_autofree char *path =
        halite_is_url(url) ? g_filename_from_uri(url, &host, NULL) : g_strdup(url);

    if (!path || (host && !g_str_equal(host, "localhost"))) {
        return halite_fail_null(
            err, HALITE_UNSUPPORTED,
            "%s is neither s3://BUCKET/PATH nor a directory of this host; mount it, "
            "and name the mount point",
            url);
    }
    bool is_new = creates && mkdir(path, 0700) == 0;
    AUTO_CLOSE int fd =
        creates && !is_new && errno != EEXIST ? -1 : open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    AUTO_CLOSE int parent = is_new && fd >= 0 ? openat(fd, "..", O_RDONLY | O_CLOEXEC) : -1;

    if (fd < 0) {
        halite_error_set_errno(err, errno, "cannot %s the directory %s", creates ? "make" : "open",
                               path);
        if (creates && err->os_errno == ENOENT) {
            halite_error_advise(err, "make or mount its parent first");
        }
        return NULL;
    }
    if (parent >= 0 && !halite_sync(parent, err)) {
        return NULL;
    }
    struct directory directory = {
        { g_canonicalize_filename(path, NULL), directory_has, directory_put, directory_get,
          directory_list, directory_remove, directory_free, directory_abort_puts,
          .width = halite_threads_default_count() },
        take_fd(&fd),
    };

    return g_memdup2(&directory, sizeof(directory));
}
