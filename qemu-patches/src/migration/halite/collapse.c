/*
 * Regaining huge pages
 *
 * userfaultfd fills RAM with small pages, and khugepaged would take hours to
 * put that right.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "collapse.h"

#include <halite/host/collapse.h>

static struct {
    HaliteGuest *guest;         /* NULL while there is no thread */
    uint64_t *spared;
    QemuThread thread;
    atomic_bool stop;           /* Neither of these publishes anything */
    atomic_bool done;
} collapse;

static void collapse_done_bh(void *opaque)
{
    /* It may have been stopped, and another started, meanwhile */
    if (collapse.done) {
        qemu_halite_collapse_stop();
    }
}

static void *collapse_thread(void *opaque)
{
    struct halite_ram ram = qemu_halite_guest_ram(collapse.guest);

    halite_ram_collapse(&ram, collapse.spared, &collapse.stop);
    collapse.done = true;
    aio_bh_schedule_oneshot(qemu_get_aio_context(), collapse_done_bh, NULL);
    return NULL;
}

void qemu_halite_collapse_start(HaliteGuest *guest, uint64_t *spared)
{
    qemu_halite_collapse_stop();
    collapse.guest = guest;
    collapse.spared = spared;
    collapse.stop = false;
    collapse.done = false;
    qemu_thread_create(&collapse.thread, "halite-collapse", collapse_thread,
                       NULL, QEMU_THREAD_JOINABLE);
}

void qemu_halite_collapse_stop(void)
{
    if (collapse.guest) {
        collapse.stop = true;
        qemu_thread_join(&collapse.thread);
        g_clear_pointer(&collapse.guest, qemu_halite_guest_free);
        g_clear_pointer(&collapse.spared, free);
    }
}

bool qemu_halite_collapse_is_active(void)
{
    return collapse.guest;
}
