/*
 * A restore that goes on while the guest runs
 *
 * It outlives the incoming migration, so QEMU's own guards are off and this
 * file holds what they would: RAM is referenced and cannot be discarded.
 *
 * It counts as completed once the image is closed, even if some memory is
 * still packed.  That may last for the guest's life, so from then on discards
 * are allowed, and go through the restore, and a save suspends it rather than
 * wait for it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/thread-pool.h"
#include "exec/memory.h"
#include "hw/qdev-core.h"
#include "migration/blocker.h"
#include "net/net.h"
#include "qapi/error.h"
#include "qobject/qdict.h"
#include "qemu/coroutine.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/runstate.h"
#include "clone.h"
#include "collapse.h"
#include "daemon.h"
#include "devices.h"
#include "error.h"
#include "guest.h"
#include "hooks.h"
#include "lazy.h"
#include "obstacles.h"
#include "order.h"
#include "restore-info.h"
#include "vcpu.h"

#include <halite/host/numa.h>
#include <halite/read/verify.h>
#include <restore-daemon/client/restore.h>
#include <restore-daemon/engine/packed.h>

#define HALITE_POLL_NS (5 * SCALE_MS)
/* How long an exit may be held up by a guest that waits for its memory */
#define HALITE_EXIT_PATIENCE_US (2 * G_USEC_PER_SEC)

static struct {
    struct halite_restore *restore;
    Halite *object;
    HaliteGuest *guest;
    struct halite_numa_binding *numa;
    VMChangeStateEntry *vm_state;   /* Set once the devices are loaded */
    Error *blocker;
    DeviceListener devices;         /* Registered with vm_state */
    bool is_packed;                 /* Changed under discard_lock */
    bool is_hurried;
    bool has_given_order;           /* Later ones are the saves' to keep */
    bool has_lost_device;           /* One that our references keep alive */
    bool is_clone;                  /* RAM is a mapping of a template */
    struct halite_error unshared;   /* Why this machine cannot be one */
    bool exiting;                   /* Atomic */
    int64_t exit_deadline_us;       /* For the restore's thread */
} lazy;

/* Keeps lazy.restore for a discard, which need not hold the BQL */
static GMutex discard_lock;

/* A thread of the pool has this while the coroutine waits for it. */
typedef struct HaliteLazyOpen {
    int fd;
    struct halite_restore_options options;
    struct halite_restore *restore;
    bool try_eager;
    struct halite_error err;
} HaliteLazyOpen;

static enum halite_patience lazy_patience(const Halite *h)
{
    static const enum halite_patience patience[HALITE_ERROR_POLICY__MAX] = {
        [HALITE_ERROR_POLICY_AUTO] = HALITE_WAIT_FOR_STORAGE,
        [HALITE_ERROR_POLICY_WAIT] = HALITE_WAIT_FOR_ANYTHING,
        [HALITE_ERROR_POLICY_EXIT] = HALITE_WAIT_FOR_NOTHING,
    };

    return patience[h->error_policy];
}

static void lazy_warn(const char *message)
{
    warn_report("halite: %s", message);
}

/*
 * The thread that waits for the page may hold the BQL, and unregistering
 * would give it zeros, so there is no orderly way out.
 */
static void lazy_fatal(const char *message)
{
    error_report("halite: the guest needs memory that is lost: %s", message);
    _exit(EXIT_FAILURE);
}

/* An orderly exit stops every thread first, and one that waits cannot stop. */
static void lazy_waiting(void)
{
    int64_t now_us = g_get_monotonic_time();

    if (!qatomic_read(&lazy.exiting) &&
        qemu_shutdown_requested_get() != SHUTDOWN_CAUSE_HOST_SIGNAL) {
        return;
    }
    if (!lazy.exit_deadline_us) {
        lazy.exit_deadline_us = now_us + HALITE_EXIT_PATIENCE_US;
    } else if (now_us > lazy.exit_deadline_us) {
        warn_report("halite: exiting without flushing the guest's disks, "
                    "because the guest is still waiting for memory from its "
                    "image");
        _exit(EXIT_SUCCESS);
    }
}

void qemu_halite_lazy_exiting(void)
{
    qatomic_set(&lazy.exiting, true);
}

static void lazy_vm_state(void *opaque, bool running, RunState rs)
{
    if (running) {
        halite_restore_guest_runs(lazy.restore, qemu_halite_vcpus_are_busy());
    }
}

static void lazy_hurry(void)
{
    lazy.is_hurried = true;
    halite_restore_hurry(lazy.restore);
}

/*
 * A device that is unplugged is not deleted, nor a DIMM's memory freed, until
 * we let go of its RAM block.  Only the end of the restore does that.
 */
static void lazy_device_unrealized(DeviceListener *listener, DeviceState *dev)
{
    lazy.has_lost_device |=
        lazy.guest && qemu_halite_guest_holds_device(lazy.guest, dev);
    if (lazy.has_lost_device && lazy.is_packed) {
        lazy_hurry();
    }
}

/* The kernel pins RAM for these in a way that cannot wait for a fault. */
static bool device_pins_ram(const QDict *opts)
{
    static const char *const prefixes[] = {
        "vfio-", "vhost-scsi", "vhost-vdpa",
    };
    const char *driver = qdict_get_try_str(opts, "driver") ?: "";
    const char *netdev = qdict_get_try_str(opts, "netdev");
    NetClientState *peer = netdev ? qemu_find_netdev(netdev) : NULL;

    for (size_t i = 0; i < ARRAY_SIZE(prefixes); i++) {
        if (g_str_has_prefix(driver, prefixes[i])) {
            return true;
        }
    }
    return peer && peer->info->type == NET_CLIENT_DRIVER_VHOST_VDPA;
}

/* Hides nothing: it is the one hook that comes before a device is made. */
static bool lazy_device_coming(DeviceListener *listener, const QDict *opts,
                               bool from_json, Error **errp)
{
    if (!device_pins_ram(opts)) {
        return false;
    }
    if (halite_restore_is_being_saved(lazy.restore)) {
        error_setg(errp, "This device cannot be plugged while the guest is "
                   "being saved; wait for the save to end");
    } else if (qemu_halite_lazy_finish(errp) == 0 && lazy.is_packed) {
        qemu_halite_lazy_wait(errp);
    }
    return false;
}

static void lazy_set_packed(bool is_packed)
{
    g_mutex_lock(&discard_lock);
    lazy.is_packed = is_packed;
    g_mutex_unlock(&discard_lock);
}

bool qemu_halite_discard(uint8_t *host, size_t length)
{
    bool done;

    g_mutex_lock(&discard_lock);
    done = lazy.is_packed && halite_restore_discard(lazy.restore, host, length);
    g_mutex_unlock(&discard_lock);
    return done || qemu_halite_clone_discard(host, length);
}

static void lazy_release(void)
{
    if (lazy.is_packed) {
        lazy_set_packed(false);
    } else {
        ram_block_discard_disable(false);
    }
    if (lazy.vm_state) {
        device_listener_unregister(&lazy.devices);
    }
    g_clear_pointer(&lazy.restore, halite_restore_free);
    g_clear_pointer(&lazy.numa, halite_numa_binding_free);
    g_clear_pointer(&lazy.guest, qemu_halite_guest_free);
    g_clear_pointer(&lazy.vm_state, qemu_del_vm_change_state_handler);
    g_clear_pointer(&lazy.object, object_unref);
    migrate_del_blocker(&lazy.blocker);
}

static void lazy_complete_packed(void)
{
    g_clear_pointer(&lazy.numa, halite_numa_binding_free);
    lazy_set_packed(true);
    ram_block_discard_disable(false);
    if (lazy.has_lost_device) {
        lazy_hurry();
    }
    if (qemu_halite_restore_info()->status == HALITE_STATUS_ACTIVE) {
        qemu_halite_restore_set_status(HALITE_STATUS_COMPLETED, NULL);
    }
}

static void lazy_give_order(void)
{
    struct halite_trace order = { };
    struct halite_error ignored;    /* It would cost only order */

    if (!lazy.has_given_order) {
        lazy.has_given_order = true;
        halite_restore_order(lazy.restore, &order, &ignored);
        qemu_halite_order_set(&order, lazy.guest->machine);
    }
}

static void lazy_complete(void)
{
    lazy_give_order();
    qemu_halite_daemon_watch_old_worker(
        halite_restore_take_old_worker(lazy.restore));
    g_clear_pointer(&lazy.numa, halite_numa_binding_free);
    if (!lazy.is_clone) {
        qemu_halite_collapse_start(
            g_steal_pointer(&lazy.guest),
            halite_restore_discarded_frames(lazy.restore));
    }
    if (lazy.has_lost_device) {
        qemu_halite_collapse_renew();
    }
    qemu_halite_restore_set_status(HALITE_STATUS_COMPLETED, NULL);
    lazy_release();
}

static void lazy_lose(const struct halite_error *loss)
{
    bool waits = halite_patience_covers(lazy_patience(lazy.object), loss);

    error_report("halite: part of the guest's memory cannot be read from its "
                 "image, and %s if the guest needs it; run 'halite recover' "
                 "with a good copy of the image: %s",
                 waits ? "the guest will wait" : "QEMU will exit",
                 loss->message);
    qemu_halite_restore_set_status(HALITE_STATUS_FAILED, loss->message);
    /* This fails only under a migration, which is waiting and will fail */
    error_setg(&lazy.blocker, "Part of guest memory is lost until 'halite "
               "recover' gives it a good copy of the image: %s",
               loss->message);
    migrate_add_blocker_internal(&lazy.blocker, NULL);
}

static void lazy_regain(void)
{
    info_report("halite: the unreadable part of the image has now been read, "
                "and the restore goes on");
    migrate_del_blocker(&lazy.blocker);
    qemu_halite_restore_set_status(
        lazy.is_packed ? HALITE_STATUS_COMPLETED : HALITE_STATUS_ACTIVE, NULL);
}

static void lazy_changed_bh(void *opaque)
{
    bool failed = qemu_halite_restore_info()->status == HALITE_STATUS_FAILED;
    struct halite_restore_status status;

    if (!lazy.vm_state) {
        return;
    }
    halite_restore_status(lazy.restore, &status);
    if (status.loss.code && !failed) {
        lazy_lose(&status.loss);
    } else if (!status.loss.code && failed) {
        lazy_regain();
    }
    if (status.is_done) {
        lazy_complete();
    } else if (status.is_packed && !lazy.is_packed) {
        lazy_complete_packed();
    }
}

static void lazy_changed(void *opaque)
{
    aio_bh_schedule_oneshot(iohandler_get_aio_context(), lazy_changed_bh, NULL);
}

bool qemu_halite_lazy_is_active(void)
{
    return lazy.restore;
}

bool qemu_halite_lazy_has_begun(void)
{
    return lazy.vm_state;
}

bool qemu_halite_lazy_is_packed(void)
{
    return lazy.is_packed;
}

bool qemu_halite_lazy_is_unpacking(void)
{
    return lazy.is_packed &&
           (lazy.object->unpack == HALITE_UNPACK_MODE_AUTO || lazy.is_hurried);
}

bool qemu_halite_lazy_fills_shared_ram(void)
{
    struct halite_ram ram;

    if (!lazy.guest) {
        return false;
    }
    ram = qemu_halite_guest_ram(lazy.guest);
    return halite_ram_is_shared(&ram);
}

bool qemu_halite_lazy_wait(Error **errp)
{
    struct halite_restore_status status;

    while (lazy.restore) {
        lazy_hurry();
        halite_restore_status(lazy.restore, &status);
        if (status.is_done) {
            break;
        }
        if (status.loss.code) {
            return qemu_halite_propagate(errp, &status.loss);
        }
        if (qemu_shutdown_requested_get()) {
            error_setg(errp, "QEMU is exiting");
            return false;
        }
        g_usleep(HALITE_POLL_NS / SCALE_US);
    }
    return true;
}

static bool lazy_has_room_to_unpack(Error **errp)
{
    struct halite_restore_status status;
    struct halite_error err;
    int64_t needed;

    halite_restore_status(lazy.restore, &status);
    needed = (status.stored_pages - status.stats.installed_pages) *
             HALITE_PAGE_BYTES - status.packed_bytes;
    return halite_packed_has_room_to_unpack(MAX(needed, 0), &err) ||
           qemu_halite_propagate(errp, &err);
}

int qemu_halite_lazy_finish(Error **errp)
{
    if (!lazy.restore) {
        return 1;
    }
    if (qemu_halite_restore_info()->status == HALITE_STATUS_FAILED) {
        error_setg(errp, "Part of guest memory is lost until 'halite "
                   "recover' gives it a good copy of the image: %s",
                   qemu_halite_restore_info()->cause);
        return -1;
    }
    if (lazy.is_packed && !qemu_halite_lazy_is_unpacking() &&
        !lazy_has_room_to_unpack(errp)) {
        return -1;
    }
    lazy_hurry();
    return 0;
}

static bool lazy_can_be_copied(const HaliteGuest *guest)
{
    struct halite_ram ram = qemu_halite_guest_ram(guest);

    return !lazy.is_hurried &&
           halite_restore_suits_save(lazy.restore, &ram,
                                     qemu_halite_get_layout(lazy.object).codec);
}

int qemu_halite_lazy_prepare_save(Error **errp)
{
    g_autoptr(HaliteGuest) guest =
        lazy.is_packed ? qemu_halite_guest_new(NULL) : NULL;
    struct halite_error err;
    int ret;

    if (!lazy.restore ||
        qemu_halite_restore_info()->status == HALITE_STATUS_FAILED ||
        (lazy.is_packed && !(guest && lazy_can_be_copied(guest) &&
                             qemu_halite_ram_can_be_lazy(NULL)))) {
        return qemu_halite_lazy_finish(errp);
    }
    ret = halite_restore_expect_save(lazy.restore, &err);
    if (ret < 0) {
        qemu_halite_propagate(errp, &err);
        return -1;
    }
    if (!ret || !lazy.is_packed) {
        return 0;
    }
    lazy_give_order();
    return 1;
}

const struct halite_suspended_restore *qemu_halite_lazy_suspend(
    const HaliteGuest *guest)
{
    return lazy.is_packed && lazy_can_be_copied(guest)
           ? halite_restore_suspend(lazy.restore) : NULL;
}

void qemu_halite_lazy_end_preparing(void)
{
    if (lazy.restore) {
        halite_restore_forget_save(lazy.restore);
    }
}

static void lazy_set_text(char **text, const struct halite_error *message)
{
    g_free(*text);
    *text = message->code ? g_strdup(message->message) : NULL;
}

static void lazy_update_info(HaliteRestoreInfo *info)
{
    struct halite_restore_status status;
    const struct halite_engine_stats *stats = &status.stats;

    if (!lazy.restore) {
        return;
    }
    halite_restore_status(lazy.restore, &status);
    lazy_set_text(&info->reason,
                  status.held.code ? &status.held :
                  status.unshared.code ? &status.unshared :
                  lazy.unshared.code ? &lazy.unshared : &status.daemon_error);
    lazy_set_text(&info->waiting, &status.waiting);
    info->has_engine = true;
    info->engine = status.in_daemon ? HALITE_ENGINE_DAEMON : HALITE_ENGINE_QEMU;
    info->has_worker_pid = status.worker_pid;
    info->worker_pid = status.worker_pid;
    info->leased = status.leased;
    info->guarded = status.guarded;
    info->recording = status.recording;
    info->total_bytes = status.block_bytes;
    info->read_bytes = stats->read_bytes;
    info->reads = stats->reads;
    info->blocks = status.block_count;
    info->installed_blocks = stats->installed_blocks;
    info->demand_blocks = stats->demand_blocks;
    info->lost_blocks = stats->lost_blocks;
    info->installed_pages = stats->installed_pages;
    info->packed_bytes = status.packed_bytes;
    info->faults = stats->faults.count;
    info->zero_faults = stats->zero_faults;
    info->fault_mean_us = stats->faults.total_us / MAX(stats->faults.count, 1);
    info->fault_max_us = stats->faults.max_us;
}

static int lazy_verify(void *opaque)
{
    struct halite_reader *reader = halite_restore_reader(lazy.restore);

    return halite_verify(reader, NULL, opaque) ? 0 : -1;
}

/* A guest that has not run loses nothing if the restore fails. */
static bool coroutine_fn lazy_wait_while_held(Error **errp)
{
    struct halite_restore_status status;

    for (;;) {
        halite_restore_status(lazy.restore, &status);
        if (!(status.held.code || status.is_warming) || status.is_packed ||
            status.is_done) {
            return true;
        }
        if (status.loss.code) {
            return qemu_halite_propagate(errp, &status.loss);
        }
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, HALITE_POLL_NS);
    }
}

static bool coroutine_fn lazy_start(Halite *h, Error **errp)
{
    const struct halite_machine *image =
        halite_reader_machine(halite_restore_reader(lazy.restore));
    struct halite_error err;
    struct halite_template_client *template_client;
    struct halite_ram ram;

    lazy.guest = qemu_halite_guest_new_for_image(image, errp);
    if (!lazy.guest) {
        return false;
    }
    ram = qemu_halite_guest_ram(lazy.guest);
    lazy.numa = halite_numa_binding_new(&ram, &err);
    if (!lazy.numa ||
        (h->verify && thread_pool_submit_co(lazy_verify, &err) < 0) ||
        !halite_restore_start(lazy.restore, ram.mappings,
                              qemu_halite_guest_cpu_threads(lazy.guest),
                              &err)) {
        return qemu_halite_propagate(errp, &err);
    }
    template_client = halite_restore_take_template_client(lazy.restore);
    if (template_client) {
        lazy.is_clone = true;
        qemu_halite_clone_begin(template_client, ram);
    }
    return qemu_halite_devices_load(image, errp) && lazy_wait_while_held(errp);
}

static bool lazy_can_share(void)
{
    g_autoptr(Error) why = NULL;

    return qemu_halite_clone_can_share(&why) ||
           halite_fail(&lazy.unshared, HALITE_UNSUPPORTED,
                       "the clone's memory is private: %s",
                       error_get_pretty(why));
}

static int lazy_open(void *opaque)
{
    HaliteLazyOpen *job = opaque;

    job->restore = halite_restore_new(job->fd, lseek(job->fd, 0, SEEK_CUR),
                                      &job->options, &job->try_eager,
                                      &job->err);
    return 0;
}

bool coroutine_fn qemu_halite_lazy_load(Halite *h, int fd, bool shares,
                                        bool *try_eager, Error **errp)
{
    HaliteLazyOpen job = {
        .fd = fd,
        .options = {
            .daemon = qemu_halite_daemon_get(h),
            .engine = {
                .fill = h->fill,
                .readahead = h->readahead,
                .throttle = h->throttle,
                .retry_ms = h->retry_ms,
                .patience = lazy_patience(h),
                .unpack = h->unpack == HALITE_UNPACK_MODE_ON_DEMAND
                          ? HALITE_UNPACK_ON_DEMAND : HALITE_UNPACK_WHEN_IDLE,
            },
            .io_uring = h->io_uring,
            .huge_fill = h->huge_fill,
            .shares = shares && lazy_can_share(),
            .require_safety = h->restore == HALITE_RESTORE_MODE_AUTO,
            .record_ms = h->record_ms,
            .limits_recording = !h->has_record_ms && !*h->trace_file,
            .trace_path = *h->trace_file ? h->trace_file : NULL,
            .changed = lazy_changed,
            .warn = lazy_warn,
            .waiting = lazy_waiting,
            .fatal = lazy_fatal,
        },
    };

    /*
     * qemu_halite_ram_can_be_lazy() has seen that nothing objects, and the
     * monitor must not change that while the image is opened.
     */
    ram_block_discard_disable(true);
    lazy.object = HALITE(object_ref(h));
    thread_pool_submit_co(lazy_open, &job);
    lazy.restore = job.restore;
    *try_eager = job.try_eager;
    if (!lazy.restore) {
        lazy_release();
        return qemu_halite_propagate(errp, &job.err);
    }
    qemu_halite_restore_set_update(lazy_update_info);
    if (!lazy_start(h, errp)) {
        lazy_release();
        return false;
    }
    halite_restore_guest_can_run(lazy.restore);
    lazy.vm_state = qemu_add_vm_change_state_handler(lazy_vm_state, NULL);
    lazy.devices.unrealize = lazy_device_unrealized;
    lazy.devices.hide_device = lazy_device_coming;
    device_listener_register(&lazy.devices);
    lazy_changed(NULL);
    return true;
}
