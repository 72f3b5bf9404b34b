/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/halited/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <string.h>
#include <sys/stat.h>

#include "halite/base/util.h"
#include "restore-daemon/common/protocol.h"

#define FIRST_INHERITED_FD 3
#define SOCKET_TYPE (SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK)
#define MAX_PEER_GROUPS 1024

int listener_inherited(void)
{
    const char *pid = getenv("LISTEN_PID"), *count = getenv("LISTEN_FDS");

    if (!pid || !count || strtol(pid, NULL, 10) != getpid() || strtol(count, NULL, 10) < 1) {
        return -1;
    }
    fcntl(FIRST_INHERITED_FD, F_SETFL, O_NONBLOCK);
    return FIRST_INHERITED_FD;
}

static bool is_stale(struct halite_address address)
{
    struct stat status;
    bool is_socket = lstat(address.un.sun_path, &status) == 0 && S_ISSOCK(status.st_mode);
    AUTO_CLOSE int probe = is_socket ? halite_socket_connect(address, SOCKET_TYPE) : -1;

    return is_socket && probe < 0 && errno == ECONNREFUSED;
}

int listener_open(const char *path, gid_t group, struct halite_error *err)
{
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCKET_TYPE, 0);
    struct halite_address address, copy;

    if (!halite_socket_address(path, &address, err)) {
        return -1;
    }
    mode_t old_mask = umask(0022);

    copy = address;
    mkdir(dirname(copy.un.sun_path), 0755);
    if (is_stale(address)) {
        unlink(path);
    }
    umask(0117);
    bool bound = bind(fd, (struct sockaddr *)&address.un, address.length) == 0;

    umask(old_mask);
    if (!bound || lchown(path, (uid_t)-1, group) < 0 || listen(fd, SOMAXCONN) < 0) {
        halite_error_set_errno(err, errno, "cannot listen on %s%s", path,
                               errno == EADDRINUSE ? " (is halited already running?)" : "");
        if (bound) {
            unlink(path);
        }
        return -1;
    }
    return take_fd(&fd);
}

static bool has_group(int socket, gid_t group)
{
    gid_t groups[MAX_PEER_GROUPS];
    socklen_t length = sizeof(groups);

    if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups, &length) < 0) {
        return false;
    }
    for (size_t i = 0; i < length / sizeof(*groups); i++) {
        if (groups[i] == group) {
            return true;
        }
    }
    return false;
}

bool listener_admits(int socket, gid_t group, struct ucred *peer, struct halite_error *err)
{
    *peer = halite_socket_peer(socket);
    return peer->uid == 0 || peer->uid == geteuid() ||
           (group != NO_GROUP && (peer->gid == group || has_group(socket, group))) ||
           halite_fail(err, HALITE_INVALID,
                       "user %u is not allowed; add it to the group that halited's --group names",
                       peer->uid);
}
