/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/iohelper.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/stat.h>

#include "halite/base/util.h"

#define PROGRAM "libvirt_iohelper"

static bool is_only_for_reading(int fd)
{
    return (fcntl(fd, F_GETFL) & (O_ACCMODE | O_PATH)) == O_RDONLY;
}

/* Whether the last part of a process's link is `name`. To follow it could hang on dead storage. */
static bool links_to(long pid, const char *link, const char *name)
{
    char path[64], target[PATH_MAX] = "";

    snprintf(path, sizeof(path), "/proc/%ld/%s", pid, link);
    return readlink(path, target, sizeof(target) - 1) > 0 && strcmp(basename(target), name) == 0;
}

/* Any other program may pass on less than it reads. */
static bool is_helper(long pid, const struct stat *pipe)
{
    char name[32];

    snprintf(name, sizeof(name), "pipe:[%ju]", (uintmax_t)pipe->st_ino);
    return links_to(pid, "exe", PROGRAM) && links_to(pid, "fd/1", name);
}

/* Returns 0 if there is none. */
static long find_helper(const struct stat *pipe)
{
    DIR *processes = opendir("/proc");
    long found = 0;

    if (!processes) {
        return 0;
    }
    for (const struct dirent *entry; !found && (entry = readdir(processes));) {
        long pid = strtol(entry->d_name, NULL, 10);

        found = pid > 0 && is_helper(pid, pipe) ? pid : 0;
    }
    closedir(processes);
    return found;
}

static bool is_same_file(int fd, const struct stat *other)
{
    struct stat status;

    return fstat(fd, &status) == 0 && status.st_dev == other->st_dev &&
           status.st_ino == other->st_ino;
}

/*
 * Anyone can give a program the helper's name, and have it run a privileged one while we look. So
 * only a pipe that root made leads to the file of another user.
 */
static bool may_be_given(int fd, const struct stat *pipe)
{
    struct stat file;

    return is_only_for_reading(fd) && fstat(fd, &file) == 0 && S_ISREG(file.st_mode) &&
           (pipe->st_uid == 0 || pipe->st_uid == file.st_uid);
}

int halite_iohelper_get_file(int pipe_fd, struct halite_error *err)
{
    struct stat pipe;

    if (!is_only_for_reading(pipe_fd) || fstat(pipe_fd, &pipe) < 0 || !S_ISFIFO(pipe.st_mode)) {
        return halite_fail_fd(err, HALITE_INVALID, "that is not the reading end of a pipe");
    }
    /* Looking would only fill the audit log of a confined process. */
    if (geteuid() != 0 && geteuid() != pipe.st_uid) {
        return halite_fail_fd(err, HALITE_UNSUPPORTED,
                              "only root can tell what writes to the pipe");
    }
    long pid = find_helper(&pipe);
    AUTO_CLOSE int pidfd = pid ? pidfd_open(pid, 0) : -1;

    /* Again, since the id may have passed to another process before it was opened. */
    if (pidfd < 0 || !is_helper(pid, &pipe)) {
        return halite_fail_fd(err, HALITE_FOREIGN, "the pipe does not come from " PROGRAM);
    }
    AUTO_CLOSE int output = pidfd_getfd(pidfd, STDOUT_FILENO, 0);
    AUTO_CLOSE int file = output < 0 ? -1 : pidfd_getfd(pidfd, STDIN_FILENO, 0);

    if (file < 0) {
        return halite_fail_errno_fd(err, errno, "cannot get the file from " PROGRAM);
    }
    return is_same_file(output, &pipe) && may_be_given(file, &pipe)
               ? take_fd(&file)
               : halite_fail_fd(err, HALITE_UNSUPPORTED,
                                PROGRAM " does not read a regular file of the user who started it");
}

bool halite_iohelper_finish(int pipe_fd, int file_fd, struct halite_error *err)
{
    char discarded[64 * KIB];

    /* Each time, because a read that the helper had begun can move the position back. */
    for (ssize_t count = 1; count;) {
        if (lseek(file_fd, 0, SEEK_END) < 0 ||
            ((count = read(pipe_fd, discarded, sizeof(discarded))) < 0 && errno != EINTR)) {
            return halite_fail_errno(err, errno, "cannot make " PROGRAM " finish");
        }
    }
    return true;
}
