/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/read/fd-server.h"

#include <errno.h>
#include <fcntl.h>
#include <nettle/memops.h>
#include <poll.h>
#include <sys/stat.h>

#include "halite/base/util.h"
#include "halite/read/ancestors.h"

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

static struct halite_address address_of(const uint8_t name[static HALITE_IMAGE_ID_BYTES])
{
    char id[HALITE_ID_TEXT_BYTES];

    halite_id_format(name, id);
    return halite_abstract_address("halite/ancestors/%s", id);
}

/* Anyone who can see a file can get an O_PATH fd of it. */
static bool can_read_image(const struct halite_fd_server *server, int fd)
{
    int flags = fcntl(fd, F_GETFL), access = flags & O_ACCMODE;
    struct stat status;

    return !(flags & O_PATH) && (access == O_RDONLY || access == O_RDWR) &&
           fstat(fd, &status) == 0 && status.st_dev == server->image.st_dev &&
           status.st_ino == server->image.st_ino;
}

/* Only memory has seals. To read another user's file elsewhere could hang. */
static bool is_copy_of_image(const struct halite_fd_server *server, int fd)
{
    const struct halite_source *source = server->source;
    uint64_t bytes = (uint64_t)server->image.st_size - source->base;
    uint8_t ours[32 * KIB], theirs[sizeof(ours)];
    struct stat status;
    bool is_same = server->accepts_copies && fcntl(fd, F_GET_SEALS) >= 0 &&
                   fstat(fd, &status) == 0 && (uint64_t)status.st_size == bytes;

    for (uint64_t at = 0; is_same && at < bytes; at += sizeof(ours)) {
        size_t length = MIN(sizeof(ours), bytes - at);

        is_same = halite_read_at(source->fd, ours, length, source->base + at, IGNORE_ERROR) &&
                  halite_read_at(fd, theirs, length, at, IGNORE_ERROR) &&
                  memeql_sec(ours, theirs, length);
    }
    return is_same;
}

static void answer(const struct halite_fd_server *server)
{
    AUTO_CLOSE int client = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC);
    HALITE_AUTO_FDS proof = { 0 };
    struct halite_error ignored; /* The client sees us hang up. */
    uint8_t byte;                /* The request names the ancestors, which this end knows. */
    size_t length = sizeof(byte);

    if (client >= 0 &&
        halite_packet_receive(client, &byte, &length, &proof, REQUEST_TIMEOUT_MS, &ignored) &&
        proof.count == 1 &&
        (can_read_image(server, proof.fds[0]) || is_copy_of_image(server, proof.fds[0]))) {
        byte = (uint8_t)server->fds.count;
        halite_packet_send(client, &byte, sizeof(byte), &server->fds, 0, &ignored);
    }
}

static void *serve(void *opaque)
{
    const struct halite_fd_server *server = opaque;
    struct pollfd fds[] = { { server->listener, POLLIN, 0 }, { server->stop_fd, POLLIN, 0 } };

    while (poll(fds, ARRAY_COUNT(fds), -1) < 0 || !fds[1].revents) {
        answer(server);
    }
    return NULL;
}

static bool listen_for(struct halite_fd_server *server, int image_fd, const uint8_t *id,
                       struct halite_error *err)
{
    server->listener = halite_socket_listen(address_of(id), SOCK_SEQPACKET | SOCK_NONBLOCK);
    if (server->listener < 0 || fstat(image_fd, &server->image) < 0) {
        return errno == EADDRINUSE
                   ? halite_fail(err, HALITE_INVALID,
                                 "another restore of this image is starting; wait for it")
                   : halite_fail_errno(err, errno, "cannot offer the image's ancestors to QEMU");
    }
    return true;
}

static struct halite_fd_server *fd_server_new(struct halite_error *err)
{
    struct halite_fd_server *server = halite_alloc(1, sizeof(*server), err);

    if (server) {
        server->listener = server->stop_fd = -1;
    }
    return server;
}

static bool begin(struct halite_fd_server *server, int proof_fd, const uint8_t *id,
                  struct halite_error *err)
{
    server->has_thread = (server->stop_fd = halite_event_new(err)) >= 0 &&
                         listen_for(server, proof_fd, id, err) &&
                         halite_thread_start(&server->thread, "halite-fds", serve, server, err);
    return server->has_thread;
}

struct halite_fd_server *halite_fd_server_start(int image_fd, const struct halite_reader *reader,
                                                struct halite_error *err)
{
    AUTO(halite_fd_server) *server = fd_server_new(err);

    if (!server || !halite_reader_info(reader)->ancestor_count) {
        return TAKE(server);
    }
    server->source = halite_source_ref(halite_reader_source(reader));
    server->accepts_copies = true;
    halite_ancestors_to_fds(reader, &server->fds);
    return begin(server, image_fd, halite_reader_info(reader)->id, err) ? TAKE(server) : NULL;
}

struct halite_fd_server *halite_fd_server_start_for_ticket(int ticket_fd,
                                                           const struct halite_ticket *ticket,
                                                           int image_fd, struct halite_error *err)
{
    AUTO(halite_fd_server) *server = fd_server_new(err);

    if (!server || !(server->source = halite_source_from_file(image_fd, 0, 0, err))) {
        return NULL;
    }
    server->fds = (struct halite_fds){ { server->source->fd }, 1 };
    return begin(server, ticket_fd, ticket->id, err) ? TAKE(server) : NULL;
}

void halite_fd_server_free(struct halite_fd_server *server)
{
    if (!server) {
        return;
    }
    if (server->has_thread) {
        halite_event_signal(server->stop_fd);
        pthread_join(server->thread, NULL);
    }
    close_fd(&server->listener);
    close_fd(&server->stop_fd);
    halite_source_free(server->source);
    free(server);
}

/* Anyone can take the name, and the request would hand them the image. */
static bool is_trusted(int connection, int image_fd)
{
    struct ucred peer = halite_socket_peer(connection);
    struct stat image;

    return fstat(image_fd, &image) == 0 &&
           (peer.uid == 0 || peer.uid == geteuid() || peer.uid == image.st_uid);
}

static bool request(int image_fd, const uint8_t *id, const void *wanted, size_t wanted_bytes,
                    struct halite_fds *fds, struct halite_error *err)
{
    AUTO_CLOSE int connection =
        halite_socket_connect(address_of(id), SOCK_SEQPACKET | SOCK_NONBLOCK);
    uint8_t byte = 0;
    size_t length = sizeof(byte);

    if (connection < 0) {
        return errno == ECONNREFUSED
                   ? halite_fail(err, HALITE_INVALID, "no halite command is passing them to QEMU")
                   : halite_fail_errno(err, errno, "cannot ask for them");
    }
    if (!is_trusted(connection, image_fd)) {
        return halite_fail(err, HALITE_INVALID,
                           "the process that offers them belongs to another user");
    }
    if (!halite_packet_send(connection, wanted, wanted_bytes,
                            &(struct halite_fds){ { image_fd }, 1 }, ANSWER_TIMEOUT_MS, err) ||
        !halite_packet_receive(connection, &byte, &length, fds, ANSWER_TIMEOUT_MS, err)) {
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
