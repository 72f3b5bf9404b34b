/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Removes the files of ephemeral clones when they stop, and a deleted checkpoint after its last
 * clone. It waits for QEMU's process rather than for libvirt's events, so libvirtd may come and go.
 * One thread makes the calls to libvirt, which can hang.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/eventfd.h>

#include "halite/ops/history/clone-list.h"
#include "halite/ops/history/dependents.h"
#include "halite/ops/history/open.h"
#include "halite/ops/merge/deferred.h"
#include "halite/ops/transfer/pulled-media.h"
#include "halite/service/work.h"
#include "halite/virt/restore-socket.h"

enum {
    MAX_PAUSE_MS = 5000,
    /* A clone that is shut off has no process to wait for, and may stay for months. */
    MAX_DELETED_PAUSE_MS = 30000
};

/* Runs on the thread, once that is connected. Returns as `attend` does. */
typedef int check_fn(const char *path, const char *uuid, struct halite_error *err);

/* The thread's until it sets `is_done`, and then the main loop's. */
struct check {
    check_fn *run;
    char *path, *uuid;
    int event, outcome;
    struct halite_error err;
    atomic_bool is_done;
};

static GThreadPool *pool;
static GHashTable *checks; /* By path. Main loop only. */

/* The thread's. Clones start and stop in batches. */
static virConnect *connection;
static char *connected_uri;

static void disconnect(void)
{
    g_clear_pointer(&connection, virConnectClose);
    g_clear_pointer(&connected_uri, g_free);
}

static int connect_and_check(const struct check *check, struct halite_error *err)
{
    g_autofree char *uri = clone_list_find_uri(check->path);

    if (!uri) {
        return WORK_DONE;
    }
    if (g_strcmp0(uri, connected_uri) != 0) {
        disconnect();
        if (!(connection = virt_connect(uri, err))) {
            return WORK_FAILED;
        }
        connected_uri = g_steal_pointer(&uri);
    }
    return check->run(check->path, check->uuid, err);
}

static int check_clone(G_GNUC_UNUSED const char *path, const char *uuid, struct halite_error *err)
{
    enum clone_entry entry = clone_list_settle(connection, uuid);

    if (entry != ENTRY_WAITS) {
        return entry == ENTRY_SETTLED ? WORK_DONE : work_spawn(&clone_work, uuid, err);
    }
    /* libvirt forgets a domain a moment after its QEMU has gone. */
    g_autoptr(virDomain) domain = virt_find(connection, uuid, NULL);
    pid_t pid = domain ? virt_qemu_pid(domain, err) : 0;

    return pid ? work_await_process(pid) : WORK_LATER;
}

static int check_deleted(const char *path, const char *id, struct halite_error *err)
{
    g_autofree char *uuid = deferred_find_domain(path);
    AUTO(history) *h = uuid ? history_open_uuid(connection, uuid, "", HALITE_PEEK, err) : NULL;

    if (!h) {
        return uuid ? WORK_FAILED : WORK_DONE;
    }
    const struct halite_checkpoint *checkpoint = halite_catalogue_find(h->catalogue, id);

    if (!checkpoint || !checkpoint->is_deleted || !deferred_is_needed(h, checkpoint)) {
        return work_spawn(&deleted_work, id, err);
    }
    g_autoptr(GPtrArray) clones = dependents_list_clones(h, checkpoint);

    FOR_EACH (virDomain, clone, clones) {
        pid_t pid = virt_qemu_pid(clone, err);

        if (pid) {
            return work_await_process(pid);
        }
    }
    return WORK_LATER;
}

/* The name of an item, without its suffix. */
static char *id_of(const char *path)
{
    char *id = g_path_get_basename(path);

    id[strcspn(id, ".")] = '\0';
    return id;
}

/* It waits for the catalogue's lock, looks again, and merges disks. `uuid` and `id` may be NULL. */
static bool collect(const char *path, const char *uuid, const char *id, struct halite_error *err)
{
    g_autofree char *uri = clone_list_find_uri(path);

    if (!uri || !uuid) {
        return true;
    }
    g_autoptr(virConnect) own = virt_connect(uri, err);
    AUTO(history) *h = own ? history_open_uuid(own, uuid, "", HALITE_CHANGE, err) : NULL;
    const struct halite_checkpoint *checkpoint = h ? halite_catalogue_find(h->catalogue, id) : NULL;

    /* The command that had the lock may have started clones since. */
    if (h && !(checkpoint && checkpoint->is_deleted && deferred_is_needed(h, checkpoint))) {
        deferred_collect(h);
        pulled_media_tidy(h);
    }
    return h;
}

static bool remove_deleted(const char *path, struct halite_error *err)
{
    g_autofree char *uuid = deferred_find_domain(path), *id = id_of(path);

    return collect(path, uuid, id, err);
}

static bool remove_forked(const char *path, struct halite_error *err)
{
    g_autofree char *uuid = id_of(path);

    return collect(path, uuid, NULL, err);
}

static void run_check(void *opaque, G_GNUC_UNUSED void *context)
{
    struct check *check = opaque;
    AUTO_CLOSE int event = check->event;

    check->outcome = connect_and_check(check, &check->err);
    if (!g_thread_pool_unprocessed(pool)) {
        disconnect();
    }
    check->is_done = true;
    eventfd_write(event, 1);
}

/* One call starts a check, and the next takes its outcome. */
static int attend(check_fn *run, const char *path, const char *uuid, struct halite_error *err)
{
    if (!pool) {
        pool = g_thread_pool_new(run_check, NULL, 1, false, NULL);
        checks = g_hash_table_new(g_str_hash, g_str_equal);
    }
    struct check *check = g_hash_table_lookup(checks, path);

    if (check && !check->is_done) {
        return WORK_LATER;
    }
    if (check) {
        int outcome = check->outcome;

        *err = check->err;
        g_hash_table_remove(checks, path);
        g_free(check->path);
        g_free(check->uuid);
        g_free(check);
        return outcome;
    }
    AUTO_CLOSE int event = eventfd(0, EFD_CLOEXEC), copy = fcntl(event, F_DUPFD_CLOEXEC, 0);

    if (copy < 0) {
        halite_error_set_errno(err, errno, "cannot check the clone");
        return WORK_FAILED;
    }
    check = g_new(struct check, 1);
    *check = (struct check){ run, g_strdup(path), g_strdup(uuid), .event = take_fd(&event) };
    g_hash_table_insert(checks, check->path, check);
    g_thread_pool_push(pool, check, NULL);
    return take_fd(&copy);
}

static int attend_clone(const char *path, const char *uuid, struct halite_error *err)
{
    return attend(check_clone, path, uuid, err);
}

static int attend_deleted(const char *path, const char *id, struct halite_error *err)
{
    return attend(check_deleted, path, id, err);
}

const struct work_kind deleted_work = { "deleted",         deferred_directory,
                                        CLONE_LIST_SUFFIX, MAX_DELETED_PAUSE_MS,
                                        attend_deleted,    .work = remove_deleted };
const struct work_kind clone_work = { "clone",      clone_list_directory, CLONE_LIST_SUFFIX,
                                      MAX_PAUSE_MS, attend_clone,         .work = remove_forked };
