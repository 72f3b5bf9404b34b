/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A template listens on an abstract socket, so it needs nothing of the supervisor, and is found
 * again after that restarts. The name comes from the identity of every file that it reads: an image
 * id is whatever a file's author chose, and a forged ancestor would reach the other clones.
 */
#include "restore-daemon/halited/template-lookup.h"

#include <errno.h>
#include <nettle/base16.h>
#include <nettle/sha2.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "halite/base/util.h"

#define NAME_PREFIX "\0halite/template/"
#define NAME_PREFIX_BYTES (sizeof(NAME_PREFIX) - 1)
#define ADDRESS_BYTES                                                                              \
    (offsetof(struct sockaddr_un, sun_path) + NAME_PREFIX_BYTES +                                  \
     (size_t)BASE16_ENCODE_LENGTH(SHA256_DIGEST_SIZE))
/* Another worker may be between its bind() and its listen(). */
#define TRIES 100u
#define RETRY_US 2000

static bool name_template(const struct template_order *order, struct sockaddr_un *address,
                          struct halite_error *err)
{
    const struct halite_message *join = order->join;
    uint32_t terms[] = { HALITE_PROTOCOL_VERSION, join->flags, join->join.page_count };
    uint8_t digest[SHA256_DIGEST_SIZE];
    struct sha256_ctx hash;

    sha256_init(&hash);
    sha256_update(&hash, sizeof(terms), (const uint8_t *)terms);
    sha256_update(&hash, sizeof(join->join.image_id), join->join.image_id);
    for (unsigned i = 0; i < order->files->count; i++) {
        struct stat file;

        if (fstat(order->files->fds[i], &file) < 0) {
            return halite_fail_errno(err, errno, "cannot examine the image");
        }
        /* Not the time of the last change, which a new link or owner moves. */
        uint64_t facts[] = { file.st_dev,         file.st_ino,          file.st_size,
                             file.st_mtim.tv_sec, file.st_mtim.tv_nsec, join->join.bases[i] };

        sha256_update(&hash, sizeof(facts), (const uint8_t *)facts);
    }
    sha256_digest(&hash, sizeof(digest), digest);
    *address = (struct sockaddr_un){ .sun_family = AF_UNIX, .sun_path = NAME_PREFIX };
    base16_encode_update(address->sun_path + NAME_PREFIX_BYTES, sizeof(digest), digest);
    return true;
}

static int new_socket(void)
{
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

/* If this has taken the name, *listener is set, and the template is yet to be started. */
static bool call(int connection, const struct sockaddr_un *address, int *listener,
                 struct halite_error *err)
{
    struct ucred peer;

    for (unsigned tries = 1;; tries++) {
        AUTO_CLOSE int own = new_socket();

        if (bind(own, (const struct sockaddr *)address, ADDRESS_BYTES) < 0 ||
            listen(own, SOMAXCONN) < 0) {
            close_fd(&own);
        }
        if (connect(connection, (const struct sockaddr *)address, ADDRESS_BYTES) == 0) {
            *listener = take_fd(&own);
            break;
        }
        if (errno != ECONNREFUSED || tries == TRIES) {
            return halite_fail_errno(err, errno, "cannot reach the template");
        }
        usleep(RETRY_US);
    }
    return (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) }) ==
                0 &&
            peer.uid == geteuid()) ||
           halite_fail(err, HALITE_UNSUPPORTED, "another user's process has the template's name");
}

bool template_connect(int socket, struct template_order order, struct halite_error *err)
{
    AUTO_CLOSE int connection = new_socket(), listener = -1;
    struct halite_message message = { .type = HALITE_MESSAGE_JOINED };
    struct sockaddr_un address;

    if (!name_template(&order, &address, err) || !call(connection, &address, &listener, err)) {
        return false;
    }
    pid_t pid = listener >= 0 ? fork() : 1;

    if (pid < 0) {
        return halite_fail_errno(err, errno, "cannot start a template");
    }
    if (pid == 0) {
        close(socket);
        close(connection);
        order.listener = listener;
        template_run(&order);
    }
    return halite_message_send(socket, &message, &(struct halite_fds){ { connection }, 1 }, 0, err);
}
