/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The engine fills the template as it would a guest, and takes what clones ask for as its faults.
 * Like a worker, this waits out nothing: at the first trouble it exits, and each clone's own engine
 * takes over. To the engine, a fetcher or a bucket that is away is only a slow read. It has no
 * clone's userfaultfd, and clones can tell it only page numbers.
 *
 * The main thread owns everything here. The engine's threads run only fill().
 */
#include "restore-daemon/halited/template.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "halite/base/util.h"
#include "halite/host/template.h"
#include "halite/read/ancestors.h"
#include "halite/read/fd-server.h"
#include "halite/read/source-fetchers.h"
#include "restore-daemon/engine/engine.h"
#include "restore-daemon/halited/log.h"

#define HEARTBEAT_MS 20
/* What one clone may be waiting for. It asks again for the rest. */
#define MAX_WANTS 64u

enum {
    POLL_LISTENER,
    POLL_FILLED,
    POLL_ENGINE,
    POLL_CLONES
};

struct clone {
    uint32_t wants[MAX_WANTS];
    unsigned want_count;
};

struct server {
    /* Constant once the engine starts. */
    struct halite_template *tmpl;
    int filled_fd;
    atomic_bool is_awaited; /* Set before a page's bit is tested, and tested after it is set. */

    uid_t daemon_uid;
    struct halite_sources files; /* Kept open, so that no other file takes an inode's place. */
    struct halite_reader *reader;
    struct halite_engine *engine; /* NULL once all is in. */
    struct halite_uffd_ram ram;
    int relay_fd;
    uint64_t started_us;

    struct pollfd fds[POLL_CLONES + SANDBOX_MAX_CLONES];
    struct clone clones[SANDBOX_MAX_CLONES];
    unsigned clone_count;
};

static bool fill(void *opaque, uint32_t first_page, uint32_t count, const uint8_t *bytes,
                 struct halite_error *err)
{
    struct server *self = opaque;

    (void)err;
    halite_template_fill(self->tmpl, first_page, count, bytes);
    if (self->is_awaited) {
        halite_event_signal(self->filled_fd);
    }
    return true;
}

static bool check_image(const struct server *self, const struct halite_message *join,
                        uint64_t host_pages, struct halite_error *err)
{
    const struct halite_image_info *info = halite_reader_info(self->reader);

    if (join->join.page_count != halite_reader_machine(self->reader)->page_count ||
        !(join->flags & HALITE_JOIN_INDEX_ONLY) != !info->is_index_only ||
        memcmp(join->join.image_id, info->id, HALITE_IMAGE_ID_BYTES) != 0) {
        return halite_fail(err, HALITE_INVALID,
                           "the file does not hold the image that QEMU asked for");
    }
    return halite_image_stored_pages(info) <= host_pages ||
           halite_fail(err, HALITE_UNSUPPORTED, "the image holds more memory than the host has");
}

static bool open_files(struct server *self, const struct template_request *request,
                       struct halite_error *err)
{
    for (unsigned i = 0; i < request->files->count; i++) {
        struct halite_source *source =
            halite_source_from_file(request->files->fds[i], request->join->join.bases[i], 0, err);

        if (!source) {
            return false;
        }
        halite_source_expect_random(source);
        self->files.items[self->files.count++] = source;
    }
    return true;
}

static bool place_ram(struct server *self, struct halite_error *err)
{
    const struct halite_machine *machine = halite_reader_machine(self->reader);
    uint64_t *addresses = halite_alloc(machine->block_count, sizeof(*addresses), err);

    for (size_t i = 0; addresses && i < machine->block_count; i++) {
        addresses[i] = machine->blocks[i].first_page * HALITE_PAGE_BYTES;
    }
    self->ram.machine = machine;
    self->ram.addresses = addresses;
    return addresses;
}

static struct halite_source *listen_for_fetchers(int image_fd, struct halite_error *err)
{
    struct halite_fetchers_name name;

    return halite_fetchers_name(image_fd, &name, err)
               ? halite_source_from_fetchers(name.text, HALITE_FIRST_FETCHER_MS, err)
               : NULL;
}

static bool start(struct server *self, const struct template_request *request,
                  struct halite_error *err)
{
    const struct halite_message *join = request->join;
    uint64_t host_pages = (uint64_t)sysconf(_SC_PHYS_PAGES);
    struct halite_engine_options options = {
        .fill = join->flags & HALITE_START_FILL,
        .readahead = join->flags & HALITE_START_READAHEAD,
        .throttle = join->flags & HALITE_START_THROTTLE,
        .share = halite_disk_share_of(halite_disk_shares_map(request->shares_fd),
                                      request->files->fds[0]),
        .installer = { fill, self },
    };
    /* The queue keeps the last reference, so it stops listening once all is in. */
    AUTO(halite_source) *fetched = NULL;
    struct halite_queue *queue;

    if (join->flags & HALITE_JOIN_INDEX_ONLY) {
        options.share = NULL;
        if (!(fetched = listen_for_fetchers(request->files->fds[0], err))) {
            return false;
        }
    }
    if (!(self->tmpl = halite_template_create(join->join.page_count, err)) ||
        !sandbox_drop_privileges(request->identity, err) || !open_files(self, request, err) ||
        (self->filled_fd = halite_event_new(err)) < 0 ||
        !halite_uffd_relay_new(&self->ram.uffd, &self->relay_fd, err) ||
        !(queue = halite_queue_new(fetched ?: self->files.items[0],
                                   join->flags & HALITE_START_IO_URING, err)) ||
        !sandbox_seal_template(err) ||
        !(self->reader = halite_reader_open(self->files.items[0], err)) ||
        !(fetched || halite_ancestors_attach(self->reader, self->files.items + 1,
                                             self->files.count - 1, err)) ||
        !check_image(self, join, host_pages, err) || !place_ram(self, err)) {
        return false;
    }
    options.head_start = halite_reader_info(self->reader)->trace_count;
    self->engine = halite_engine_start(self->reader, queue, self->ram, &options, err);
    return self->engine;
}

/* Anyone can connect, but only a worker's connection vouches for its client. */
static void admit(struct server *self)
{
    AUTO_CLOSE int socket = accept4(self->fds[POLL_LISTENER].fd, NULL, NULL, SOCK_CLOEXEC);
    struct halite_message message = {
        .type = HALITE_MESSAGE_TEMPLATE,
        .welcome = { .version = HALITE_PROTOCOL_VERSION, .pid = (uint32_t)getpid() },
    };
    struct halite_error ignored; /* The clone sees us hang up. */

    if (socket >= 0 && self->clone_count < SANDBOX_MAX_CLONES &&
        halite_socket_peer(socket).uid == self->daemon_uid &&
        halite_message_send(socket, &message, &(struct halite_fds){ { self->tmpl->fd }, 1 }, 0,
                            &ignored)) {
        self->fds[POLL_CLONES + self->clone_count] = (struct pollfd){ take_fd(&socket), POLLIN, 0 };
        self->clones[self->clone_count++].want_count = 0;
    }
}

static void note_want(struct server *self, struct clone *clone, uint32_t page)
{
    for (unsigned i = 0; i < clone->want_count; i++) {
        if (clone->wants[i] == page) {
            return;
        }
    }
    if (clone->want_count < MAX_WANTS &&
        halite_uffd_relay(self->relay_fd, page * HALITE_PAGE_BYTES)) {
        clone->wants[clone->want_count++] = page;
        self->is_awaited = true;
    }
}

/* Returns whether the clone stays connected. */
static bool read_request(struct server *self, unsigned number)
{
    struct halite_message message;
    struct halite_error err;

    if (!halite_message_receive(self->fds[POLL_CLONES + number].fd, &message, NULL, 0, &err)) {
        return err.os_errno == ETIMEDOUT;
    }
    bool wants = message.type == HALITE_MESSAGE_WANT &&
                 halite_machine_block_of(self->ram.machine, message.want.page);

    if (self->engine && wants) {
        note_want(self, &self->clones[number], message.want.page);
    } else if (self->engine && message.type == HALITE_MESSAGE_HURRY) {
        halite_engine_hurry(self->engine);
    }
    return wants || message.type == HALITE_MESSAGE_HURRY;
}

static void read_requests(struct server *self)
{
    for (unsigned i = self->clone_count; i-- > 0;) {
        struct pollfd *connection = &self->fds[POLL_CLONES + i];

        if (connection->revents && !read_request(self, i)) {
            close_fd(&connection->fd);
            self->clones[i] = self->clones[--self->clone_count];
            *connection = self->fds[POLL_CLONES + self->clone_count];
        }
    }
}

/* Tells each clone for which a page has come. One that does not listen looks again by itself. */
static void notify_clones(struct server *self)
{
    struct halite_message message;
    bool is_awaited = false;

    message.type = HALITE_MESSAGE_FILLED;
    message.flags = 0;
    for (unsigned i = 0; i < self->clone_count; i++) {
        struct clone *clone = &self->clones[i];
        unsigned kept = 0;

        for (unsigned j = 0; j < clone->want_count; j++) {
            if (self->engine && !halite_template_knows(self->tmpl, clone->wants[j])) {
                clone->wants[kept++] = clone->wants[j];
            }
        }
        if (kept < clone->want_count) {
            halite_message_send(self->fds[POLL_CLONES + i].fd, &message, NULL, 0, IGNORE_ERROR);
        }
        clone->want_count = kept;
        is_awaited |= kept;
    }
    self->is_awaited = is_awaited;
}

static bool report(struct server *self, struct halite_error *err)
{
    struct halite_template_progress *progress = self->tmpl->progress;
    struct halite_engine_status status;

    halite_event_clear(self->fds[POLL_ENGINE].fd);
    halite_engine_status(self->engine, &status, NULL);
    if (status.state != HALITE_ENGINE_RUNNING && status.state != HALITE_ENGINE_DONE) {
        *err = status.error;
        return false;
    }
    progress->read_bytes = status.stats.read_bytes;
    progress->reads = status.stats.reads;
    progress->installed_blocks = status.stats.installed_blocks;
    progress->installed_pages = status.stats.installed_pages;
    progress->has_hot = status.has_hot;
    progress->pulse = status.pulse;
    if (status.state == HALITE_ENGINE_DONE) {
        halite_engine_free(TAKE(self->engine));
        halite_template_finish(self->tmpl);
        self->fds[POLL_ENGINE].fd = -1;
        log_line("template filled: pages=%" PRIu64 " reads=%" PRIu64 " elapsed_ms=%" PRIu64,
                 status.stats.installed_pages, status.stats.reads,
                 (halite_now_us() - self->started_us) / 1000);
        progress->is_whole = true;
    }
    return true;
}

static bool serve(struct server *self, int listener, struct halite_error *err)
{
    uint64_t reported_us = 0;

    self->fds[POLL_LISTENER] = (struct pollfd){ listener, POLLIN, 0 };
    self->fds[POLL_FILLED] = (struct pollfd){ self->filled_fd, POLLIN, 0 };
    self->fds[POLL_ENGINE] = (struct pollfd){ halite_engine_event_fd(self->engine), POLLIN, 0 };
    do {
        if (poll(self->fds, POLL_CLONES + self->clone_count, self->engine ? HEARTBEAT_MS : -1) <
            0) {
            continue;
        }
        halite_event_clear(self->filled_fd);
        read_requests(self);
        if (self->fds[POLL_LISTENER].revents) {
            admit(self);
        }
        if (self->engine && (self->fds[POLL_ENGINE].revents ||
                             halite_now_us() - reported_us >= HEARTBEAT_MS * UINT64_C(1000))) {
            reported_us = halite_now_us();
            if (!report(self, err)) {
                return false;
            }
        }
        notify_clones(self);
    } while (self->clone_count || poll(&self->fds[POLL_LISTENER], 1, 0) > 0);
    return true;
}

void template_run(const struct template_request *request)
{
    static struct server self;
    struct halite_error err;

    sandbox_detach(HALITE_TEMPLATE_NAME);
    self.daemon_uid = geteuid();
    self.started_us = halite_now_us();
    bool good = start(&self, request, &err) && serve(&self, request->listener, &err);

    if (!good) {
        log_line("template failed, and its clones read the image themselves: %s", err.message);
    }
    _exit(good ? EXIT_SUCCESS : EXIT_FAILURE);
}
