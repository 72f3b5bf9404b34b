/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * With privileges, a worker only reads a greeting, leases the fd that came with it, starts its open
 * blocker and opens the userfaultfd device. Or it connects a clone to its template, starts a
 * userfaultfd holder, or gets the file behind libvirt's pipe or a template's files, and ends. It
 * waits out nothing: at the first trouble it says why and exits, and QEMU's own engine, which can
 * wait, takes over.
 */
#include "restore-daemon/halited/worker.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/pidfd.h>

#include "halite/base/util.h"
#include "halite/host/iohelper.h"
#include "halite/host/lease.h"
#include "halite/host/uffd.h"
#include "halite/read/ancestors.h"
#include "halite/read/fd-server.h"
#include "restore-daemon/common/protocol.h"
#include "restore-daemon/halited/log.h"
#include "restore-daemon/halited/open-blocker.h"
#include "restore-daemon/halited/template-lookup.h"
#include "restore-daemon/halited/uffd-holder.h"

/* How long a client may take over its greeting; and over anything after, such as a slow disk. */
#define HELLO_TIMEOUT_MS 2000
#define CLIENT_TIMEOUT_MS 10000
#define HEARTBEAT_MS 20

struct worker {
    int socket, image_fd, uffd, shares_fd;
    struct halite_message start;
    struct halite_source *source;
    struct halite_sources ancestors;
    struct halite_reader *reader;
    struct halite_engine *engine;
    unsigned command_count;

    /* The engine's latest report, and how much of it the client has had. */
    struct halite_engine_status status;
    struct halite_trace touches;
    size_t sent_count;
    bool was_recording; /* At the report before, so that these touches may be recorded ones. */
};

void worker_refuse(int socket, const struct halite_error *cause)
{
    struct halite_message message = { .type = HALITE_MESSAGE_FAILURE };

    strncpy(message.failure.text, cause->message, sizeof(message.failure.text));
    /* First, because a worker is killed as soon as its client hangs up. */
    log_line("not serving a client: %s", cause->message);
    halite_message_send(socket, &message, NULL, 0, IGNORE_ERROR);
}

static bool receive_greeting(int socket, struct halite_message *message, struct halite_fds *fds,
                             struct halite_error *err)
{
    if (!halite_message_receive(socket, message, fds, HELLO_TIMEOUT_MS, err)) {
        return false;
    }
    if (!(message->type == HALITE_MESSAGE_HELLO && fds->count <= 1) &&
        !(message->type == HALITE_MESSAGE_JOIN && fds->count) &&
        !(message->type == HALITE_MESSAGE_KEY && !fds->count) &&
        !(message->type == HALITE_MESSAGE_PIPE && fds->count == 1) &&
        !(message->type == HALITE_MESSAGE_HOLD_UFFD && fds->count == 1)) {
        return halite_fail(err, HALITE_INVALID, "the client did not begin with a greeting");
    }
    /* All begin with it. */
    if (message->hello.version != HALITE_PROTOCOL_VERSION) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "QEMU speaks protocol %u and halited %u; restart halited, and save and "
                           "restore any guest that was started before Halite was upgraded",
                           message->hello.version, HALITE_PROTOCOL_VERSION);
    }
    return true;
}

/* A client must not get writers held back from just any file it can read. Returns 0 or an errno. */
static int check_image(int fd)
{
    static const char libvirt[] = "LibvirtQemud";
    char magic[sizeof(libvirt) - 1] = { 0 };

    if (!halite_lease_suits(fd)) {
        return EINVAL;
    }
    if (pread(fd, magic, sizeof(magic), 0) < 0) {
        return errno;
    }
    return memcmp(magic, HALITE_MAGIC, HALITE_MAGIC_BYTES) == 0 ||
                   memcmp(magic, libvirt, sizeof(magic)) == 0
               ? 0
               : EMEDIUMTYPE;
}

static int guard_image(int fd, bool has_leases)
{
    struct halite_error err;
    int guard_fd = open_blocker_start(fd, has_leases, &err);

    if (guard_fd < 0) {
        log_line("cannot block writers of the image, so its guest will start later: %s",
                 err.message);
    }
    return guard_fd;
}

static bool send_welcome(struct worker *worker, struct identity identity, struct halite_error *err)
{
    int unfit_errno = worker->image_fd >= 0 ? check_image(worker->image_fd) : EBADF;
    /* The lease first, since it opens the image. */
    int leased = unfit_errno ? -unfit_errno : halite_lease_take(worker->image_fd);
    /* No guard helps against a writer that is there already. */
    bool guardable =
        !unfit_errno && (leased >= 0 || halite_lease_is_withheld(worker->image_fd, -leased));
    AUTO_CLOSE int guard_fd =
        guardable ? guard_image(worker->image_fd,
                                !halite_lease_is_withheld(worker->image_fd, MAX(-leased, 0)))
                  : -1;
    AUTO_CLOSE int device_fd = open(HALITE_UFFD_DEVICE, O_RDWR | O_CLOEXEC);
    AUTO_CLOSE int pidfd = pidfd_open(getpid(), 0);
    struct halite_fds fds = { { pidfd }, 1 };
    struct halite_message message = {
        .type = HALITE_MESSAGE_WELCOME,
        .welcome = { HALITE_PROTOCOL_VERSION, (uint32_t)getpid(), (uint32_t)MAX(-leased, 0) },
    };

    if (pidfd < 0) {
        return halite_fail_errno(err, errno, "cannot open a pidfd");
    }
    if (leased >= 0) {
        close_fd(&worker->image_fd);
        worker->image_fd = fds.fds[fds.count++] = leased;
        message.flags |= HALITE_WELCOME_LEASE;
    }
    if (device_fd >= 0) {
        fds.fds[fds.count++] = device_fd;
        message.flags |= HALITE_WELCOME_DEVICE;
    }
    if (guard_fd >= 0) {
        fds.fds[fds.count++] = guard_fd;
        message.flags |= HALITE_WELCOME_GUARD;
    }
    /* Sent first: the kernel caps the fds in flight by user, and workers share theirs. */
    return halite_message_send(worker->socket, &message, &fds, 0, err) &&
           sandbox_drop_privileges(identity, err);
}

static bool is_userfaultfd(int fd)
{
    static const char expected[] = "anon_inode:[userfaultfd]";
    char path[32], target[sizeof(expected)];

    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    return readlink(path, target, sizeof(target)) == sizeof(expected) - 1 &&
           memcmp(target, expected, sizeof(expected) - 1) == 0;
}

static bool receive_start(struct worker *worker, struct halite_error *err)
{
    HALITE_AUTO_FDS fds = { 0 };

    if (!halite_message_receive(worker->socket, &worker->start, &fds, CLIENT_TIMEOUT_MS, err)) {
        return false;
    }
    if (worker->start.type != HALITE_MESSAGE_START || !fds.count || !is_userfaultfd(fds.fds[0])) {
        return halite_fail(err, HALITE_INVALID, "the client did not start with a userfaultfd");
    }
    worker->uffd = take_fd(&fds.fds[0]);
    return halite_sources_from_fds(&worker->ancestors, &fds, 1, 0, err);
}

static bool start_engine(struct worker *worker, struct halite_error *err)
{
    const struct halite_message *start = &worker->start;
    struct halite_engine_options options = {
        .fill = start->flags & HALITE_START_FILL,
        .readahead = start->flags & HALITE_START_READAHEAD,
        .throttle = start->flags & HALITE_START_THROTTLE,
        .head_start = start->flags & HALITE_START_HEAD_START,
        .record = start->flags & HALITE_START_RECORD,
        .hand_over = start->flags & HALITE_START_HAND_OVER,
        /* Handing over would wait for a thread that starves. */
        .demote = start->flags & HALITE_START_HAND_OVER ? NULL : halite_thread_demote,
        .share = halite_disk_share_of(halite_disk_shares_map(worker->shares_fd), worker->image_fd),
    };

    if (!(worker->source = halite_source_from_file(worker->image_fd, start->start.base, 0, err))) {
        return false;
    }
    close_fd(&worker->image_fd);
    struct halite_queue *queue =
        halite_queue_new(worker->source, start->flags & HALITE_START_IO_URING, err);

    if (!queue || !sandbox_seal_worker(err) ||
        !(worker->reader = halite_reader_open(worker->source, err)) ||
        !halite_ancestors_attach(worker->reader, worker->ancestors.items, worker->ancestors.count,
                                 err)) {
        return false;
    }
    struct halite_uffd_ram ram = { halite_reader_machine(worker->reader), start->start.addresses,
                                   worker->uffd };

    if (start->start.block_count != ram.machine->block_count ||
        memcmp(start->start.image_id, halite_reader_info(worker->reader)->id,
               HALITE_IMAGE_ID_BYTES) != 0) {
        return halite_fail(err, HALITE_INVALID,
                           "the file does not hold the image that QEMU asked for");
    }
    worker->engine = halite_engine_start(worker->reader, queue, ram, &options, err);
    return worker->engine;
}

/* Fails with ETIMEDOUT if the client is not reading. */
static bool send_status(struct worker *worker, bool done, struct halite_error *err)
{
    bool has_left = worker->status.state == HALITE_ENGINE_LEFT;
    uint32_t last_flag = has_left ? HALITE_STATUS_LEFT : HALITE_STATUS_DONE;
    struct halite_message message;

    do {
        size_t count = MIN(worker->touches.count - worker->sent_count, HALITE_MESSAGE_TOUCHES);
        bool last = worker->sent_count + count == worker->touches.count;

        message.type = HALITE_MESSAGE_STATUS;
        message.flags =
            (last && done ? last_flag : 0) | (worker->status.waiting ? HALITE_STATUS_WAITING : 0) |
            (worker->status.recording || (!last && worker->was_recording) ? HALITE_STATUS_RECORDING
                                                                          : 0);
        message.status.stats = worker->status.stats;
        message.status.touch_count = count;
        for (size_t i = 0; i < count; i++) {
            message.status.touches[i] = worker->touches.touches[worker->sent_count + i];
        }
        if (!halite_message_send(worker->socket, &message,
                                 &(struct halite_fds){ { worker->shares_fd }, last && has_left },
                                 done ? CLIENT_TIMEOUT_MS : 0, err)) {
            return false;
        }
        worker->sent_count += count;
    } while (worker->sent_count < worker->touches.count);
    return true;
}

/* There are two commands, and each is sent once. */
static bool read_command(struct worker *worker, struct halite_error *err)
{
    struct halite_message message;

    if (!halite_message_receive(worker->socket, &message, NULL, 0, err)) {
        return false;
    }
    if (++worker->command_count <= 2 && message.type == HALITE_MESSAGE_HURRY) {
        halite_engine_hurry(worker->engine);
    } else if (worker->command_count <= 2 && message.type == HALITE_MESSAGE_STOP_RECORDING) {
        halite_engine_stop_recording(worker->engine);
    } else {
        return halite_fail(err, HALITE_INVALID, "the client sent an unexpected message");
    }
    return true;
}

static void refresh(struct worker *worker)
{
    struct halite_engine_status status;
    bool caught_up = worker->sent_count == worker->touches.count;

    halite_engine_status(worker->engine, &status, caught_up ? &worker->touches : NULL);
    if (caught_up) {
        worker->sent_count = 0;
        worker->was_recording = worker->status.recording;
    } else {
        status.recording = worker->status.recording;
    }
    worker->status = status;
}

static bool serve(struct worker *worker, struct halite_error *err)
{
    struct pollfd fds[] = { { worker->socket, POLLIN, 0 },
                            { halite_engine_event_fd(worker->engine), POLLIN, 0 } };

    for (;;) {
        uint64_t pulse = worker->status.pulse;

        poll(fds, ARRAY_COUNT(fds), HEARTBEAT_MS);
        if (fds[0].revents && !read_command(worker, err)) {
            return false;
        }
        halite_event_clear(fds[1].fd);
        refresh(worker);
        if (worker->status.state != HALITE_ENGINE_RUNNING) {
            *err = worker->status.error;
            return worker->status.state == HALITE_ENGINE_DONE ||
                   worker->status.state == HALITE_ENGINE_LEFT;
        }
        /* A report is the heartbeat, so there is none unless the engine itself has moved. */
        if (worker->status.pulse != pulse && !send_status(worker, false, err) &&
            err->os_errno != ETIMEDOUT) {
            return false;
        }
    }
}

static bool restore(struct worker *worker, struct halite_error *err)
{
    uint64_t started_us = halite_now_us();

    if (!receive_start(worker, err) || !start_engine(worker, err) || !serve(worker, err)) {
        return false;
    }
    const struct halite_engine_stats *stats = &worker->status.stats;

    /* Its last status promises that this process will never write to the guest again. */
    halite_engine_retire(worker->engine);
    close_fd(&worker->uffd);
    close_fd(&worker->source->fd);
    worker->status.recording = false;
    log_line("restore %s: blocks=%" PRIu64 " pages=%" PRIu64 " reads=%" PRIu64 " faults=%" PRIu64
             " elapsed_ms=%" PRIu64,
             worker->status.state == HALITE_ENGINE_LEFT ? "handed over" : "finished",
             stats->installed_blocks, stats->installed_pages, stats->reads, stats->faults.count,
             (halite_now_us() - started_us) / 1000);
    return send_status(worker, true, err);
}

/* A template is shared among those who can read its files, and an fd alone does not show that. */
static bool serve_clone(const struct worker *worker, const struct halite_message *join,
                        const struct halite_fds *files, struct identity identity,
                        struct halite_error *err)
{
    for (unsigned i = 0; i < files->count; i++) {
        if (!halite_lease_suits(files->fds[i])) {
            return halite_fail(err, HALITE_INVALID, "the client cannot read the template's files");
        }
    }
    if (!join->join.page_count || join->join.page_count > HALITE_MAX_PAGES) {
        return halite_fail(err, HALITE_INVALID, "no template can have that size");
    }
    return template_connect(
        worker->socket, (struct template_request){ join, files, -1, worker->shares_fd, identity },
        err);
}

/* This changes nothing, so a client that has given up waiting can still read the pipe. */
static bool send_file(int socket, int pipe_fd, struct halite_error *err)
{
    struct halite_message message = { .type = HALITE_MESSAGE_FILE };
    AUTO_CLOSE int fd = halite_iohelper_get_file(pipe_fd, err);

    return fd >= 0 &&
           halite_message_send(socket, &message, &(struct halite_fds){ { fd }, 1 }, 0, err);
}

static bool serve_client(struct worker *worker, struct identity identity, struct halite_error *err)
{
    struct halite_message message;
    HALITE_AUTO_FDS fds = { 0 };

    if (!receive_greeting(worker->socket, &message, &fds, err)) {
        return false;
    }
    if (message.type == HALITE_MESSAGE_JOIN) {
        return serve_clone(worker, &message, &fds, identity, err);
    }
    if (message.type == HALITE_MESSAGE_KEY) {
        return template_send_files(worker->socket, &message.key.key, err);
    }
    if (message.type == HALITE_MESSAGE_PIPE) {
        return send_file(worker->socket, fds.fds[0], err);
    }
    if (message.type == HALITE_MESSAGE_HOLD_UFFD) {
        return is_userfaultfd(fds.fds[0])
                   ? uffd_holder_start(worker->socket, fds.fds[0], &message, identity, err)
                   : halite_fail(err, HALITE_INVALID,
                                 "the client sent an fd that is not a userfaultfd");
    }
    worker->image_fd = fds.count ? take_fd(&fds.fds[0]) : -1;
    return send_welcome(worker, identity, err) && (worker->image_fd < 0 || restore(worker, err));
}

void worker_run(int socket, struct identity identity, int shares_fd)
{
    struct worker worker = { .socket = socket, .image_fd = -1, .uffd = -1, .shares_fd = shares_fd };
    struct halite_error err;
    bool good = serve_client(&worker, identity, &err);

    if (!good && err.code != HALITE_CANCELLED) {
        worker_refuse(socket, &err);
    }
    /* Nothing is freed: an engine in trouble may be waiting for a disk that never answers. */
    _exit(good ? EXIT_SUCCESS : EXIT_FAILURE);
}
