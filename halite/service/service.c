/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* One main loop. Each item of work on disk has a task, which waits either for an fd or for a time.
 */
#include "halite/service/service.h"

#include <fcntl.h>
#include <glib-unix.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "halite/catalogue/catalogue.h"
#include "halite/job/progress.h"
#include "halite/job/service-socket.h"
#include "halite/ops/transfer/disk-job.h"
#include "halite/service/work.h"

static const struct work_kind *const kinds[] = { &fetch_work,   &disk_work,     &clone_work,
                                                 &deleted_work, &schedule_work, &park_work };

enum {
    FIRST_PAUSE_MS = 100,
    STEADY_US = 10 * G_USEC_PER_SEC, /* A wait that has lasted this long starts the pauses anew. */
    LOOK_INTERVAL_S = 60,            /* Commands remove items without a call. */
    UUID_CHARACTERS = 36
};

struct task {
    const struct work_kind *kind;
    char *path, *uuid;
    GSource *source;
    int fd;                  /* Or -1. */
    struct timespec changed; /* Of its item, when the task began. */
    gint64 attended_us;
    unsigned pause_ms;
    bool is_failing;
};

/* Not GLib's default one, which libvirt runs on a thread of its own. */
static GMainContext *context;
static GHashTable *tasks; /* By path. */

/* The context owns the source. */
static GSource *attach(GSource *source, GSourceFunc callback, void *opaque)
{
    g_source_set_callback(source, callback, opaque, NULL);
    g_source_attach(source, context);
    g_source_unref(source);
    return source;
}

static char *find_root(void)
{
    return halite_catalogue_own_root();
}

static char *path_of_item(const struct work_kind *kind, const char *uuid)
{
    g_autofree char *root = find_root(), *directory = kind->directory(root);

    return g_strconcat(directory, "/", uuid, kind->suffix, NULL);
}

/* An item names files to remove or to read, so another user's items are not taken. */
static GPtrArray *list_items(const struct work_kind *kind)
{
    g_autofree char *root = find_root(), *directory = kind->directory(root);
    GPtrArray *uuids = g_ptr_array_new_with_free_func(g_free);
    struct stat status;
    g_autoptr(GDir) names = stat(directory, &status) == 0 && status.st_uid == geteuid()
                                ? g_dir_open(directory, 0, NULL)
                                : NULL;

    for (const char *name; names && (name = g_dir_read_name(names));) {
        g_autofree char *uuid = g_strndup(name, UUID_CHARACTERS);

        if (g_uuid_string_is_valid(uuid) && g_str_equal(name + UUID_CHARACTERS, kind->suffix)) {
            g_ptr_array_add(uuids, g_steal_pointer(&uuid));
        }
    }
    return uuids;
}

static void task_free(void *opaque)
{
    struct task *task = opaque;

    g_source_destroy(task->source);
    close_fd(&task->fd);
    g_free(task->path);
    g_free(task->uuid);
    g_free(task);
}

static gboolean attend(void *opaque);

static void attend_later(struct task *task)
{
    if (g_get_monotonic_time() - task->attended_us > STEADY_US) {
        task->pause_ms = 0;
        task->is_failing = false;
    }
    task->source = attach(g_timeout_source_new(task->pause_ms), attend, task);
    task->pause_ms = CLAMP(2 * task->pause_ms, FIRST_PAUSE_MS, task->kind->max_pause_ms);
}

static void reap_workers(void)
{
    int status;

    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (WIFSIGNALED(status)) {
            progress_note("worker %d was killed by signal %d; it is started again", pid,
                          WTERMSIG(status));
        }
    }
}

static gboolean on_ready(G_GNUC_UNUSED int fd, G_GNUC_UNUSED GIOCondition condition, void *opaque)
{
    struct task *task = opaque;

    close_fd(&task->fd);
    reap_workers();
    attend_later(task);
    return G_SOURCE_REMOVE;
}

static gboolean attend(void *opaque)
{
    struct task *task = opaque;
    struct halite_error err;
    int outcome = task->kind->attend(task->path, task->uuid, &err);

    if (outcome == WORK_FAILED && !task->is_failing) {
        progress_note("%s %s: %s; this is tried again until it works", task->kind->name, task->uuid,
                      err.message);
    }
    task->is_failing |= outcome == WORK_FAILED;
    task->attended_us = g_get_monotonic_time();
    if (outcome >= 0) {
        task->fd = outcome;
        task->source =
            attach(g_unix_fd_source_new(task->fd, G_IO_IN), G_SOURCE_FUNC(on_ready), task);
    } else if (outcome == WORK_DONE) {
        g_hash_table_remove(tasks, task->path);
    } else {
        attend_later(task);
    }
    return G_SOURCE_REMOVE;
}

/* Zeros if it has gone. */
static struct timespec change_time(const char *path)
{
    struct stat status;

    return stat(path, &status) == 0 ? status.st_ctim : (struct timespec){ 0 };
}

static gboolean is_gone(void *path, void *value, G_GNUC_UNUSED void *opaque)
{
    const struct task *task = value;
    struct timespec changed = change_time(path);

    return !changed.tv_sec ||
           (task->kind->follows_changes &&
            (changed.tv_sec != task->changed.tv_sec || changed.tv_nsec != task->changed.tv_nsec));
}

static void look(void)
{
    g_hash_table_foreach_remove(tasks, is_gone, NULL);
    for (size_t i = 0; i < ARRAY_COUNT(kinds); i++) {
        g_autoptr(GPtrArray) uuids = list_items(kinds[i]);

        for (guint j = 0; j < uuids->len; j++) {
            g_autofree char *path = path_of_item(kinds[i], uuids->pdata[j]);

            if (!g_hash_table_contains(tasks, path)) {
                struct task *task = g_new(struct task, 1);

                *task = (struct task){ kinds[i], g_steal_pointer(&path), g_strdup(uuids->pdata[j]),
                                       .fd = -1 };
                task->changed = change_time(task->path);
                g_hash_table_insert(tasks, task->path, task);
                attend_later(task);
            }
        }
    }
}

static gboolean on_call(int listener, G_GNUC_UNUSED GIOCondition condition,
                        G_GNUC_UNUSED void *opaque)
{
    service_answer(listener, look);
    return G_SOURCE_CONTINUE;
}

static gboolean on_interval(G_GNUC_UNUSED void *opaque)
{
    reap_workers();
    look();
    return G_SOURCE_CONTINUE;
}

bool service_run(struct halite_error *err)
{
    g_autofree char *root = find_root();
    AUTO_CLOSE int listener =
        g_getenv("LISTEN_FDS") ? SERVICE_LISTENER_FD : service_listen(root, err);

    if (listener < 0) {
        return false;
    }
    if (fcntl(listener, F_SETFD, FD_CLOEXEC) < 0 || fcntl(listener, F_SETFL, O_NONBLOCK) < 0) {
        return halite_fail(err, HALITE_INVALID,
                           "LISTEN_FDS is set, but no socket was passed; unset it");
    }
    prctl(PR_SET_NAME, "halite-serve");
    signal(SIGCHLD, SIG_DFL);
    /* Each task may hold one. */
    halite_raise_fd_limit();
    tasks = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, task_free);
    context = g_main_context_new();
    attach(g_unix_fd_source_new(listener, G_IO_IN), G_SOURCE_FUNC(on_call), NULL);
    attach(g_timeout_source_new_seconds(LOOK_INTERVAL_S), on_interval, NULL);
    look();
    /* Without tasks it does not block, and only answers the calls that are waiting. */
    while (g_main_context_iteration(context, g_hash_table_size(tasks) > 0) ||
           g_hash_table_size(tasks)) {
    }
    return true;
}

bool service_run_worker(const char *kind, const char *uuid, struct halite_error *err)
{
    for (size_t i = 0; i < ARRAY_COUNT(kinds); i++) {
        if (kinds[i]->work && g_str_equal(kinds[i]->name, kind) && g_uuid_string_is_valid(uuid)) {
            g_autofree char *path = path_of_item(kinds[i], uuid),
                            *name = g_strconcat("halite-", kind, NULL);

            prctl(PR_SET_NAME, name);
            /* A core would hold keys and credentials. The limit alone does not stop one that is
             * piped. */
            prctl(PR_SET_DUMPABLE, 0);
            setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
            signal(SIGPIPE, SIG_IGN);
            return kinds[i]->work(path, err);
        }
    }
    return halite_fail(err, HALITE_INVALID,
                       "--worker is only for the service itself; leave it out");
}

void service_resume(void)
{
    g_autofree char *root = find_root();
    g_autofree char *memory_jobs = service_directory(root), *disk_jobs = disk_job_directory(root);
    struct halite_error err;

    fetch_jobs_remove_abandoned(memory_jobs);
    fetch_jobs_remove_abandoned(disk_jobs);
    for (size_t i = 0; i < ARRAY_COUNT(kinds); i++) {
        g_autoptr(GPtrArray) uuids = list_items(kinds[i]);

        if (uuids->len) {
            if (!service_call(root, false, &err)) {
                progress_note("%s", err.message);
            }
            return;
        }
    }
}
