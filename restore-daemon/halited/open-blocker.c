/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/halited/open-blocker.h"

#include <errno.h>
#include <sys/fsuid.h>
#include <sys/stat.h>

#include "halite/base/util.h"
#include "halite/host/guard.h"
#include "restore-daemon/halited/log.h"
#include "restore-daemon/halited/sandbox.h"

static _Noreturn void run(int group, int socket, bool has_leases)
{
    struct halite_error err;

    sandbox_detach("halite-blocker");
    if (dup2(group, STDIN_FILENO) < 0 || dup2(socket, STDOUT_FILENO) < 0 ||
        close_range(STDERR_FILENO + 1, ~0U, 0) < 0) {
        _exit(EXIT_FAILURE);
    }
    if (!sandbox_seal_open_blocker(has_leases, &err)) {
        log_line("cannot block writers of an image: %s", err.message);
        _exit(EXIT_FAILURE);
    }
    close(STDERR_FILENO);
    halite_guard_run(STDIN_FILENO, STDOUT_FILENO);
    _exit(EXIT_SUCCESS);
}

static int fork_open_blocker(int image_fd, bool has_leases, struct halite_error *err)
{
    int ends[2];
    AUTO_CLOSE int group = halite_guard_new(image_fd, ends, err);

    if (group < 0) {
        return -1;
    }
    AUTO_CLOSE int theirs = ends[0], ours = ends[1];
    pid_t pid = fork();

    if (pid == 0) {
        run(group, ours, has_leases);
    }
    if (pid < 0) {
        return halite_fail_errno_fd(err, errno,
                                    "cannot start the process that blocks writers of the image");
    }
    return take_fd(&theirs);
}

int open_blocker_start(int image_fd, bool has_leases, struct halite_error *err)
{
    struct stat status;

    if (fstat(image_fd, &status) < 0) {
        return halite_fail_errno_fd(err, errno, "cannot examine the image");
    }
    /* Each event opens the file, which an NFS server may allow its owner and refuse root. */
    uid_t uid = (uid_t)setfsuid(status.st_uid);
    int socket = fork_open_blocker(image_fd, has_leases, err);

    setfsuid(uid);
    return socket;
}
