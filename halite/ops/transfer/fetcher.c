/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * "halite fetch URL PID-FILE" is a supervisor and a worker. The supervisor has no threads and no
 * network: it starts the worker again whenever that dies, for as long as there is a restore to
 * feed. The worker waits out any failure of the bucket, and so does the guest. A third process
 * holds a lease on the checkpoint, so that the guest keeps that if the others die.
 *
 * Standard input brings a struct briefing and the manifest, so that the key is on no command line,
 * and a checkpoint that is replaced meanwhile is not mixed up with this one.
 */
#include "halite/ops/transfer/fetcher.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "halite/host/control.h"
#include "halite/read/source-peer.h"
#include "halite/remote/remote-image.h"
#include "halite/virt/connection.h"

#define LOG_FILE "fetch.log"
#define MAX_LOG_BYTES MIB

enum {
    SUPERVISE_MS = 100,
    MAX_RESTART_MS = 3200,
    LAST_READS_MS = 5000,
    CALL_US = 2000,
    PREFETCH_RETRY_S = 5,
    LOG_INTERVAL_S = 30
};

struct briefing {
    struct halite_key key;
    uint64_t has_key, manifest_bytes;
};

struct fetcher {
    const char *url, *pid_file;
    struct briefing briefing;
    struct halite_manifest *manifest;
    const char *image_id;
};

/* The worker's. Its source is what QEMU reads. */
struct feeding {
    struct halite_source source;
    const struct fetcher *fetcher;
    struct halite_reader *reader;
    unsigned width;
    int socket;
    _Atomic gint64 next_log_us;
};

static int open_log(const struct halite_cache *cache)
{
    g_autofree char *path = g_build_filename(cache->directory, LOG_FILE, NULL);
    struct stat status;
    bool is_long = stat(path, &status) == 0 && (uint64_t)status.st_size > MAX_LOG_BYTES;

    return open(path,
                O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_CLOEXEC | (is_long ? O_TRUNC : 0),
                0600);
}

struct halite_lock *fetcher_lease(struct location *location, const struct halite_manifest *manifest)
{
    const struct halite_part *part = halite_manifest_find(manifest, HALITE_PART_MEMORY, NULL);
    struct halite_error ignored;

    return halite_lock_lease(&location->transfer, &part->object, &ignored);
}

int fetcher_start(const struct location *location, const struct halite_manifest *manifest,
                  const char *pid_file, struct halite_error *err)
{
    g_autofree char *text = halite_manifest_encode(manifest);
    const char *argv[] = {
        "/proc/self/exe", "halite", "fetch", location->plain->url, pid_file, NULL
    };
    struct briefing briefing = { .has_key = location->key != NULL, .manifest_bytes = strlen(text) };
    GSpawnFlags flags =
        G_SPAWN_FILE_AND_ARGV_ZERO | G_SPAWN_STDOUT_TO_DEV_NULL | G_SPAWN_STDERR_TO_DEV_NULL;
    g_autoptr(GError) error = NULL;
    AUTO_CLOSE int input = -1;

    if (!g_spawn_async_with_pipes(NULL, (char **)argv, NULL, flags, NULL, NULL, NULL, &input, NULL,
                                  NULL, &error)) {
        halite_error_set(err, HALITE_IO, "cannot start the fetcher: %s", error->message);
        return -1;
    }
    if (location->key) {
        briefing.key = *location->key;
    }
    bool is_briefed = halite_write_all(input, &briefing, sizeof(briefing), err) &&
                      halite_write_all(input, text, strlen(text), err);

    explicit_bzero(&briefing, sizeof(briefing));
    return is_briefed || halite_fail_prefix(err, "the fetcher") ? take_fd(&input) : -1;
}

static void log_line(const struct fetcher *f, const char *text)
{
    g_autoptr(GDateTime) now = g_date_time_new_now_utc();
    g_autofree char *time = g_date_time_format(now, "%FT%TZ");

    progress_note("%s %s@%s: %s", time, f->manifest->domain, f->manifest->checkpoint->name, text);
}

static void log_failure(struct feeding *self, const struct halite_error *err)
{
    gint64 now_us = g_get_monotonic_time(), due_us = self->next_log_us;

    if (now_us >= due_us &&
        atomic_compare_exchange_strong(&self->next_log_us, &due_us,
                                       now_us + LOG_INTERVAL_S * G_USEC_PER_SEC)) {
        log_line(self->fetcher, err->message);
    }
}

/* Returns the connection, or -1; with ECONNREFUSED if no QEMU is restoring our image. */
static int call_qemu(const struct fetcher *f, enum halite_control_request request,
                     struct halite_error *err)
{
    struct halite_control_report report;
    uint8_t whole_id[HALITE_IMAGE_ID_BYTES] = { 0 };
    char id[HALITE_ID_TEXT_BYTES];
    g_autofree char *text = NULL;
    guint64 pid;

    halite_error_set_errno(err, ECONNREFUSED, "no restore is under way");
    AUTO_CLOSE int socket =
        g_file_get_contents(f->pid_file, &text, NULL, NULL) &&
                g_ascii_string_to_unsigned(g_strstrip(text), 10, 1, INT_MAX, &pid, NULL)
            ? halite_control_call((pid_t)pid, request, &report, err)
            : -1;

    if (socket < 0) {
        return -1;
    }
    memcpy(whole_id, report.image_id, sizeof(report.image_id));
    halite_id_format(whole_id, id);
    return strncmp(id, f->image_id, 2 * sizeof(report.image_id)) == 0 ? take_fd(&socket) : -1;
}

/* The starter is asked first: it lets go only when its QEMU is there, or never will be. */
static bool is_needed(const struct fetcher *f)
{
    struct halite_error err;

    if (poll(&(struct pollfd){ STDIN_FILENO, POLLIN, 0 }, 1, 0) == 0) {
        return true;
    }
    AUTO_CLOSE int socket = call_qemu(f, HALITE_CONTROL_ASK, &err);

    return socket >= 0 || err.os_errno != ECONNREFUSED;
}

static ssize_t read_for_guest(struct halite_source *source, void *buffer, size_t length,
                              uint64_t offset, struct halite_error *err)
{
    struct feeding *self = (struct feeding *)source;
    ssize_t count =
        halite_source_try(halite_reader_source(self->reader), buffer, length, offset, err);

    if (count < 0) {
        log_failure(self, err);
    }
    return count;
}

static void prefetch_all(struct feeding *self, bool is_traced, unsigned width)
{
    for (struct halite_error err;
         !halite_remote_image_prefetch(self->reader, is_traced, width, &err);
         sleep(PREFETCH_RETRY_S)) {
        log_failure(self, &err);
    }
}

/*
 * What the guest asks for does not queue behind this: it goes at once, on another connection. The
 * rest follows the traced blocks without a break, for what comes while libvirt is starting QEMU
 * spares the guest most of its faults.
 */
static void *prefetch(void *opaque)
{
    struct feeding *self = opaque;

    prefetch_all(self, true, self->width);
    prefetch_all(self, false, MAX(self->width / 2, 1));
    return NULL;
}

/* Serving does not return while a thread of it waits for the bucket, even if QEMU has hung up. */
static void *watch_socket(void *opaque)
{
    struct feeding *self = opaque;

    poll(&(struct pollfd){ self->socket, POLLRDHUP, 0 }, 1, -1);
    sleep(1);
    _exit(EXIT_FAILURE);
}

static struct location *open_location(const struct fetcher *f, struct halite_error *err)
{
    return location_open_with_key(f->url, f->briefing.has_key ? &f->briefing.key : NULL, false,
                                  err);
}

static void start_leaseholder(const struct fetcher *f)
{
    struct halite_error ignored; /* The worker reports it. */

    if (fork() != 0) {
        return;
    }
    prctl(PR_SET_NAME, "halite-lease");
    struct location *location = open_location(f, &ignored);
    struct halite_lock *lease = location ? fetcher_lease(location, f->manifest) : NULL;

    while (lease && is_needed(f)) {
        g_usleep(SUPERVISE_MS * 1000UL);
    }
    halite_lock_free(lease);
    _exit(EXIT_SUCCESS);
}

/* It leaves threads behind, so the process must end. */
static bool work(const struct fetcher *f, struct halite_error *err)
{
    static struct feeding self;
    struct location *location = open_location(f, err);
    struct halite_cache cache;
    pthread_t thread;

    if (!location || !location_find_cache(&cache, true, err) ||
        !(self.reader = halite_remote_image_open(&location->transfer, f->manifest, &cache, err))) {
        return false;
    }
    self.source.read = read_for_guest;
    self.source.bytes = halite_reader_source(self.reader)->bytes;
    self.source.retry_ms = UINT32_MAX;
    self.fetcher = f;
    self.width = location->plain->width;
    if (!halite_thread_start(&thread, "halite-prefetch", prefetch, &self, err)) {
        return false;
    }
    for (self.socket = call_qemu(f, HALITE_CONTROL_FEED, err); self.socket < 0;
         self.socket = call_qemu(f, HALITE_CONTROL_FEED, err)) {
        if (!is_needed(f)) {
            return true;
        }
        g_usleep(err->os_errno == ECONNREFUSED ? CALL_US : SUPERVISE_MS * 1000);
    }
    return halite_thread_start(&thread, "halite-watch", watch_socket, &self, err) &&
           halite_source_serve(&self.source, self.socket, err);
}

/* Returns -1 if it cannot, and then it is tried again. */
static pid_t start_worker(const struct fetcher *f)
{
    pid_t pid = fork();
    struct halite_error err;

    if (pid != 0) {
        return pid;
    }
    prctl(PR_SET_NAME, "halite-fetch");
    bool is_done = work(f, &err);

    if (!is_done && err.code != HALITE_CANCELLED) {
        log_line(f, err.message);
    }
    _exit(is_done ? EXIT_SUCCESS : EXIT_FAILURE);
}

/* QEMU stops answering calls before it reads the image's access order, which is its last read. */
static void dismiss(pid_t worker)
{
    for (int left_ms = LAST_READS_MS; left_ms > 0; left_ms -= SUPERVISE_MS) {
        if (waitpid(worker, NULL, WNOHANG) == worker) {
            return;
        }
        g_usleep(SUPERVISE_MS * 1000UL);
    }
    kill(worker, SIGKILL);
    waitpid(worker, NULL, 0);
}

static void supervise(const struct fetcher *f)
{
    pid_t worker = -1;
    int restart_ms = SUPERVISE_MS, left_ms = 0, status;

    for (; is_needed(f); g_usleep(SUPERVISE_MS * 1000UL)) {
        if (worker < 0 && (left_ms -= SUPERVISE_MS) <= 0) {
            worker = start_worker(f);
        } else if (worker > 0 && waitpid(worker, &status, WNOHANG) == worker) {
            if (status == 0) {
                return;
            }
            if (WIFSIGNALED(status)) {
                log_line(f, "the fetching process was killed, and is started again");
            }
            worker = -1;
            left_ms = restart_ms;
            restart_ms = MIN(2 * restart_ms, MAX_RESTART_MS);
        }
    }
    if (worker > 0) {
        dismiss(worker);
    }
}

static bool read_briefing(struct fetcher *f, struct halite_error *err)
{
    int fd = STDIN_FILENO;
    struct halite_input input = halite_input_from_fd(&fd);

    if (isatty(fd) || !halite_input_read(&input, &f->briefing, sizeof(f->briefing), err) ||
        f->briefing.manifest_bytes > HALITE_MAX_TEXT_BYTES) {
        return halite_fail(err, HALITE_INVALID, "only 'halite restore URL' runs this command");
    }
    g_autofree char *text = g_malloc0(f->briefing.manifest_bytes + 1);

    if (!halite_input_read(&input, text, f->briefing.manifest_bytes, err) ||
        !(f->manifest = halite_manifest_decode(text, err))) {
        return false;
    }
    const struct halite_part *part = halite_manifest_find(f->manifest, HALITE_PART_MEMORY, NULL);

    f->image_id = part ? part->name : NULL;
    return part || halite_fail(err, HALITE_INVALID, "the checkpoint has no memory");
}

bool fetcher_run(const char *url, const char *pid_file, struct halite_error *err)
{
    struct fetcher f = { url, .pid_file = pid_file };
    struct halite_cache cache;
    sigset_t none;

    setsid();
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    signal(SIGPIPE, SIG_IGN);
    prctl(PR_SET_NAME, "halite-refetch");
    /* A core would hold the key and the credentials. */
    setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
    if (!read_briefing(&f, err) || !location_find_cache(&cache, true, err)) {
        return false;
    }
    AUTO_CLOSE int log = open_log(&cache);

    dup2(log, STDERR_FILENO);
    setvbuf(stderr, NULL, _IOLBF, 0);
    start_leaseholder(&f);
    supervise(&f);
    return true;
}
