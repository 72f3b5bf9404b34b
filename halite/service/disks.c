/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Fetches the disks that guests already run on. A worker stays root and reads nothing from a
 * remote. It keeps nbdkit running until the base is complete, or nothing wants it any more; then it
 * finishes the stub, has a child remove the hold, and removes the job. Each step can be repeated.
 */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "halite/base/fds.h"
#include "halite/catalogue/catalogue.h"
#include "halite/disk/stub.h"
#include "halite/job/service-socket.h"
#include "halite/ops/transfer/disk-job.h"
#include "halite/remote/holds.h"
#include "halite/service/work.h"

enum {
    MAX_RESTART_MS = 3200,
    LOOK_MS = 500,
    /* The credentials are not kept for ever for the sake of a hold. */
    RELEASE_S = 60 * 60,
    MAX_RELEASE_PAUSE_S = 30
};

struct worker {
    char *root, *uuid, *nbdkit;
    const char *path;
    struct fetch_job job;
    const struct halite_part *part;
};

/* A command has replaced it, or taken it back. */
static bool is_job_gone(const struct worker *w)
{
    struct stat status;

    return fstat(w->job.fd, &status) < 0 || !status.st_nlink;
}

/* A file that is missing proves nothing: its file system may not be mounted yet. */
static bool is_disk_deleted(const struct worker *w)
{
    AUTO(halite_catalogue) *catalogue =
        access(w->job.path, F_OK) < 0 && errno == ENOENT
            ? halite_catalogue_open(w->root, w->job.manifest->uuid, HALITE_PEEK, IGNORE_ERROR)
            : NULL;

    return catalogue && !halite_catalogue_claim_of(catalogue, w->job.path);
}

/*
 * Anyone may connect who knows the name, as only those do who can read the stub. /proc/net/unix
 * shows the name that a socket was bound to, so that is another.
 */
static int listen_for_qemu(const struct worker *w, const char *path, struct halite_error *err)
{
    struct halite_address address = { { .sun_family = AF_UNIX }, sizeof(address.un) };
    char *first = address.un.sun_path;

    g_snprintf(first, sizeof(address.un.sun_path), HALITE_STUB_SOCKETS "/.%s", w->uuid);
    umask(0077);
    mkdir(HALITE_STUB_SOCKETS, 0700);
    unlink(first);
    AUTO_CLOSE int listener = halite_socket_listen(address, SOCK_STREAM);

    return listener >= 0 && rename(first, path) == 0 && chmod(path, 0666) == 0 &&
                   chmod(HALITE_STUB_SOCKETS, 0711) == 0
               ? take_fd(&listener)
               : halite_fail_errno_fd(err, errno, "cannot make a socket in " HALITE_STUB_SOCKETS);
}

/* Returns once nbdkit has ended. */
static bool serve(const struct worker *w, const char *socket, int base_fd, struct halite_error *err)
{
    g_autofree char *memory_jobs = service_directory(w->root);
    AUTO_CLOSE int listener = listen_for_qemu(w, socket, err);
    pid_t pid = listener < 0 ? 0
                             : disk_job_start_nbdkit(w->nbdkit, listener, w->job.fd, base_fd,
                                                     memory_jobs, err);
    AUTO_CLOSE int process = pid ? work_await_process(pid) : -1;

    close_fd(&listener);
    while (process >= 0 && poll(&(struct pollfd){ process, POLLIN, 0 }, 1, LOOK_MS) == 0 &&
           !is_job_gone(w) && !is_disk_deleted(w)) {
    }
    if (pid) {
        kill(pid, SIGKILL);
        waitpid(pid, NULL, 0);
    }
    return pid;
}

/* Whether the stub is now an ordinary layer. Why it is not is in the trailer, or in `err`. */
static bool fetch(const struct worker *w, struct halite_error *err)
{
    g_autofree char *socket = halite_stub_socket(w->job.path),
                    *base = halite_stub_base(w->job.path);
    AUTO_CLOSE int fd = open(base, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
    uint64_t disk_bytes = w->part->digest.disk_bytes;

    /* The last worker may have cleared the bit and no more. A crash would then bring it back. */
    if (!socket || fd < 0) {
        return disk_job_is_finished(&w->job) &&
               (fd < 0 || halite_stub_finish(w->job.path, fd, disk_bytes, err));
    }
    if (!halite_base_is_filled(fd, disk_bytes) && !serve(w, socket, fd, err)) {
        halite_trailer_set_failure(fd, disk_bytes, err->message);
    }
    /* Or it may be the next worker's already. */
    if (!is_job_gone(w)) {
        unlink(socket);
    }
    /* The command may yet put the hold, or think better of it all. */
    return halite_base_is_filled(fd, disk_bytes) && flock(w->job.fd, LOCK_SH) == 0 &&
           !is_job_gone(w) && halite_stub_finish(w->job.path, fd, disk_bytes, err);
}

/* A host that may only read has none, and cannot remove one either. */
static bool try_to_release(struct location *location, const char *hold, struct halite_error *err)
{
    struct halite_error reading;

    if (halite_hold_remove(&location->transfer, hold, err)) {
        return true;
    }
    g_autofree char *host = halite_hold_read(&location->transfer, hold, &reading);

    return !host && reading.os_errno == ENOENT;
}

static bool keep_trying_to_release(const struct worker *w, struct halite_error *err)
{
    struct location *location = fetch_job_open_location(&w->job, err);
    gint64 end_us = g_get_monotonic_time() + RELEASE_S * G_TIME_SPAN_SECOND;

    if (!location || (location->plain->is_on_network && !work_drop_privileges(err))) {
        return false;
    }
    g_autofree char *hold = halite_hold_name(&location->transfer, &w->part->object, w->uuid);

    for (unsigned pause_s = 1; !is_job_gone(w) && !try_to_release(location, hold, err);
         pause_s = MIN(2 * pause_s, MAX_RELEASE_PAUSE_S)) {
        if (g_get_monotonic_time() > end_us) {
            return false;
        }
        sleep(pause_s);
    }
    return true;
}

/* Returns whether the child has done what it could, and was not killed. */
static bool release_hold(const struct worker *w, struct halite_error *err)
{
    pid_t pid = fork();
    int status;

    if (pid != 0) {
        return (pid > 0 && waitpid(pid, &status, 0) == pid && WIFEXITED(status)) ||
               halite_fail(err, HALITE_IO, "%s: its hold has yet to be removed", w->job.path);
    }
    if (!keep_trying_to_release(w, err)) {
        progress_note("%s: any hold of this host on %s stays, until 'halite prune --release-hold' "
                      "ends it: %s",
                      w->job.url, w->job.path, err->message);
    }
    _exit(EXIT_SUCCESS);
}

static bool work(const char *path, struct halite_error *err)
{
    g_autofree char *name = g_path_get_basename(path), *uuid = g_strndup(name, strcspn(name, "."));
    g_autofree char *root = halite_catalogue_root(false),
                    *nbdkit = g_find_program_in_path("nbdkit");
    struct worker w = { root, uuid, nbdkit, .path = path };

    if (!fetch_job_enter(path, &w.job, err)) {
        return false;
    }
    w.part = w.job.manifest->parts->pdata[0];
    *err = (struct halite_error){ .code = HALITE_OK };
    if (!fetch(&w, err) && !is_disk_deleted(&w)) {
        return false;
    }
    if (flock(w.job.fd, LOCK_SH) < 0 || is_job_gone(&w)) {
        return true;
    }
    if (!release_hold(&w, err)) {
        return false;
    }
    if (!is_job_gone(&w)) {
        unlink(path);
    }
    return true;
}

static int attend(const char *path, const char *uuid, struct halite_error *err)
{
    pid_t pid = fetch_job_find_worker(path);

    return pid < 0 ? WORK_DONE : pid ? work_await_process(pid) : work_spawn(&disk_work, uuid, err);
}

const struct work_kind disk_work = { "disk", disk_job_directory, DISK_JOB_SUFFIX, MAX_RESTART_MS,
                                     attend, .work = work };
