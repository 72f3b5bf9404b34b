/*
 * Regaining huge pages
 *
 * userfaultfd fills RAM with small pages, and khugepaged would take hours to
 * put that right.  A save interrupts the work without waiting for its thread;
 * the next run inherits what is left.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/qdev-core.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "collapse.h"

#include <halite/host/collapse.h>

typedef struct HaliteCollapse {
    HaliteGuest *guest;
    struct halite_collapse *work;
    QemuThread thread;
    bool has_thread;
    bool interrupted;
} HaliteCollapse;

/* The run that knows what is owed.  Older ones last as long as their thread. */
static HaliteCollapse *latest;
static bool is_put_off;

static void collapse_free(HaliteCollapse *run)
{
    halite_collapse_free(run->work);
    qemu_halite_guest_free(run->guest);
    g_free(run);
}

static void collapse_done_bh(void *opaque)
{
    HaliteCollapse *run = opaque;

    qemu_thread_join(&run->thread);
    run->has_thread = false;
    if (run == latest && !run->interrupted) {
        latest = NULL;
    }
    if (run != latest) {
        collapse_free(run);
    }
}

static void *collapse_thread(void *opaque)
{
    HaliteCollapse *run = opaque;
    struct halite_error err;

    if (!halite_collapse_run(run->work,
                             qemu_halite_guest_cpu_threads(run->guest), &err)) {
        warn_report("halite: %s", err.message);
    }
    aio_bh_schedule_oneshot(iohandler_get_aio_context(), collapse_done_bh, run);
    return NULL;
}

static void collapse_stop(void)
{
    if (latest) {
        latest->interrupted = true;
        halite_collapse_stop(latest->work);
    }
}

/* Takes @guest, and the place of the latest run.  Returns NULL on failure. */
static HaliteCollapse *collapse_new(HaliteGuest *guest)
{
    HaliteCollapse *run = g_new0(HaliteCollapse, 1);
    struct halite_ram ram = qemu_halite_guest_ram(guest);
    struct halite_error err;

    collapse_stop();
    run->guest = guest;
    run->work = halite_collapse_new(&ram, latest ? latest->work : NULL, &err);
    if (!run->work) {
        warn_report("halite: cannot put guest RAM back on huge pages, so the "
                    "guest may run slower: %s", err.message);
        g_clear_pointer(&run, collapse_free);
    }
    if (latest && !latest->has_thread) {
        collapse_free(latest);
    }
    latest = run;
    return run;
}

/* On a busy host a run takes minutes, which an unplug should not wait for. */
static void collapse_device_unrealized(DeviceListener *listener,
                                       DeviceState *dev)
{
    if (latest && qemu_halite_guest_holds_device(latest->guest, dev)) {
        qemu_halite_collapse_renew();
    }
}

static void collapse_begin(HaliteCollapse *run)
{
    static DeviceListener devices;

    /* A restore can end in the midst of a save, which has set RAM aside */
    if (is_put_off) {
        run->interrupted = true;
        return;
    }
    if (!devices.unrealize) {
        devices.unrealize = collapse_device_unrealized;
        device_listener_register(&devices);
    }
    run->has_thread = true;
    qemu_thread_create(&run->thread, "halite-collapse", collapse_thread, run,
                       QEMU_THREAD_JOINABLE);
}

void qemu_halite_collapse_start(HaliteGuest *guest, const uint64_t *spared)
{
    HaliteCollapse *run = collapse_new(guest);

    if (run) {
        halite_collapse_add(run->work, spared);
        if (!spared) {
            halite_collapse_add_preallocation(run->work);
        }
        collapse_begin(run);
    }
}

void qemu_halite_collapse_interrupt(void)
{
    is_put_off = true;
    collapse_stop();
}

void qemu_halite_collapse_resume(void)
{
    HaliteGuest *guest =
        latest && latest->interrupted ? qemu_halite_guest_new(NULL) : NULL;
    HaliteCollapse *run = guest ? collapse_new(guest) : NULL;

    is_put_off = false;
    if (run) {
        collapse_begin(run);
    }
}

void qemu_halite_collapse_renew(void)
{
    if (latest && !latest->interrupted) {
        qemu_halite_collapse_interrupt();
        qemu_halite_collapse_resume();
    }
}

bool qemu_halite_collapse_is_active(void)
{
    return latest;
}
