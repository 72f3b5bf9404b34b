/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Each side puts its lock and then lists, so of two that overlap, at least one sees the other. A
 * push that sees a sweep keeps its lock and waits. A sweep that sees a push withdraws, and tries
 * again. Of two that want the index, the one whose name sorts later withdraws.
 * Ages are differences between times of the remote, so no clocks need agree.
 */
#include "halite/remote/locks.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <time.h>

#include "halite/job/interrupt.h"

#define FOLDER "locks"
#define NAME "(push|sweep|index|lease)-[0-9a-f]{16}-[0-9]+-[0-9a-f]{8}"
#define TEXT "Halite is at work here.\n"

enum {
    RENEW_S = 60,
    RETRY_S = 5,
    /* The ten minutes between these are for a request that was begun just in time. */
    TRUSTED_S = 5 * 60,
    ABANDONED_S = 15 * 60,
    /* For the last requests of a holder that was killed. */
    SETTLE_MS = 3000,
    /* For the lease of a restore that has just ended. */
    LINGER_MS = 1000,
    FIRST_POLL_MS = 100,
    MAX_POLL_MS = 5000
};

static const char *const kind_names[] = { "push", "sweep", "index", "lease" };
static const struct {
    enum halite_lock_kind kind;
    const char *holders;
} conflicts[] = {
    [HALITE_LOCK_PUSH] = { HALITE_LOCK_SWEEP, "a delete or prune" },
    [HALITE_LOCK_SWEEP] = { HALITE_LOCK_PUSH, "pushes" },
    [HALITE_LOCK_INDEX] = { HALITE_LOCK_INDEX, "pushes or deletes" },
};

struct halite_lock {
    struct halite_transfer *transfer;
    struct halite_remote *remote; /* Where it is. */
    enum halite_lock_kind kind;
    char *host, *key;
    int64_t taken_s;
    pthread_t renewer;
    GAsyncQueue *ending; /* Anything in it ends the renewer. */
    bool has_renewer, is_resumed;

    GMutex mutex;      /* For the rest. */
    int64_t renewed_s; /* When the last put that worked was begun. */
    bool has_expired;
};

/* It goes on while this host sleeps. */
static int64_t now_s(void)
{
    struct timespec now;

    clock_gettime(CLOCK_BOOTTIME, &now);
    return now.tv_sec;
}

/* Equal for processes that see each other's ids. */
static char *identify_host(void)
{
    g_autofree char *boot = NULL, *space = g_file_read_link("/proc/self/ns/pid", NULL);

    if (!space || !g_file_get_contents("/proc/sys/kernel/random/boot_id", &boot, NULL, NULL)) {
        boot = g_uuid_string_random();
    }
    g_autofree char *all = g_strconcat(boot, g_get_host_name(), space, NULL);
    g_autofree char *hash = g_compute_checksum_for_string(G_CHECKSUM_SHA256, all, -1);

    return g_strndup(hash, 16);
}

static bool update_state(struct halite_lock *lock, bool is_lost, int64_t renewed_s,
                         struct halite_error *err)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&lock->mutex);

    lock->has_expired |= is_lost || now_s() - lock->renewed_s > TRUSTED_S;
    lock->renewed_s = MAX(lock->renewed_s, renewed_s);
    return !lock->has_expired ||
           halite_fail(
               err, HALITE_IO,
               "this command's lock in %s has expired or been removed; run the command again",
               lock->remote->url);
}

bool halite_lock_check(struct halite_lock *lock, struct halite_error *err)
{
    return update_state(lock, false, 0, err);
}

bool halite_lock_stat(struct halite_lock *lock, struct halite_stored *stored,
                      struct halite_error *err)
{
    bool is_there = lock->remote->has(lock->remote, lock->key, stored, err);

    return (is_there || err->os_errno == ENOENT) && update_state(lock, !is_there, 0, err);
}

bool halite_lock_confirm(struct halite_lock *lock, struct halite_error *err)
{
    return halite_lock_stat(lock, &(struct halite_stored){ 0 }, err);
}

int64_t halite_lock_taken_s(const struct halite_lock *lock)
{
    return lock->taken_s;
}

static bool put(struct halite_lock *lock, struct halite_error *err)
{
    return halite_remote_put_bytes(lock->remote, lock->key, TEXT, strlen(TEXT), err);
}

static void *renew(void *opaque)
{
    struct halite_lock *lock = opaque;
    struct halite_error ignored; /* The lock then expires. */

    for (int wait_s = lock->is_resumed ? 0 : RENEW_S;
         !g_async_queue_timeout_pop(lock->ending, wait_s * G_TIME_SPAN_SECOND);) {
        int64_t begun_s = now_s();
        bool is_renewed = lock->kind == HALITE_LOCK_LEASE
                              ? put(lock, &ignored)
                              : halite_lock_confirm(lock, &ignored) && put(lock, &ignored) &&
                                    update_state(lock, false, begun_s, &ignored);

        wait_s = is_renewed ? RENEW_S : RETRY_S;
    }
    return NULL;
}

/* A name is KIND-HOST-PID-RANDOM. */
static bool has_died_here(const struct halite_lock *lock, const char *name)
{
    g_auto(GStrv) words = g_strsplit(name, "-", -1);
    guint64 pid;

    return g_strv_length(words) == 4 && g_str_equal(words[1], lock->host) &&
           g_ascii_string_to_unsigned(words[2], 10, 1, INT_MAX, &pid, NULL) &&
           kill((pid_t)pid, 0) < 0 && errno == ESRCH;
}

/* Removing it is what tells a holder that is only slow. */
static bool remove_abandoned(const struct halite_lock *lock, const char *name, bool is_recent,
                             struct halite_error *err)
{
    g_autofree char *key = g_strconcat(FOLDER "/", name, NULL);
    bool waits = is_recent && (lock->kind == HALITE_LOCK_PUSH ||
                               (lock->kind == HALITE_LOCK_INDEX && lock->remote->is_on_network));

    return (!waits || interrupt_wait(-1, SETTLE_MS, err)) &&
           lock->remote->remove(lock->remote, key, err);
}

static bool is_of_kind(const char *name, enum halite_lock_kind kind)
{
    return g_str_has_prefix(name, kind_names[kind]);
}

static const char *name_of(const struct halite_lock *lock)
{
    return lock->key + strlen(FOLDER "/");
}

/* The names of the others of that kind. It removes abandoned ones; a sweep, of any kind.
 */
static GPtrArray *list_others(struct halite_lock *lock, enum halite_lock_kind kind,
                              struct halite_error *err)
{
    g_autoptr(GPtrArray) all = halite_remote_list_matching(lock->remote, FOLDER, NAME, err);
    g_autoptr(GPtrArray) names = g_ptr_array_new_with_free_func(g_free);
    const struct halite_listed *own = NULL;

    FOR_EACH (const struct halite_listed, listed, all) {
        own = g_str_equal(listed->name, name_of(lock)) ? listed : own;
    }
    if (all && !own) {
        halite_error_set(err, HALITE_UNSUPPORTED,
                         "%s does not list a file that has just been written, so its locks do not "
                         "work; push and delete only on storage with consistent listings",
                         lock->remote->url);
    }
    FOR_EACH (const struct halite_listed, other, own ? all : NULL) {
        bool is_old = other->written_s && own->written_s - other->written_s > ABANDONED_S;
        bool is_wanted = is_of_kind(other->name, kind);

        lock->taken_s = own->written_s;
        if (other == own || (!is_wanted && (lock->kind != HALITE_LOCK_SWEEP ||
                                            is_of_kind(other->name, HALITE_LOCK_INDEX)))) {
            continue;
        }
        if (is_old || has_died_here(lock, other->name)) {
            if (!remove_abandoned(lock, other->name, !is_old, err)) {
                return NULL;
            }
        } else if (is_wanted) {
            g_ptr_array_add(names, g_strdup(other->name));
        }
    }
    return own ? g_steal_pointer(&names) : NULL;
}

static bool must_withdraw(const struct halite_lock *lock, const GPtrArray *others)
{
    for (guint i = 0; lock->kind == HALITE_LOCK_INDEX && i < others->len; i++) {
        if (strcmp(others->pdata[i], name_of(lock)) < 0) {
            return true;
        }
    }
    return lock->kind == HALITE_LOCK_SWEEP;
}

static char *key_for(const struct halite_lock *lock, enum halite_lock_kind kind, uint64_t holder,
                     const char *tag)
{
    g_autofree char *random = g_strdup_printf("%08x", g_random_int());

    return g_strdup_printf(FOLDER "/%s-%s-%" PRIu64 "-%s", kind_names[kind], lock->host, holder,
                           tag ?: random);
}

/* It comes back under another name, which a removal that is late cannot hit. */
static bool withdraw(struct halite_lock *lock, struct halite_error *err)
{
    if (!lock->remote->remove(lock->remote, lock->key, err)) {
        return false;
    }
    g_free(lock->key);
    lock->key = key_for(lock, lock->kind, getpid(), NULL);
    return true;
}

static bool acquire(struct halite_lock *lock, struct halite_error *err)
{
    /* The index is mostly held for a moment, which is not worth a note. */
    int note_ms = lock->kind == HALITE_LOCK_INDEX ? 8 * FIRST_POLL_MS : FIRST_POLL_MS;

    for (int poll_ms = FIRST_POLL_MS;; poll_ms = MIN(2 * poll_ms, MAX_POLL_MS)) {
        lock->renewed_s = now_s();
        g_autoptr(GPtrArray) others =
            put(lock, err) ? list_others(lock, conflicts[lock->kind].kind, err) : NULL;

        if (!others || !others->len) {
            return others;
        }
        if (poll_ms == note_ms) {
            progress_note(
                "waiting for %s in %s to end; if one was killed, its lock expires after 15 minutes",
                conflicts[lock->kind].holders, halite_remote_outermost(lock->remote)->url);
        }
        if ((must_withdraw(lock, others) && !withdraw(lock, err)) ||
            !interrupt_wait(-1, g_random_int_range(poll_ms / 2, poll_ms), err)) {
            return false;
        }
    }
}

static struct halite_lock *lock_new(struct halite_transfer *transfer, enum halite_lock_kind kind,
                                    uint64_t holder, const struct halite_object *leased)
{
    struct halite_lock *lock = g_new0(struct halite_lock, 1);
    g_autofree char *tag = leased ? halite_lease_tag(transfer, leased) : NULL;

    lock->transfer = transfer;
    lock->remote =
        kind == HALITE_LOCK_INDEX ? halite_remote_outermost(transfer->remote) : transfer->remote;
    lock->kind = kind;
    lock->host = identify_host();
    lock->key = key_for(lock, kind, holder, tag);
    g_mutex_init(&lock->mutex);
    lock->ending = g_async_queue_new();
    return lock;
}

static bool start_renewing(struct halite_lock *lock, struct halite_error *err)
{
    lock->has_renewer = halite_thread_start(&lock->renewer, "halite-lock", renew, lock, err);
    return lock->has_renewer;
}

struct halite_lock *halite_lock_take(struct halite_transfer *transfer, enum halite_lock_kind kind,
                                     struct halite_error *err)
{
    AUTO(halite_lock) *lock = lock_new(transfer, kind, getpid(), NULL);

    if (!acquire(lock, err) || !start_renewing(lock, err)) {
        return NULL;
    }
    /* Only the removals that it covers matter. */
    halite_remote_outermost(lock->remote)->has_unanswered_removal = false;
    return TAKE(lock);
}

char *halite_lease_tag(const struct halite_transfer *transfer, const struct halite_object *image)
{
    g_autofree char *key = halite_key_of(transfer, HALITE_OBJECTS, image->hash);

    return g_strndup(strrchr(key, '/') + 1, 8);
}

struct halite_lock *halite_lock_lease(struct halite_transfer *transfer,
                                      const struct halite_object *image, struct halite_error *err)
{
    AUTO(halite_lock) *lock = lock_new(transfer, HALITE_LOCK_LEASE, getpid(), image);

    return put(lock, err) && start_renewing(lock, err) ? TAKE(lock) : NULL;
}

/* It stands where a process id would, and is too large for one, so only age ends such a lease. */
uint64_t halite_lease_new_id(void)
{
    return (uint64_t)g_random_int_range(1, INT32_MAX) << 32 | g_random_int();
}

struct halite_lock *halite_lease_resume(struct halite_transfer *transfer,
                                        const struct halite_object *image, uint64_t id,
                                        struct halite_error *err)
{
    AUTO(halite_lock) *lock = lock_new(transfer, HALITE_LOCK_LEASE, id, image);

    lock->is_resumed = true;
    return start_renewing(lock, err) ? TAKE(lock) : NULL;
}

GHashTable *halite_lock_list_leases(struct halite_lock *lock, struct halite_error *err)
{
    g_autoptr(GPtrArray) names = list_others(lock, HALITE_LOCK_LEASE, err);

    if (names && names->len) {
        g_ptr_array_unref(names);
        names =
            interrupt_wait(-1, LINGER_MS, err) ? list_others(lock, HALITE_LOCK_LEASE, err) : NULL;
    }
    GHashTable *tags = names ? string_set_new() : NULL;

    FOR_EACH (const char, name, names) {
        g_hash_table_add(tags, g_strdup(strrchr(name, '-') + 1));
    }
    return tags;
}

/*
 * A removal that got no answer could yet take what a push puts again. So a sweep's lock that is no
 * process's stays, until it is abandoned: by then S3 refuses the request's signature as too old.
 */
static bool guard_late_removals(const struct halite_lock *lock)
{
    struct halite_remote *remote = lock->transfer->remote;
    g_autofree char *key = key_for(lock, HALITE_LOCK_SWEEP, 0, NULL);

    return lock->kind != HALITE_LOCK_INDEX || !lock->has_renewer ||
           !halite_remote_outermost(remote)->has_unanswered_removal ||
           halite_remote_put_bytes(remote, key, TEXT, strlen(TEXT), IGNORE_ERROR);
}

void halite_lock_free(struct halite_lock *lock)
{
    struct halite_error ignored; /* Then it is abandoned. */

    if (!lock) {
        return;
    }
    if (lock->has_renewer) {
        g_async_queue_push(lock->ending, lock);
        pthread_join(lock->renewer, NULL);
    }
    if (guard_late_removals(lock)) {
        lock->remote->remove(lock->remote, lock->key, &ignored);
    }
    g_async_queue_unref(lock->ending);
    g_mutex_clear(&lock->mutex);
    g_free(lock->host);
    g_free(lock->key);
    g_free(lock);
}
