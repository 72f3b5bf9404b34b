/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/guard.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/fanotify.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "halite/base/io.h"
#include "halite/base/util.h"
#include "halite/host/lease.h"

/* Further opens wait unseen, behind these. */
#define MAX_HELD 16u
#define RECHECK_MS 20

int halite_guard_new(int fd, int ends[2], struct halite_error *err)
{
    /* An event that does not fit in a limited queue is let through. */
    AUTO_CLOSE int group = fanotify_init(FAN_CLASS_CONTENT | FAN_CLOEXEC | FAN_NONBLOCK |
                                             FAN_UNLIMITED_QUEUE | FAN_REPORT_TID,
                                         O_RDONLY | O_NONBLOCK | O_CLOEXEC);

    if (group < 0 || fanotify_mark(group, FAN_MARK_ADD, FAN_OPEN_PERM, fd, NULL) < 0) {
        return halite_fail_errno_fd(err, errno, "cannot guard the image with fanotify%s",
                                    errno == EMFILE ? " (raise fs.fanotify.max_user_groups)" : "");
    }
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0) {
        return halite_fail_errno_fd(err, errno, "cannot make a socket for the guard");
    }
    return take_fd(&group);
}

/* Whether the thread sleeps in a call that opens a file only to read it. Takes CAP_SYS_PTRACE. */
static bool opens_to_read(pid_t thread)
{
    char path[32], text[256], *at = text;
    unsigned long words[4]; /* The call, and its first arguments. */

    snprintf(path, sizeof(path), "/proc/%d/syscall", thread);
    if (!halite_read_text(path, text, sizeof(text))) {
        return false;
    }
    for (size_t i = 0; i < ARRAY_COUNT(words); i++) {
        words[i] = strtoul(at, &at, 0);
    }
    return (words[0] == SYS_openat && !(words[3] & (O_ACCMODE | O_TRUNC))) ||
           (words[0] == SYS_open && !(words[2] & (O_ACCMODE | O_TRUNC)));
}

static bool let_reader_through(int group, const struct fanotify_event_metadata *event)
{
    struct fanotify_response response = { .fd = event->fd, .response = FAN_ALLOW };

    /* The kernel counts a writer before it asks us, and leases no file that has one. */
    if (halite_lease_set(event->fd, F_RDLCK) < 0 && !opens_to_read(event->pid)) {
        return false;
    }
    /* The probe's lease goes first. The write fails only if the opener has been killed. */
    close(event->fd);
    (void)!write(group, &response, sizeof(response));
    return true;
}

void halite_guard_run(int group, int socket)
{
    struct pollfd fds[] = { { socket, POLLRDHUP, 0 }, { group, POLLIN, 0 } };
    struct fanotify_event_metadata held[MAX_HELD];
    unsigned count = 0;
    uint64_t since_us = 0; /* When it last held nobody. */
    bool has_told = false;

    while (!fds[0].revents) {
        /* A reader may not have been asleep yet, or a writer before it may have been killed. */
        poll(fds, count < MAX_HELD ? 2 : 1, count ? RECHECK_MS : -1);
        if (!count) {
            since_us = halite_now_us();
        }
        if (count < MAX_HELD && read(group, &held[count], sizeof(*held)) == sizeof(*held) &&
            held[count].fd >= 0) {
            count++;
        }
        for (unsigned i = count; i-- > 0;) {
            if (let_reader_through(group, &held[i])) {
                held[i] = held[--count];
            }
        }
        if (count && !has_told && halite_now_us() - since_us >= RECHECK_MS * UINT64_C(1000)) {
            has_told = send(socket, "w", 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1;
        }
    }
    while (count) {
        close(held[--count].fd);
    }
}
