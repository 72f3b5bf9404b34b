/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * One thread watches over the restore: first the worker, and if that ends early, an engine of its
 * own. It alone touches the client and the engine; others see a copy of the status, under the
 * lock, and ask for things through flags that it polls.
 */
#include "restore-daemon/client/restore.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>

#include "halite/base/output.h"
#include "halite/base/util.h"
#include "halite/base/window.h"
#include "halite/guest/trace-file.h"
#include "halite/host/lease.h"
#include "halite/host/uffd.h"

#define TICK_MS 10
/* Reads must be timed for this long to tell their rate. */
#define RATE_SAMPLE_US 50000
#define OPEN_READ_BYTES (512 * KIB)
#define ASSUMED_BYTES_PER_US 100.0

struct halite_restore {
    /* Constant once started. */
    struct halite_restore_options options;
    uint64_t base;
    struct halite_reader *reader;
    uint64_t *addresses;
    struct halite_cpu_threads cpu_threads;
    uint64_t opening_us, started_us, grace_us;
    int wake_fd;

    /* The owner's. */
    pthread_t thread;
    bool has_thread;

    /* The thread's while it runs. */
    int image_fd, uffd, stray_pidfd;
    struct halite_client *client;
    struct halite_source *source;
    struct halite_engine *engine;
    struct halite_trace fresh, touches, stored_order;
    size_t recorded_count; /* Of `touches`; the rest are faults on blocks that were not there. */
    bool recording;

    /* Requests to the thread; they publish nothing. */
    struct halite_window window;
    atomic_bool hurried, stopping;

    /* Only the thread writes it, and under the lock. */
    pthread_mutex_t lock;
    struct halite_restore_status status;
};
DEFINE_AUTO(halite_restore)
DEFINE_AUTO(halite_output)

static const char *explain_lease(int os_errno)
{
    switch (os_errno) {
    case EAGAIN:
        return "something has it open for writing; close that";
    case EACCES:
        return "QEMU does not own it; run halited";
    case EMEDIUMTYPE:
        return "halited leases only bare images and libvirt's files; let QEMU own it";
    default:
        return "its file system gives none; move it";
    }
}

static bool hold_image(struct halite_restore *restore, int fd, struct halite_error *err)
{
    struct halite_client *client = restore->client;
    int leased =
        client && client->leased_fd >= 0 ? take_fd(&client->leased_fd) : halite_lease_take(fd);

    restore->status.leased = leased >= 0;
    if (leased < 0 && restore->options.require_lease) {
        return halite_fail(
            err, HALITE_UNSUPPORTED,
            "no lease keeps writers off the image (%s, or accept the risk with restore=lazy)",
            explain_lease(client && leased == -EACCES ? client->lease_errno : -leased));
    }
    restore->image_fd = leased >= 0 ? leased : fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return restore->image_fd >= 0 || halite_fail_errno(err, errno, "cannot keep the image open");
}

struct halite_restore *halite_restore_new(int fd, uint64_t base,
                                          const struct halite_restore_options *options,
                                          bool *try_eager, struct halite_error *err)
{
    AUTO(halite_restore) *restore = halite_alloc(1, sizeof(*restore), err);
    struct halite_daemon daemon = options->daemon;

    *try_eager = true;
    if (!restore) {
        return NULL;
    }
    pthread_mutex_init(&restore->lock, NULL);
    restore->options = *options;
    restore->base = base;
    restore->grace_us = halite_lease_grace_us();
    restore->image_fd = restore->uffd = restore->stray_pidfd = -1;
    restore->client = halite_client_connect(&daemon, fd, &restore->status.daemon_error);
    /* One that has not answered is not asked twice. */
    daemon.socket_path = NULL;
    if ((restore->wake_fd = halite_event_new(err)) < 0 ||
        (restore->uffd = halite_client_new_uffd(&daemon, restore->client, err)) < 0 ||
        !hold_image(restore, fd, err)) {
        return NULL;
    }
    uint64_t failing_since_us = 0;

    *try_eager = false;
    posix_fadvise(restore->image_fd, 0, 0, POSIX_FADV_RANDOM);
    do {
        uint64_t before_us = halite_now_us();

        restore->reader = halite_reader_open(restore->image_fd, base, err);
        restore->opening_us = halite_now_us() - before_us;
    } while (!restore->reader &&
             halite_read_should_retry(err, options->engine.retry_ms, &failing_since_us));
    return restore->reader ? TAKE(restore) : NULL;
}

struct halite_reader *halite_restore_reader(const struct halite_restore *restore)
{
    return restore->reader;
}

static const struct halite_machine *machine_of(const struct halite_restore *restore)
{
    return halite_reader_machine(restore->reader);
}

static void for_each_block(const struct halite_restore *restore,
                           void (*act)(int uffd, uint64_t address, uint64_t bytes))
{
    const struct halite_machine *machine = machine_of(restore);

    for (size_t i = 0; i < machine->block_count; i++) {
        act(restore->uffd, restore->addresses[i],
            machine->blocks[i].page_count * HALITE_PAGE_BYTES);
    }
}

static void write_trace_file(struct halite_restore *restore)
{
    struct halite_trace trace = { 0 };
    const struct halite_machine *machine = machine_of(restore);
    struct halite_error err;
    AUTO(halite_output) *output = halite_output_open(restore->options.trace_path, &err);
    bool good = output && halite_trace_append(&trace, machine, &restore->touches, machine, &err);

    halite_trace_name_cpus(&trace, restore->cpu_threads);
    if (!good || !halite_trace_file_write(halite_output_fd(output), &trace, machine, &err) ||
        !halite_output_commit(output, &err)) {
        halite_error_prefix(&err, "no trace file was written");
        restore->options.warn(err.message);
    }
    halite_trace_clear(&trace);
}

static void publish(struct halite_restore *restore, const struct halite_engine_status *status)
{
    bool changed = status->state != restore->status.engine.state;

    pthread_mutex_lock(&restore->lock);
    restore->status.engine = *status;
    pthread_mutex_unlock(&restore->lock);
    if (changed) {
        restore->options.changed(restore->options.opaque);
    }
}

/* Takes in a report from either engine. That it is done is published only after detaching. */
static void absorb(struct halite_restore *restore, struct halite_engine_status status,
                   const struct halite_trace *touches)
{
    const struct halite_machine *machine = machine_of(restore);
    struct halite_error ignored; /* Touches that cannot be kept cost only order. */

    halite_trace_append(&restore->touches, machine, touches, machine, &ignored);
    if (restore->recording && !status.recording) {
        restore->recording = false;
        restore->recorded_count = restore->touches.count;
        if (restore->options.trace_path) {
            write_trace_file(restore);
        }
    }
    if (status.state == HALITE_ENGINE_DONE) {
        status.state = restore->status.engine.state;
    }
    publish(restore, &status);
}

/* Waits a tick, or for one of the fds, and looks at the lease. */
static void tick(struct halite_restore *restore, int fd, int other_fd)
{
    struct pollfd fds[] = { { restore->wake_fd, POLLIN, 0 },
                            { fd, POLLIN, 0 },
                            { other_fd, POLLIN, 0 } };

    if (poll(fds, ARRAY_COUNT(fds), TICK_MS) > 0 && fds[0].revents) {
        halite_event_clear(restore->wake_fd);
    }
    if (restore->status.leased && halite_lease_is_broken(restore->image_fd)) {
        restore->hurried = true;
    }
}

static bool tell_worker(struct halite_restore *restore, enum halite_message_type type, bool *told,
                        struct halite_error *err)
{
    struct halite_message message = { .type = type };

    if (*told) {
        return true;
    }
    *told = true;
    /* A worker that has just finished has closed its end; what it said last decides. */
    return halite_message_send(restore->client->socket, &message, NULL, 0, err) ||
           err->os_errno == EPIPE || err->os_errno == ECONNRESET;
}

static bool start_worker(struct halite_restore *restore, struct halite_error *err)
{
    const struct halite_engine_options *engine = &restore->options.engine;
    struct halite_message message = {
        .type = HALITE_MESSAGE_START,
        .flags = (engine->fill ? HALITE_START_FILL : 0) |
                 (engine->readahead ? HALITE_START_READAHEAD : 0) |
                 (engine->throttle ? HALITE_START_THROTTLE : 0) |
                 (engine->head_start ? HALITE_START_HEAD_START : 0) |
                 (restore->recording ? HALITE_START_RECORD : 0) |
                 (restore->options.io_uring ? HALITE_START_IO_URING : 0),
        .start = { .base = restore->base, .block_count = machine_of(restore)->block_count },
    };

    memcpy(message.start.image_id, halite_reader_info(restore->reader)->id, HALITE_IMAGE_ID_BYTES);
    memcpy(message.start.addresses, restore->addresses,
           message.start.block_count * sizeof(*restore->addresses));
    return halite_message_send(restore->client->socket, &message,
                               &(struct halite_fds){ { restore->uffd }, 1 }, 0, err);
}

static bool absorb_message(struct halite_restore *restore, struct halite_message *message,
                           struct halite_error *err)
{
    if (message->type != HALITE_MESSAGE_STATUS) {
        return halite_fail(err, HALITE_IO, "%s",
                           message->type == HALITE_MESSAGE_FAILURE ? message->failure.text
                                                                   : "it spoke out of turn");
    }
    struct halite_trace touches = { message->status.touches, message->status.touch_count, 0 };
    struct halite_engine_status status = {
        .recording = message->flags & HALITE_STATUS_RECORDING,
        .stats = message->status.stats,
    };

    absorb(restore, status, &touches);
    return true;
}

/* Returns whether the worker saw it through. */
static bool watch_worker(struct halite_restore *restore, struct halite_error *err)
{
    const struct halite_client *client = restore->client;
    uint64_t timeout_us = restore->options.daemon.timeout_ms * UINT64_C(1000);
    bool told_hurry = false, told_stop = !restore->recording;
    struct halite_message message;

    for (uint64_t heard_us = halite_now_us(); !restore->stopping;) {
        tick(restore, client->socket, client->pidfd);
        /* Noted before listening, so that whatever the worker said by then is heard first. */
        bool gone = poll(&(struct pollfd){ client->pidfd, POLLIN, 0 }, 1, 0) > 0;
        uint64_t now_us = halite_now_us();

        while (halite_message_receive(client->socket, &message, NULL, 0, err)) {
            if (!absorb_message(restore, &message, err)) {
                return false;
            }
            if (message.flags & HALITE_STATUS_DONE) {
                return true;
            }
            heard_us = now_us = halite_now_us();
        }
        if (gone || err->os_errno != ETIMEDOUT) {
            return halite_fail(err, HALITE_IO, "it died or hung up");
        }
        if (now_us - heard_us > timeout_us) {
            return halite_fail(err, HALITE_IO, "it was silent for %u ms",
                               restore->options.daemon.timeout_ms);
        }
        if ((restore->hurried && !tell_worker(restore, HALITE_MESSAGE_HURRY, &told_hurry, err)) ||
            (!halite_window_is_open(&restore->window) &&
             !tell_worker(restore, HALITE_MESSAGE_STOP_RECORDING, &told_stop, err))) {
            return false;
        }
    }
    return halite_fail(err, HALITE_CANCELLED, "cancelled");
}

static void give_up_on_worker(struct halite_restore *restore, struct halite_error *cause)
{
    halite_error_prefix(cause, "QEMU took over from halited's worker");
    restore->stray_pidfd = take_fd(&restore->client->pidfd);
    halite_client_free(TAKE(restore->client));
    pthread_mutex_lock(&restore->lock);
    restore->status.in_daemon = false;
    restore->status.daemon_error = *cause;
    pthread_mutex_unlock(&restore->lock);
    restore->options.warn(cause->message);
}

static bool start_engine(struct halite_restore *restore, struct halite_error *err)
{
    struct halite_engine_options options = restore->options.engine;

    options.record = restore->recording;
    restore->source =
        halite_source_new(restore->image_fd, restore->base, restore->options.io_uring, err);
    if (restore->source) {
        struct halite_engine_job job = { restore->reader, restore->source, restore->uffd,
                                         restore->addresses };

        restore->engine = halite_engine_start(&job, &options, err);
    }
    return restore->engine;
}

static bool watch_engine(struct halite_restore *restore, struct halite_error *err)
{
    int event_fd = halite_engine_event_fd(restore->engine);
    struct halite_engine_status status = { .state = HALITE_ENGINE_RUNNING };

    while (status.state != HALITE_ENGINE_DONE && !restore->stopping) {
        if (restore->stray_pidfd >= 0) {
            /* Faults that the worker took and never answered come again. It may yet take more. */
            bool gone = poll(&(struct pollfd){ restore->stray_pidfd, POLLIN, 0 }, 1, 0) > 0;

            for_each_block(restore, halite_uffd_wake);
            if (gone) {
                close_fd(&restore->stray_pidfd);
            }
        }
        tick(restore, event_fd, -1);
        if (restore->hurried) {
            halite_engine_hurry(restore->engine);
        } else if (restore->recording && !halite_window_is_open(&restore->window)) {
            halite_engine_stop_recording(restore->engine);
        }
        halite_event_clear(event_fd);
        halite_engine_status(restore->engine, &status, &restore->fresh);
        if (status.state == HALITE_ENGINE_FATAL) {
            *err = status.error;
            return false;
        }
        absorb(restore, status, &restore->fresh);
    }
    return true;
}

static void let_go(struct halite_restore *restore)
{
    halite_engine_free(TAKE(restore->engine));
    halite_source_free(TAKE(restore->source));
    halite_client_free(TAKE(restore->client));
    if (restore->addresses && restore->uffd >= 0) {
        for_each_block(restore, halite_uffd_unregister);
    }
    close_fd(&restore->uffd);
    if (restore->status.leased && restore->image_fd >= 0) {
        /* Works for the file's owner. Otherwise the lease ends with the worker's copy of the fd. */
        fcntl(restore->image_fd, F_SETLEASE, F_UNLCK);
    }
    close_fd(&restore->image_fd);
}

static void *watch(void *opaque)
{
    struct halite_restore *restore = opaque;
    struct halite_error err;
    bool done = restore->client && watch_worker(restore, &err);

    if (!done && !restore->stopping) {
        if (restore->client) {
            give_up_on_worker(restore, &err);
        }
        if ((!restore->engine && !start_engine(restore, &err)) || !watch_engine(restore, &err)) {
            restore->options.fatal(err.message);
            return NULL;
        }
    }
    if (restore->stopping) {
        return NULL;
    }
    struct halite_engine_status status = restore->status.engine;

    if (!halite_reader_trace(restore->reader, &restore->stored_order, &err)) {
        halite_error_prefix(&err, "the image's access order is lost");
        restore->options.warn(err.message);
    }
    let_go(restore);
    status.state = HALITE_ENGINE_DONE;
    publish(restore, &status);
    return NULL;
}

/* Registering comes first, so that no stray access can put zeros in what was just emptied. */
static bool arm(struct halite_restore *restore, const struct halite_ram *ram,
                struct halite_error *err)
{
    restore->addresses = halite_ram_addresses(ram, err);
    for (size_t i = 0; restore->addresses && i < ram->machine->block_count; i++) {
        size_t bytes = ram->machine->blocks[i].page_count * HALITE_PAGE_BYTES;

        if (!halite_uffd_register(restore->uffd, restore->addresses[i], bytes, err)) {
            return false;
        }
        if (madvise(ram->mappings[i].host, bytes, MADV_DONTNEED) < 0) {
            return halite_fail_errno(err, errno, "cannot empty guest RAM");
        }
    }
    return restore->addresses;
}

/* A third of the time is kept in hand. */
static bool arrives_in_grace(const struct halite_restore *restore, uint64_t bytes,
                             double bytes_per_us)
{
    return (double)bytes <= bytes_per_us * (double)restore->grace_us * 2 / 3;
}

/* Judges by how long the image took to open, without waiting for any more reads. */
static bool plainly_outruns_writer(const struct halite_restore *restore)
{
    double bytes_per_us = (double)OPEN_READ_BYTES / (double)(restore->opening_us + 1);

    return arrives_in_grace(restore, halite_reader_info(restore->reader)->block_bytes,
                            MIN(bytes_per_us, ASSUMED_BYTES_PER_US));
}

bool halite_restore_start(struct halite_restore *restore, const struct halite_mapping *mappings,
                          struct halite_cpu_threads cpu_threads, struct halite_error *err)
{
    const struct halite_image_info *info = halite_reader_info(restore->reader);
    struct halite_restore_status *status = &restore->status;

    restore->recording =
        restore->options.record_ms && (!info->trace_count || restore->options.trace_path);
    halite_window_init(&restore->window, restore->recording ? restore->options.record_ms : 0);
    /* Otherwise the guest may be waiting for the reads to show their rate. */
    restore->options.engine.head_start = info->trace_count && plainly_outruns_writer(restore);
    restore->cpu_threads = cpu_threads;
    restore->started_us = halite_now_us();
    status->engine.recording = restore->recording;
    status->block_count = info->block_count;
    status->block_bytes = info->block_bytes;
    if (!arm(restore, &(struct halite_ram){ machine_of(restore), mappings }, err)) {
        return false;
    }
    if (restore->client && !start_worker(restore, &status->daemon_error)) {
        halite_client_free(TAKE(restore->client));
    }
    status->in_daemon = restore->client;
    status->worker_pid = restore->client ? restore->client->pid : 0;
    restore->has_thread =
        (restore->client || start_engine(restore, err)) &&
        halite_thread_start(&restore->thread, "halite-restore", watch, restore, err);
    return restore->has_thread;
}

static void join(struct halite_restore *restore)
{
    if (restore->has_thread) {
        pthread_join(restore->thread, NULL);
        restore->has_thread = false;
    }
}

/* What was recorded, then what the image knew, then the faults that it did not foresee. */
bool halite_restore_order(struct halite_restore *restore, struct halite_trace *order,
                          struct halite_error *err)
{
    const struct halite_machine *machine = machine_of(restore);

    join(restore);
    struct halite_trace recorded = restore->touches, missed = restore->touches;

    halite_trace_name_cpus(&restore->touches, restore->cpu_threads);
    recorded.count = restore->recorded_count;
    missed.touches += missed.count ? recorded.count : 0;
    missed.count -= recorded.count;
    return halite_trace_append(order, machine, &recorded, machine, err) &&
           halite_trace_append(order, machine, &restore->stored_order, machine, err) &&
           halite_trace_append(order, machine, &missed, machine, err);
}

int halite_restore_take_stray_worker(struct halite_restore *restore)
{
    join(restore);
    return take_fd(&restore->stray_pidfd);
}

void halite_restore_free(struct halite_restore *restore)
{
    if (!restore) {
        return;
    }
    restore->stopping = true;
    join(restore);
    let_go(restore);
    halite_reader_free(restore->reader);
    halite_trace_clear(&restore->fresh);
    halite_trace_clear(&restore->touches);
    halite_trace_clear(&restore->stored_order);
    close_fd(&restore->stray_pidfd);
    close_fd(&restore->wake_fd);
    pthread_mutex_destroy(&restore->lock);
    free(restore->addresses);
    free(restore);
}

void halite_restore_guest_runs(struct halite_restore *restore)
{
    halite_window_guest_runs(&restore->window);
}

void halite_restore_hurry(struct halite_restore *restore)
{
    if (!atomic_exchange(&restore->hurried, true)) {
        halite_event_signal(restore->wake_fd);
    }
}

void halite_restore_status(struct halite_restore *restore, struct halite_restore_status *status)
{
    pthread_mutex_lock(&restore->lock);
    *status = restore->status;
    pthread_mutex_unlock(&restore->lock);
}

bool halite_restore_can_outrun_writer(struct halite_restore *restore)
{
    struct halite_restore_status status;
    uint64_t elapsed_us = halite_now_us() - restore->started_us;

    halite_restore_status(restore, &status);
    /* Once the engine has stopped, waiting would change nothing. */
    if (status.engine.state != HALITE_ENGINE_RUNNING || plainly_outruns_writer(restore)) {
        return true;
    }
    uint64_t read_bytes = MIN(status.engine.stats.read_bytes, status.block_bytes);

    return elapsed_us >= RATE_SAMPLE_US &&
           arrives_in_grace(restore, status.block_bytes - read_bytes,
                            (double)read_bytes / (double)elapsed_us);
}
