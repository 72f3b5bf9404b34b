/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/guard.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/fanotify.h>
#include <sys/socket.h>

#include "halite/base/util.h"
#include "halite/host/lease.h"

int halite_guard_new(int fd, struct halite_error *err)
{
    /* An event that does not fit in a limited queue is let through. */
    AUTO_CLOSE int group =
        fanotify_init(FAN_CLASS_CONTENT | FAN_CLOEXEC | FAN_NONBLOCK | FAN_UNLIMITED_QUEUE,
                      O_RDONLY | O_NONBLOCK | O_CLOEXEC);

    if (group < 0 || fanotify_mark(group, FAN_MARK_ADD, FAN_OPEN_PERM, fd, NULL) < 0) {
        halite_error_set_errno(err, errno, "cannot guard the image with fanotify");
        return -1;
    }
    return take_fd(&group);
}

/* Returns a description of the file that stands for one waiting open, or -1. */
static int next_open(int group)
{
    struct fanotify_event_metadata event;

    return read(group, &event, sizeof(event)) == sizeof(event) ? event.fd : -1;
}

static void let_through(int group, int opened)
{
    struct fanotify_response response = { .fd = opened, .response = FAN_ALLOW };

    /* The probe's lease goes first. The write fails only if the opener has been killed. */
    close(opened);
    (void)!write(group, &response, sizeof(response));
}

void halite_guard_run(int group, int socket)
{
    struct pollfd fds[] = { { socket, POLLRDHUP, 0 }, { group, POLLIN, 0 } };
    int writer = -1;

    while (poll(fds, writer < 0 ? 2 : 1, -1) < 0 || !fds[0].revents) {
        int opened = writer < 0 ? next_open(group) : -1;

        /* The kernel counts a writer before it asks us, and leases no file that has one. */
        if (opened >= 0 && halite_lease_set(opened) == 0) {
            let_through(group, opened);
        } else if (opened >= 0) {
            writer = opened;
            send(socket, "w", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
        }
    }
    close_fd(&writer);
}
