/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/control.h"

#include <errno.h>
#include <poll.h>

#include "halite/base/fds.h"
#include "halite/base/util.h"

#define REQUEST_TIMEOUT_MS 1000
#define REPORT_TIMEOUT_S 10

/* A report of another layout would get another name. */
static struct halite_address address_of(pid_t pid)
{
    return halite_abstract_address("halite/restore/%d", pid);
}

int halite_control_listen(struct halite_error *err)
{
    int listener = halite_socket_listen(address_of(getpid()), SOCK_STREAM | SOCK_NONBLOCK);

    if (listener < 0) {
        halite_error_set_errno(err, errno, "cannot listen for 'halite recover'");
    }
    return listener;
}

int halite_control_answer(int listener, const struct halite_control_report *report,
                          bool wants_fetcher, bool *is_fetcher)
{
    AUTO_CLOSE int client = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    struct ucred peer = halite_socket_peer(client);
    char request;

    if (client < 0 || (peer.uid != 0 && peer.uid != geteuid()) ||
        poll(&(struct pollfd){ client, POLLIN, 0 }, 1, REQUEST_TIMEOUT_MS) < 1 ||
        recv(client, &request, 1, MSG_DONTWAIT) != 1 ||
        (request == HALITE_CONTROL_FETCHER && !wants_fetcher) ||
        send(client, report, sizeof(*report), MSG_DONTWAIT | MSG_NOSIGNAL) != sizeof(*report)) {
        return -1;
    }
    *is_fetcher = request == HALITE_CONTROL_FETCHER;
    /* Under libvirt other guests' QEMUs share our user, and must not supply its memory. */
    return (*is_fetcher || request == HALITE_CONTROL_OFFER) && peer.uid == 0 ? take_fd(&client)
                                                                             : -1;
}

static bool set_timeout(int socket, time_t seconds)
{
    struct timeval timeout = { .tv_sec = seconds };

    return setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)) == 0 &&
           setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) == 0;
}

int halite_control_call(pid_t pid, enum halite_control_request request,
                        struct halite_control_report *report, struct halite_error *err)
{
    AUTO_CLOSE int server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct halite_address address = address_of(pid);

    /* The timeout comes first, since it bounds the wait for room in the backlog. */
    if (server < 0 || !set_timeout(server, REPORT_TIMEOUT_S) ||
        connect(server, (struct sockaddr *)&address.un, address.length) < 0) {
        return halite_fail_errno_fd(err, errno, "cannot ask QEMU about its restore");
    }
    struct ucred peer = halite_socket_peer(server);

    /* Anyone can take the name, and an offer would hand them the guest's memory. */
    if (peer.pid != pid) {
        return halite_fail_fd(err, HALITE_INVALID,
                              "process %d, which is not the guest's QEMU, listens on the socket of "
                              "its restore; end that process",
                              peer.pid);
    }
    if (send(server, &(char){ (char)request }, 1, MSG_NOSIGNAL) != 1 ||
        recv(server, report, sizeof(*report), MSG_WAITALL) != sizeof(*report) ||
        !set_timeout(server, 0)) {
        return halite_fail_fd(
            err, HALITE_IO,
            "QEMU did not answer about its restore, which may have just ended; try again, as root");
    }
    report->cause[sizeof(report->cause) - 1] = report->waiting[sizeof(report->waiting) - 1] = 0;
    return take_fd(&server);
}
