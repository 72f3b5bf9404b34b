/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A template listens on an abstract socket, so it needs nothing of the supervisor, and is found
 * again after that restarts. The name comes from the identity of every file that it reads: an image
 * id is whatever a file's author chose, and a forged ancestor would reach the other clones.
 */
#include "restore-daemon/halited/template-lookup.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <nettle/base16.h>
#include <nettle/sha2.h>
#include <stdio.h>
#include <sys/stat.h>

#include "halite/base/util.h"
#include "halite/host/template-key.h"

/* Another worker may be between its bind() and its listen(). */
#define TRIES 100u
#define RETRY_US 2000

static bool name_template(const struct template_request *request, struct halite_address *address,
                          struct halite_error *err)
{
    const struct halite_message *join = request->join;
    uint32_t terms[] = { HALITE_PROTOCOL_VERSION, join->flags, join->join.page_count };
    uint8_t digest[SHA256_DIGEST_SIZE];
    char name[BASE16_ENCODE_LENGTH(SHA256_DIGEST_SIZE) + 1] = "";
    struct sha256_ctx hash;

    sha256_init(&hash);
    sha256_update(&hash, sizeof(terms), (const uint8_t *)terms);
    sha256_update(&hash, sizeof(join->join.image_id), join->join.image_id);
    for (unsigned i = 0; i < request->files->count; i++) {
        struct stat file;

        if (fstat(request->files->fds[i], &file) < 0) {
            return halite_fail_errno(err, errno, "cannot examine the image");
        }
        /* Not the time of the last change, which a new link or owner moves. */
        uint64_t facts[] = { file.st_dev,         file.st_ino,          file.st_size,
                             file.st_mtim.tv_sec, file.st_mtim.tv_nsec, join->join.bases[i] };

        sha256_update(&hash, sizeof(facts), (const uint8_t *)facts);
    }
    sha256_digest(&hash, sizeof(digest), digest);
    base16_encode_update(name, sizeof(digest), digest);
    *address = halite_abstract_address("halite/template/%s", name);
    return true;
}

/* If this has taken the name, *listener is set, and the template is yet to be started. */
static bool connect_or_listen(struct halite_address address, int *connection, int *listener,
                              struct halite_error *err)
{
    for (unsigned tries = 1;; tries++) {
        *listener = halite_socket_listen(address, SOCK_SEQPACKET | SOCK_NONBLOCK);
        *connection = halite_socket_connect(address, SOCK_SEQPACKET | SOCK_NONBLOCK);
        if (*connection >= 0) {
            break;
        }
        if (errno != ECONNREFUSED || tries == TRIES) {
            return halite_fail_errno(err, errno, "cannot connect to the template's process");
        }
        close_fd(listener);
        usleep(RETRY_US);
    }
    return halite_socket_peer(*connection).uid == geteuid() ||
           halite_fail(err, HALITE_UNSUPPORTED,
                       "another user's process listens on the template's socket; end that process");
}

bool template_connect(int socket, struct template_request request, struct halite_error *err)
{
    AUTO_CLOSE int connection = -1;
    AUTO_CLOSE int listener = -1;
    struct halite_message message = { .type = HALITE_MESSAGE_JOINED };
    struct halite_address address;

    if (!name_template(&request, &address, err) ||
        !connect_or_listen(address, &connection, &listener, err)) {
        return false;
    }
    pid_t pid = listener >= 0 ? fork() : 1;

    if (pid < 0) {
        return halite_fail_errno(err, errno, "cannot start a template");
    }
    if (pid == 0) {
        close(socket);
        close(connection);
        request.listener = listener;
        template_run(&request);
    }
    return halite_message_send(socket, &message, &(struct halite_fds){ { connection }, 1 }, 0, err);
}

bool template_send_files(int socket, const struct halite_id *key, struct halite_error *err)
{
    const char *chosen = getenv("HALITE_CATALOGUE");
    const char *root = chosen && *chosen ? chosen : HALITE_DEFAULT_ROOT;
    struct halite_message message = { .type = HALITE_MESSAGE_FILES };
    char name[HALITE_ID_TEXT_BYTES], path[PATH_MAX];
    struct halite_template_files files;
    HALITE_AUTO_FDS fds = { 0 };

    halite_id_format(key->bytes, name);
    if (!halite_template_key_look_up(root, name, &files, err)) {
        return false;
    }
    for (; fds.count < files.count; fds.count++) {
        snprintf(path, sizeof(path), "%s/%s", root, files.paths[fds.count]);
        if ((fds.fds[fds.count] = open(path, O_RDONLY | O_NOCTTY | O_CLOEXEC)) < 0) {
            halite_error_set_errno(err, errno, "cannot open %s", path);
            return halite_fail_advise(err, "put that file back");
        }
    }
    message.files.count = fds.count;
    return halite_message_send(socket, &message, &fds, 0, err);
}
