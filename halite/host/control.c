/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/control.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "halite/base/util.h"

#define BACKLOG 16
#define REQUEST_TIMEOUT_MS 1000
#define REPORT_TIMEOUT_S 10

/* A report of another layout would get another name. */
static socklen_t address_of(pid_t pid, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){ .sun_family = AF_UNIX };
    return offsetof(struct sockaddr_un, sun_path) + 1 +
           snprintf(address->sun_path + 1, sizeof(address->sun_path) - 1, "halite/restore/%d", pid);
}

static bool peer_of(int socket, struct ucred *peer)
{
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, peer, &(socklen_t){ sizeof(*peer) }) == 0;
}

int halite_control_listen(struct halite_error *err)
{
    AUTO_CLOSE int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    struct sockaddr_un address;
    socklen_t length = address_of(getpid(), &address);

    if (listener < 0 || bind(listener, (struct sockaddr *)&address, length) < 0 ||
        listen(listener, BACKLOG) < 0) {
        halite_error_set_errno(err, errno, "cannot listen for 'halite recover'");
        return -1;
    }
    return take_fd(&listener);
}

int halite_control_answer(int listener, const struct halite_control_report *report, bool is_hungry,
                          bool *is_feed)
{
    AUTO_CLOSE int client = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    struct ucred peer;
    char request;

    if (client < 0 || !peer_of(client, &peer) || (peer.uid != 0 && peer.uid != geteuid()) ||
        poll(&(struct pollfd){ client, POLLIN, 0 }, 1, REQUEST_TIMEOUT_MS) < 1 ||
        recv(client, &request, 1, MSG_DONTWAIT) != 1 ||
        (request == HALITE_CONTROL_FEED && !is_hungry) ||
        send(client, report, sizeof(*report), MSG_DONTWAIT | MSG_NOSIGNAL) != sizeof(*report)) {
        return -1;
    }
    *is_feed = request == HALITE_CONTROL_FEED;
    /* Under libvirt other guests' QEMUs share our user, and must not feed this one memory. */
    return (*is_feed || request == HALITE_CONTROL_OFFER) && peer.uid == 0 ? take_fd(&client) : -1;
}

static bool set_timeout(int socket, time_t seconds)
{
    struct timeval timeout = { .tv_sec = seconds };

    return setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)) == 0 &&
           setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) == 0;
}

static bool exchange(int server, pid_t pid, char request, struct halite_control_report *report,
                     struct halite_error *err)
{
    struct sockaddr_un address;
    socklen_t length = address_of(pid, &address);
    struct ucred peer;

    if (server < 0 || !set_timeout(server, REPORT_TIMEOUT_S) ||
        connect(server, (struct sockaddr *)&address, length) < 0 || !peer_of(server, &peer)) {
        return halite_fail_errno(err, errno, "cannot reach QEMU's restore");
    }
    /* Anyone can take the name, and an offer would hand them the guest's memory. */
    if (peer.pid != pid) {
        return halite_fail(err, HALITE_INVALID, "process %d has taken the name of QEMU's socket",
                           peer.pid);
    }
    if (send(server, &request, 1, MSG_NOSIGNAL) != 1 ||
        recv(server, report, sizeof(*report), MSG_WAITALL) != sizeof(*report) ||
        !set_timeout(server, 0)) {
        return halite_fail(err, HALITE_IO,
                           "QEMU's restore gave no answer; it has just ended, or "
                           "this user is neither root nor QEMU's");
    }
    report->cause[sizeof(report->cause) - 1] = report->waiting[sizeof(report->waiting) - 1] = 0;
    return true;
}

int halite_control_call(pid_t pid, enum halite_control_request request,
                        struct halite_control_report *report, struct halite_error *err)
{
    AUTO_CLOSE int server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

    return exchange(server, pid, (char)request, report, err) ? take_fd(&server) : -1;
}
