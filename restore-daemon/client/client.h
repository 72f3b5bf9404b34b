/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* QEMU's end of a connection to halited. */
#ifndef HALITE_CLIENT_H
#define HALITE_CLIENT_H

#include "halite/host/ram.h"
#include "restore-daemon/common/protocol.h"
#include "restore-daemon/engine/options.h"

struct halite_daemon {
    const char *socket_path; /* NULL or "" for none. */
    uint32_t timeout_ms;
    bool wants_uffd_holder; /* The kernel takes faults in the background, as KVM does. */
};

/* An fd is -1 if the worker sent none, or once it has been taken. */
struct halite_client {
    int socket;
    int pidfd;
    int leased_fd;
    int device_fd;
    int guard_fd;
    uint32_t pid;
    int lease_errno;
};

/* Before its first report a process of halited must build its sandbox and open the image. */
#define HALITE_STARTING_TIMEOUTS 5u

/* Watches such a process for signs of life. Set the first two fields when it starts. */
struct halite_heartbeat {
    uint32_t timeout_ms;
    uint64_t polled_us, missed_us;
    bool has_begun;
};

/* Call it every few milliseconds. Fails, with ETIMEDOUT, once there has been none for too long. */
bool halite_heartbeat_check(struct halite_heartbeat *heartbeat, bool has_beaten,
                            struct halite_error *err);

/* Fails, with halited's reason if it gave one, unless the message is of that type. */
bool halite_client_expect(const struct halite_message *message, enum halite_message_type type,
                          struct halite_error *err);

/* The flags of START and JOIN that say how fast to go. */
uint32_t halite_client_pace_flags(const struct halite_engine_options *options, bool io_uring);

/* Only connects, to a daemon that has a path. Returns the socket, or -1. */
int halite_client_dial(const struct halite_daemon *daemon, struct halite_error *err);

/* Sends the message, unless `sent` is NULL, and replaces it by an answer of that type. */
bool halite_client_request(int socket, struct halite_message *message,
                           const struct halite_fds *sent, enum halite_message_type answer,
                           struct halite_fds *received, uint64_t timeout_ms,
                           struct halite_error *err);

/* With an `image_fd` of -1, asks only for the userfaultfd device. */
struct halite_client *halite_client_connect(const struct halite_daemon *daemon, int image_fd,
                                            struct halite_error *err);
/* Hanging up makes halited kill the worker. */
void halite_client_free(struct halite_client *client);
DEFINE_AUTO(halite_client)

/*
 * Makes a userfaultfd from the device, or else from the daemon's open one, or else by the system
 * call. Uses `client` if that is not NULL, and otherwise connects if it has to. Returns -1 on
 * failure.
 */
int halite_client_new_uffd(const struct halite_daemon *daemon, const struct halite_client *client,
                           struct halite_error *err);

/*
 * If that is wanted, asks for a userfaultfd holder (halited/uffd-holder.h) of RAM that is
 * registered with `uffd`. Never waits. Returns a socket to close once RAM is unregistered, or -1.
 */
int halite_client_hold_uffd(const struct halite_daemon *daemon, int uffd,
                            const struct halite_ram *ram);

#endif
