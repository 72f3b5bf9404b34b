/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Serves guests, and the template that they may share, their memory from a bucket, so that neither
 * QEMU nor halited needs a network, credentials or a key. The worker waits out any failure of the
 * bucket, and so do the guests. However a worker ends, another is started, and the one that finds
 * the restores over removes the job and the lease.
 *
 * A worker gives up root before it reads from the bucket. Its clients take memory only over a
 * connection that root has made, so a child that stays root makes those, and passes them on. Each
 * of the two ends when the other does.
 */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include "halite/base/fds.h"
#include "halite/host/control.h"
#include "halite/job/service-socket.h"
#include "halite/ops/transfer/fetch-job.h"
#include "halite/read/source-fetchers.h"
#include "halite/read/source-peer.h"
#include "halite/remote/remote-image.h"
#include "halite/service/work.h"

#define LOG_FILE "fetch.log"
#define MAX_LOG_BYTES MIB

enum {
    MAX_RESTART_MS = 3200,
    /* Nothing tells when QEMU's socket appears, and the guest's start waits for the call. */
    CALL_MS = 2,
    CLIENTS_PER_CALL_MS = 16,
    LATE_CALL_MS = 100,
    IDLE_MS = 1000,
    LINGER_MS = 10000,
    /* Then a template is hung up on, so that it turns to the fetcher of any later command. */
    TEMPLATE_RETRY_MS = 3000,
    PREFETCH_RETRY_S = 5,
    LOG_INTERVAL_S = 30
};

struct connection {
    int socket;
    uint32_t retry_ms; /* How long a read may keep failing. */
};

/* A process has one, which its threads use until it ends. */
static struct {
    struct fetch_job job;
    GPtrArray *clients;
    const struct halite_part *image;
    struct location *location;
    struct halite_reader *reader;
    struct halite_lock *lease;
    _Atomic gint64 next_log_us;
} worker;

static void open_log(const struct halite_cache *cache)
{
    g_autofree char *path = g_build_filename(cache->directory, LOG_FILE, NULL);
    struct stat status;
    bool is_long = stat(path, &status) == 0 && (uint64_t)status.st_size > MAX_LOG_BYTES;
    AUTO_CLOSE int fd =
        open(path, O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_CLOEXEC | (is_long ? O_TRUNC : 0),
             0600);

    dup2(fd, STDERR_FILENO);
}

static void log_failure(const struct halite_error *err)
{
    gint64 now_us = g_get_monotonic_time(), due_us = worker.next_log_us;

    if (now_us >= due_us &&
        atomic_compare_exchange_strong(&worker.next_log_us, &due_us,
                                       now_us + LOG_INTERVAL_S * G_USEC_PER_SEC)) {
        g_autoptr(GDateTime) now = g_date_time_new_now_utc();
        g_autofree char *time = g_date_time_format(now, "%FT%TZ");
        g_autofree char *name = halite_manifest_full_name(worker.job.manifest);

        progress_note("%s %s: %s", time, name, err->message);
    }
}

/* Returns the connection, or -1; with ECONNREFUSED if no QEMU is restoring our image. */
static int call_qemu(const char *pid_file, enum halite_control_request request,
                     struct halite_error *err)
{
    struct halite_control_report report;
    uint8_t whole_id[HALITE_IMAGE_ID_BYTES] = { 0 };
    char id[HALITE_ID_TEXT_BYTES];
    g_autofree char *text = NULL;
    guint64 pid;

    halite_error_set_errno(err, ECONNREFUSED, "no restore is under way");
    AUTO_CLOSE int socket =
        g_file_get_contents(pid_file, &text, NULL, NULL) &&
                g_ascii_string_to_unsigned(g_strstrip(text), 10, 1, INT_MAX, &pid, NULL)
            ? halite_control_call((pid_t)pid, request, &report, err)
            : -1;

    if (socket < 0) {
        return -1;
    }
    memcpy(whole_id, report.image_id, sizeof(report.image_id));
    halite_id_format(whole_id, id);
    return strncmp(id, worker.image->name, 2 * sizeof(report.image_id)) == 0 ? take_fd(&socket)
                                                                             : -1;
}

static bool is_qemu(const char *client)
{
    return g_path_is_absolute(client);
}

/*
 * The command is asked first: it lets go only when its QEMUs are there, or never will be. A
 * template is needed only by those, or by the clones of another job.
 */
static bool is_needed(void)
{
    struct halite_error err;

    if (fetch_job_is_held(&worker.job)) {
        return true;
    }
    FOR_EACH (const char, client, worker.clients) {
        if (!is_qemu(client)) {
            continue;
        }
        AUTO_CLOSE int socket = call_qemu(client, HALITE_CONTROL_ASK, &err);

        if (socket >= 0 || err.os_errno != ECONNREFUSED) {
            return true;
        }
    }
    return false;
}

/* Returns the connection, of which the worker has a duplicate; or -1. */
static int connect_to(const char *client, int channel)
{
    struct halite_error err;
    AUTO_CLOSE int socket = is_qemu(client) ? call_qemu(client, HALITE_CONTROL_FETCHER, &err)
                                            : halite_fetchers_connect(client);
    uint32_t retry_ms = is_qemu(client) ? UINT32_MAX : TEMPLATE_RETRY_MS;

    return socket >= 0 &&
                   halite_packet_send(channel, &retry_ms, sizeof(retry_ms),
                                      &(struct halite_fds){ { socket }, 1 }, LATE_CALL_MS, &err)
               ? take_fd(&socket)
               : -1;
}

/*
 * A QEMU stops listening before it reads the image's access order, which its next save needs. The
 * wait has a limit, since one that was recovered keeps its connection while a read is unanswered.
 */
static void await_hang_ups(const struct pollfd *fds, guint count)
{
    gint64 end_ms = g_get_monotonic_time() / 1000 + LINGER_MS;

    for (guint i = 0; i < count; i++) {
        if (fds[i].fd >= 0 && is_qemu(worker.clients->pdata[i])) {
            gint64 left_ms = end_ms - g_get_monotonic_time() / 1000;

            poll((struct pollfd[]){ fds[i], fds[count] }, 2, (int)MAX(left_ms, 0));
        }
    }
}

/* The child. It begins when the worker has sent a byte, and calls again whoever hangs up. */
static _Noreturn void connect_for_worker(int channel)
{
    guint count = worker.clients->len;
    struct pollfd *fds = g_new(struct pollfd, count + 1);
    char byte;

    prctl(PR_SET_NAME, "halite-connect");
    for (guint i = 0; i <= count; i++) {
        fds[i] = (struct pollfd){ i < count ? -1 : channel, POLLRDHUP, 0 };
    }
    for (bool has_begun = read(channel, &byte, 1) == 1;
         has_begun && !fds[count].revents && is_needed();) {
        int call_ms = fetch_job_is_held(&worker.job)
                          ? CALL_MS * (int)DIV_UP(count, CLIENTS_PER_CALL_MS)
                          : LATE_CALL_MS;
        bool has_all = true;

        for (guint i = 0; i < count; i++) {
            if (fds[i].revents) {
                close_fd(&fds[i].fd);
            }
            if (fds[i].fd < 0) {
                has_all &= (fds[i].fd = connect_to(worker.clients->pdata[i], channel)) >= 0;
            }
        }
        poll(fds, count + 1, has_all ? IDLE_MS : call_ms);
    }
    await_hang_ups(fds, count);
    _exit(EXIT_SUCCESS);
}

/* Returns the worker's end of the channel, or -1. There are no threads yet. */
static int start_connecting(struct halite_error *err)
{
    int ends[2];
    pid_t pid = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0 ? -1 : fork();

    if (pid < 0) {
        return halite_fail_errno_fd(err, errno, "cannot start the process that connects to QEMU");
    }
    if (pid == 0) {
        close(ends[0]);
        connect_for_worker(ends[1]);
    }
    signal(SIGCHLD, SIG_IGN);
    close(ends[1]);
    return ends[0];
}

/* Returns NULL if nobody wants one any more. */
static struct connection *await_connection(int channel)
{
    HALITE_AUTO_FDS fds = { 0 };
    uint32_t retry_ms;

    return poll(&(struct pollfd){ channel, POLLIN, 0 }, 1, -1) == 1 &&
                   halite_packet_receive(channel, &retry_ms, &(size_t){ sizeof(retry_ms) }, &fds,
                                         LATE_CALL_MS, IGNORE_ERROR) &&
                   fds.count
               ? g_memdup2(&(struct connection){ take_fd(&fds.fds[0]), retry_ms },
                           sizeof(struct connection))
               : NULL;
}

/* Before the first request. A guest is not left without its memory for want of a user. */
static void go_online(void)
{
    struct halite_error err;

    if (!work_drop_privileges(&err)) {
        progress_note("%s, so the bucket is read as root", err.message);
    }
    if (worker.job.lease_id && worker.image) {
        worker.lease = halite_lease_resume(&worker.location->transfer, &worker.image->object,
                                           worker.job.lease_id, &err);
    }
}

static ssize_t read_for_guest(G_GNUC_UNUSED struct halite_source *source, void *buffer,
                              size_t length, uint64_t offset, struct halite_error *err)
{
    ssize_t count =
        halite_source_try(halite_reader_source(worker.reader), buffer, length, offset, err);

    if (count < 0) {
        log_failure(err);
    }
    return count;
}

static void prefetch_all(bool is_traced, unsigned width)
{
    for (struct halite_error err;
         !halite_remote_image_prefetch(worker.reader, is_traced, width, &err);
         sleep(PREFETCH_RETRY_S)) {
        log_failure(&err);
    }
}

/*
 * What the guest asks for does not queue behind this: it goes at once, on another connection. The
 * rest follows the traced blocks without a break, for what comes while libvirt is starting QEMU
 * spares the guest most of its faults.
 */
static void *prefetch(G_GNUC_UNUSED void *opaque)
{
    prefetch_all(true, worker.location->plain->width);
    prefetch_all(false, MAX(worker.location->plain->width / 2, 1));
    return NULL;
}

/* A clone that shares its memory may never ask for anything, and so has only this thread. */
static void *serve_client(void *opaque)
{
    g_autofree struct connection *connection = opaque;
    AUTO_CLOSE int socket = connection->socket;
    struct halite_source source = { .read = read_for_guest,
                                    .bytes = halite_reader_source(worker.reader)->bytes,
                                    .retry_ms = connection->retry_ms };
    struct halite_error err;

    poll(&(struct pollfd){ socket, POLLIN, 0 }, 1, -1);
    if (!halite_source_serve(&source, socket, &err) && err.code != HALITE_CANCELLED) {
        log_failure(&err);
    }
    shutdown(socket, SHUT_RDWR);
    return NULL;
}

/* The command may reach a bucket that this user or this service cannot, and has filled the cache. A
 * QEMU that gets no fetcher fails to start, and the command then fetches everything itself. */
static bool check_bucket_is_reached(struct halite_error *err)
{
    struct halite_transfer *transfer = &worker.location->transfer;
    g_autofree char *key = halite_key_of(transfer, HALITE_OBJECTS, worker.image->object.hash);

    return !fetch_job_is_held(&worker.job) || halite_remote_has(transfer->remote, key, err);
}

static bool serve(const struct halite_cache *cache, struct halite_error *err)
{
    AUTO_CLOSE int channel = start_connecting(err);
    pthread_t thread;

    if (channel < 0 ||
        !(worker.reader = halite_remote_image_open(&worker.location->transfer, worker.job.manifest,
                                                   cache, go_online, err)) ||
        !halite_thread_start(&thread, "halite-prefetch", prefetch, NULL, err) ||
        !check_bucket_is_reached(err)) {
        return false;
    }
    if (write(channel, "", 1) != 1) {
        return halite_fail_errno(err, errno, "cannot reach the process that connects to QEMU");
    }
    for (struct connection *next; (next = await_connection(channel)); pthread_detach(thread)) {
        if (!halite_thread_start(&thread, "halite-client", serve_client, next, err)) {
            return false;
        }
    }
    return true;
}

static bool work(const char *path, struct halite_error *err)
{
    struct fetch_job *job = &worker.job;
    struct halite_cache cache;

    if (!fetch_job_enter(path, job, err)) {
        return false;
    }
    worker.clients = fetch_job_clients(job);
    worker.image = halite_manifest_find(job->manifest, HALITE_PART_MEMORY, NULL);
    bool is_over = !worker.image || !is_needed();

    if (is_over) {
        unlink(path);
    }
    if (!location_find_cache(&cache, !is_over, err)) {
        return false;
    }
    open_log(&cache);
    worker.location = fetch_job_open_location(job, err);
    if (worker.location && is_over) {
        go_online();
        halite_lock_free(worker.lease);
        return true;
    }
    bool is_done = worker.location && serve(&cache, err);

    if (!is_done && err->code != HALITE_CANCELLED) {
        worker.next_log_us = 0;
        log_failure(err);
    }
    /* Its threads are still at work. */
    _exit(is_done ? EXIT_SUCCESS : EXIT_FAILURE);
}

static int attend(const char *path, const char *uuid, struct halite_error *err)
{
    pid_t pid = fetch_job_find_worker(path);

    return pid < 0 ? WORK_DONE : pid ? work_await_process(pid) : work_spawn(&fetch_work, uuid, err);
}

const struct work_kind fetch_work = { "fetch", service_directory, FETCH_JOB_SUFFIX, MAX_RESTART_MS,
                                      attend,  .work = work };
