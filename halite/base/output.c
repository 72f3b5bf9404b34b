/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/base/output.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "halite/base/io.h"
#include "halite/base/util.h"

struct halite_output {
    int fd;
    int directory_fd; /* -1 when writing straight to a FIFO or device. */
    char *path;       /* With symbolic links resolved. */
    const char *name; /* Its last component. */
    char temporary_name[32];
    bool has_temporary_name;
};

static void open_temporary(struct halite_output *output, int at_fd)
{
    char *slash = strrchr(output->path, '/');
    AUTO_FREE char *directory =
        slash ? strndup(output->path, (size_t)(slash - output->path) + 1) : strdup(".");
    uint64_t random;

    if (!directory || getrandom(&random, sizeof(random), 0) != sizeof(random)) {
        return;
    }
    snprintf(output->temporary_name, sizeof(output->temporary_name), ".halite-%016" PRIx64, random);
    output->name = slash ? slash + 1 : output->path;
    if (!*output->name || strlen(output->name) > NAME_MAX) {
        errno = *output->name ? ENAMETOOLONG : ENOENT;
        return;
    }
    output->directory_fd = openat(at_fd, directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (output->directory_fd < 0) {
        return;
    }
    /* Giving an unnamed file a name takes /proc. */
    if (access("/proc/self/fd", X_OK) == 0) {
        output->fd = openat(output->directory_fd, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    }
    if (output->fd < 0) {
        output->fd = openat(output->directory_fd, output->temporary_name,
                            O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
        output->has_temporary_name = output->fd >= 0;
    }
}

static struct halite_output *output_open(int at_fd, const char *path, bool follows,
                                         struct halite_error *err)
{
    AUTO(halite_output) *output = halite_alloc(1, sizeof(*output), err);
    struct stat status;

    if (!output) {
        return NULL;
    }
    output->fd = output->directory_fd = -1;
    if (follows && stat(path, &status) == 0 && !S_ISREG(status.st_mode)) {
        /* Without O_NONBLOCK, a FIFO that nobody reads would hang the caller. */
        output->fd = open(path, O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    } else if ((follows && (output->path = realpath(path, NULL))) ||
               (output->path = strdup(path))) {
        open_temporary(output, at_fd);
    }
    return output->fd >= 0 ? TAKE(output)
                           : halite_fail_errno_null(err, errno, "cannot create %s", path);
}

struct halite_output *halite_output_open(const char *path, struct halite_error *err)
{
    return output_open(AT_FDCWD, path, true, err);
}

struct halite_output *halite_output_open_at(int directory_fd, const char *name,
                                            struct halite_error *err)
{
    return output_open(directory_fd, name, false, err);
}

int halite_output_fd(const struct halite_output *output)
{
    return output->fd;
}

bool halite_output_commit(struct halite_output *output, struct halite_error *err)
{
    int directory = output->directory_fd;

    if (!halite_sync(output->fd, err)) {
        return false;
    }
    if (directory < 0) {
        return true;
    }
    if (!output->has_temporary_name) {
        char link[32];

        snprintf(link, sizeof(link), "/proc/self/fd/%d", output->fd);
        if (linkat(AT_FDCWD, link, directory, output->temporary_name, AT_SYMLINK_FOLLOW) < 0) {
            return halite_fail_errno(err, errno, "cannot create %s", output->path);
        }
        output->has_temporary_name = true;
    }
    if (renameat(directory, output->temporary_name, directory, output->name) < 0) {
        return halite_fail_errno(err, errno, "cannot replace %s", output->path);
    }
    output->has_temporary_name = false;
    return halite_sync(directory, err);
}

void halite_output_free(struct halite_output *output)
{
    if (!output) {
        return;
    }
    if (output->has_temporary_name) {
        unlinkat(output->directory_fd, output->temporary_name, 0);
    }
    close_fd(&output->fd);
    close_fd(&output->directory_fd);
    free(output->path);
    free(output);
}

bool halite_output_store(const char *path, const void *bytes, size_t length,
                         struct halite_error *err)
{
    AUTO(halite_output) *output = halite_output_open(path, err);

    return output && ((halite_write_all(output->fd, bytes, length, err) &&
                       halite_output_commit(output, err)) ||
                      halite_fail_prefix(err, "%s", path));
}
