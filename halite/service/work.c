/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/service/work.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <sys/pidfd.h>
#include <sys/prctl.h>

int work_await_process(pid_t pid)
{
    int fd = pidfd_open(pid, 0);

    return fd >= 0 ? fd : WORK_LATER;
}

pid_t work_start(const char *kind, const char *uuid, int input_fd, struct halite_error *err)
{
    const char *argv[] = { "/proc/self/exe", "halite", "serve", "--worker", kind, uuid, NULL };
    g_autoptr(GError) error = NULL;
    GPid pid = 0;

    if (!g_spawn_async_with_fds(NULL, (char **)argv, NULL,
                                G_SPAWN_FILE_AND_ARGV_ZERO | G_SPAWN_DO_NOT_REAP_CHILD, NULL, NULL,
                                &pid, input_fd, -1, -1, &error)) {
        halite_error_set(err, HALITE_IO, "cannot start a worker: %s", error->message);
    }
    return pid;
}

int work_spawn(const struct work_kind *kind, const char *uuid, struct halite_error *err)
{
    pid_t pid = work_start(kind->name, uuid, -1, err);

    return pid ? work_await_process(pid) : WORK_FAILED;
}

/* Others run as that user too, and may not look into this process. */
bool work_drop_privileges(struct halite_error *err)
{
    const struct passwd *user = getpwnam("nobody");

    if (!user) {
        return halite_fail(err, HALITE_UNSUPPORTED, "there is no user 'nobody'");
    }
    return (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && chdir("/") == 0 &&
            setgroups(0, NULL) == 0 && setgid(user->pw_gid) == 0 && setuid(user->pw_uid) == 0 &&
            prctl(PR_SET_DUMPABLE, 0) == 0) ||
           halite_fail_errno(err, errno, "cannot become the user 'nobody'");
}
