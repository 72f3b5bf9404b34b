/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/halited/uffd-holder.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>

#include "halite/base/util.h"
#include "halite/host/uffd.h"
#include "restore-daemon/halited/log.h"

#define LOOK_MS 1000

/* The file stays that process's, whichever has its pid later. */
static int open_statm_of_peer(int socket, struct halite_error *err)
{
    char path[32];

    snprintf(path, sizeof(path), "/proc/%d/statm", halite_socket_peer(socket).pid);
    int fd = open(path, O_RDONLY | O_CLOEXEC);

    if (fd < 0) {
        halite_error_set_errno(err, errno, "cannot open %s, to see when QEMU exits", path);
    }
    return fd;
}

/* A process that exits gives up its memory, whose size is then 0, before it closes its files. */
static bool is_dying(int statm)
{
    char digit;

    return pread(statm, &digit, 1, 0) == 1 ? digit == '0' : errno == ESRCH;
}

static _Noreturn void watch(int socket, int uffd, int statm, const struct halite_message *request,
                            struct identity identity)
{
    struct pollfd connection = { socket, POLLRDHUP, 0 };
    struct halite_error err;

    sandbox_detach("halite-uffd");
    if (!sandbox_drop_privileges(identity, &err) || !sandbox_seal_uffd_holder(&err)) {
        log_line("cannot hold a guest's userfaultfd: %s", err.message);
        _exit(EXIT_FAILURE);
    }
    close(STDOUT_FILENO);
    close(STDERR_FILENO);
    /*
     * A client that dies may not get as far as hanging up, if vhost's thread waits for a page. Its
     * own threads, which must not read zeros, have one more turn in which to end.
     */
    for (bool was_dying = false; poll(&connection, 1, LOOK_MS) <= 0 && !was_dying;) {
        was_dying = is_dying(statm);
    }
    /* A client that lives may have registered RAM anew, and undoing that would give it zeros. */
    if (is_dying(statm)) {
        for (uint32_t i = 0; i < request->hold.range_count; i++) {
            halite_uffd_unregister(uffd, request->hold.ranges[i].address,
                                   request->hold.ranges[i].bytes);
        }
    }
    _exit(EXIT_SUCCESS);
}

bool uffd_holder_start(int socket, int uffd, const struct halite_message *request,
                       struct identity identity, struct halite_error *err)
{
    AUTO_CLOSE int statm = open_statm_of_peer(socket, err);

    if (statm < 0) {
        return false;
    }
    pid_t pid = fork();

    if (pid == 0) {
        watch(socket, uffd, statm, request, identity);
    }
    return pid > 0 ||
           halite_fail_errno(err, errno,
                             "cannot start the process that holds the guest's userfaultfd");
}
