/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/read/fd-server.h"

#include <errno.h>
#include <fcntl.h>
#include <nettle/memops.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "halite/base/util.h"
#include "halite/read/ancestors.h"

#define BACKLOG 64
#define REQUEST_TIMEOUT_MS 5000
#define ANSWER_TIMEOUT_MS 30000

_Static_assert(HALITE_MAX_ANCESTORS < HALITE_MAX_FDS, "they travel with a userfaultfd");

/* Constant once its thread starts. */
struct halite_fd_server {
    int listener, stop_fd;
    struct stat image;
    struct halite_source *source; /* Keeps the fds open. */
    struct halite_fds fds;
    bool accepts_copies; /* Of the source. A ticket holds no secret, so its copy proves nothing. */
    pthread_t thread;
    bool has_thread;
};
DEFINE_AUTO(halite_fd_server)

void halite_ancestors_to_fds(const struct halite_reader *reader, struct halite_fds *fds)
{
    const struct halite_annex *annex = &halite_reader_source(reader)->annex;

    for (uint32_t i = 0; i < annex->ancestor_count; i++) {
        lseek(annex->ancestors[i]->fd, (off_t)annex->ancestors[i]->base, SEEK_SET);
        fds->fds[fds->count++] = annex->ancestors[i]->fd;
    }
}

bool halite_sources_from_fds(struct halite_sources *sources, const struct halite_fds *fds,
                             unsigned first, uint32_t retry_ms, struct halite_error *err)
{
    for (unsigned i = first; i < fds->count; i++) {
        struct halite_source *source =
            halite_source_from_file(fds->fds[i], lseek(fds->fds[i], 0, SEEK_CUR), retry_ms, err);

        if (!source) {
            return halite_fail_prefix(err, "an ancestor");
        }
        sources->items[sources->count++] = source;
    }
    return true;
}

void halite_sources_clear(struct halite_sources *sources)
{
    while (sources->count) {
        halite_source_free(sources->items[--sources->count]);
    }
}

static socklen_t address_of(const uint8_t name[static HALITE_IMAGE_ID_BYTES],
                            struct sockaddr_un *address)
{
    char id[HALITE_ID_TEXT_BYTES];

    halite_id_format(name, id);
    *address = (struct sockaddr_un){ .sun_family = AF_UNIX };
    return offsetof(struct sockaddr_un, sun_path) + 1 +
           snprintf(address->sun_path + 1, sizeof(address->sun_path) - 1, "halite/ancestors/%s",
                    id);
}

/* Anyone who can see a file can get an O_PATH fd of it. */
static bool can_read_image(const struct halite_fd_server *fd_server, int fd)
{
    int flags = fcntl(fd, F_GETFL), access = flags & O_ACCMODE;
    struct stat status;

    return !(flags & O_PATH) && (access == O_RDONLY || access == O_RDWR) &&
           fstat(fd, &status) == 0 && status.st_dev == fd_server->image.st_dev &&
           status.st_ino == fd_server->image.st_ino;
}

/* Only memory has seals. To read a stranger's file elsewhere could hang. */
static bool is_copy_of_image(const struct halite_fd_server *fd_server, int fd)
{
    const struct halite_source *source = fd_server->source;
    uint64_t bytes = (uint64_t)fd_server->image.st_size - source->base;
    uint8_t ours[32 * KIB], theirs[sizeof(ours)];
    struct halite_error ignored;
    struct stat status;
    bool is_same = fd_server->accepts_copies && fcntl(fd, F_GET_SEALS) >= 0 &&
                   fstat(fd, &status) == 0 && (uint64_t)status.st_size == bytes;

    for (uint64_t at = 0; is_same && at < bytes; at += sizeof(ours)) {
        size_t length = MIN(sizeof(ours), bytes - at);

        is_same = halite_read_at(source->fd, ours, length, source->base + at, &ignored) &&
                  halite_read_at(fd, theirs, length, at, &ignored) &&
                  memeql_sec(ours, theirs, length);
    }
    return is_same;
}

static void answer(const struct halite_fd_server *fd_server)
{
    AUTO_CLOSE int client = accept4(fd_server->listener, NULL, NULL, SOCK_CLOEXEC);
    HALITE_AUTO_FDS proof = { 0 };
    struct halite_error ignored; /* The client sees us hang up. */
    uint8_t byte;                /* The request names the ancestors, which this end knows. */
    size_t length = sizeof(byte);

    if (client >= 0 &&
        halite_packet_receive(client, &byte, &length, &proof, REQUEST_TIMEOUT_MS, &ignored) &&
        proof.count == 1 &&
        (can_read_image(fd_server, proof.fds[0]) || is_copy_of_image(fd_server, proof.fds[0]))) {
        byte = (uint8_t)fd_server->fds.count;
        halite_packet_send(client, &byte, sizeof(byte), &fd_server->fds, 0, &ignored);
    }
}

static void *serve(void *opaque)
{
    const struct halite_fd_server *fd_server = opaque;
    struct pollfd fds[] = { { fd_server->listener, POLLIN, 0 }, { fd_server->stop_fd, POLLIN, 0 } };

    while (poll(fds, ARRAY_COUNT(fds), -1) < 0 || !fds[1].revents) {
        answer(fd_server);
    }
    return NULL;
}

static bool listen_for(struct halite_fd_server *fd_server, int image_fd, const uint8_t *id,
                       struct halite_error *err)
{
    struct sockaddr_un address;
    socklen_t length = address_of(id, &address);

    fd_server->listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd_server->listener < 0 || fstat(image_fd, &fd_server->image) < 0 ||
        bind(fd_server->listener, (struct sockaddr *)&address, length) < 0 ||
        listen(fd_server->listener, BACKLOG) < 0) {
        return errno == EADDRINUSE
                   ? halite_fail(err, HALITE_INVALID,
                                 "another restore of this image is starting; wait for it")
                   : halite_fail_errno(err, errno, "cannot offer the image's ancestors to QEMU");
    }
    return true;
}

static struct halite_fd_server *fd_server_new(struct halite_error *err)
{
    struct halite_fd_server *fd_server = halite_alloc(1, sizeof(*fd_server), err);

    if (fd_server) {
        fd_server->listener = fd_server->stop_fd = -1;
    }
    return fd_server;
}

static bool begin(struct halite_fd_server *fd_server, int proof_fd, const uint8_t *id,
                  struct halite_error *err)
{
    fd_server->has_thread =
        (fd_server->stop_fd = halite_event_new(err)) >= 0 &&
        listen_for(fd_server, proof_fd, id, err) &&
        halite_thread_start(&fd_server->thread, "halite-fds", serve, fd_server, err);
    return fd_server->has_thread;
}

struct halite_fd_server *halite_fd_server_start(int image_fd, const struct halite_reader *reader,
                                                struct halite_error *err)
{
    AUTO(halite_fd_server) *fd_server = fd_server_new(err);

    if (!fd_server || !halite_reader_info(reader)->ancestor_count) {
        return TAKE(fd_server);
    }
    fd_server->source = halite_source_ref(halite_reader_source(reader));
    fd_server->accepts_copies = true;
    halite_ancestors_to_fds(reader, &fd_server->fds);
    return begin(fd_server, image_fd, halite_reader_info(reader)->id, err) ? TAKE(fd_server) : NULL;
}

struct halite_fd_server *halite_fd_server_start_for_ticket(int ticket_fd,
                                                           const struct halite_ticket *ticket,
                                                           int image_fd, struct halite_error *err)
{
    AUTO(halite_fd_server) *fd_server = fd_server_new(err);

    if (!fd_server || !(fd_server->source = halite_source_from_file(image_fd, 0, 0, err))) {
        return NULL;
    }
    fd_server->fds = (struct halite_fds){ { fd_server->source->fd }, 1 };
    return begin(fd_server, ticket_fd, ticket->id, err) ? TAKE(fd_server) : NULL;
}

void halite_fd_server_free(struct halite_fd_server *fd_server)
{
    if (!fd_server) {
        return;
    }
    if (fd_server->has_thread) {
        halite_event_signal(fd_server->stop_fd);
        pthread_join(fd_server->thread, NULL);
    }
    close_fd(&fd_server->listener);
    close_fd(&fd_server->stop_fd);
    halite_source_free(fd_server->source);
    free(fd_server);
}

/* Anyone can take the name, and the request would hand them the image. */
static bool is_trusted(int server, int image_fd)
{
    struct ucred peer;
    struct stat image;

    return getsockopt(server, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) }) == 0 &&
           fstat(image_fd, &image) == 0 &&
           (peer.uid == 0 || peer.uid == geteuid() || peer.uid == image.st_uid);
}

static bool request(int image_fd, const uint8_t *id, const void *wanted, size_t wanted_bytes,
                    struct halite_fds *fds, struct halite_error *err)
{
    AUTO_CLOSE int server = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    struct sockaddr_un address;
    socklen_t address_length = address_of(id, &address);
    uint8_t byte = 0;
    size_t length = sizeof(byte);

    if (server < 0 || connect(server, (struct sockaddr *)&address, address_length) < 0) {
        return errno == ECONNREFUSED ? halite_fail(err, HALITE_INVALID, "nothing offers them")
                                     : halite_fail_errno(err, errno, "cannot ask for them");
    }
    if (!is_trusted(server, image_fd)) {
        return halite_fail(err, HALITE_INVALID, "a process of another user offers them");
    }
    if (!halite_packet_send(server, wanted, wanted_bytes, &(struct halite_fds){ { image_fd }, 1 },
                            ANSWER_TIMEOUT_MS, err) ||
        !halite_packet_receive(server, &byte, &length, fds, ANSWER_TIMEOUT_MS, err)) {
        return false;
    }
    return fds->count == byte ||
           halite_fail(err, HALITE_UNSUPPORTED,
                       "QEMU was denied their files, as AppArmor does outside Halite's catalogue");
}

bool halite_fd_server_get_ancestors(int image_fd, struct halite_reader *reader,
                                    struct halite_error *err)
{
    HALITE_AUTO_FDS fds = { 0 };
    HALITE_AUTO_SOURCES sources = { 0 };
    const struct halite_image_info *info = halite_reader_info(reader);

    if (!info->ancestor_count) {
        return true;
    }
    if (!request(image_fd, info->id, info->ancestors,
                 info->ancestor_count * sizeof(*info->ancestors), &fds, err)) {
        halite_error_prefix(err, "it is incremental, and needs the files of its ancestors");
        return halite_fail_advise(err, "use 'halite restore', or first make it self-contained "
                                       "with 'halite convert'");
    }
    return halite_sources_from_fds(&sources, &fds, 0, halite_reader_source(reader)->retry_ms,
                                   err) &&
           halite_ancestors_attach(reader, sources.items, sources.count, err);
}

int halite_fd_server_get_image(int ticket_fd, const struct halite_ticket *ticket,
                               struct halite_error *err)
{
    HALITE_AUTO_FDS fds = { 0 };

    if (!request(ticket_fd, ticket->id, ticket->id, sizeof(ticket->id), &fds, err) ||
        (fds.count != 1 && !halite_fail(err, HALITE_CORRUPT, "the answer is malformed"))) {
        halite_error_prefix(err, "a clone needs the files of its template");
        halite_error_advise(err, "use 'halite clone DOMAIN@NAME'");
        return -1;
    }
    return take_fd(&fds.fds[0]);
}
