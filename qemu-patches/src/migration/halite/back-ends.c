/*
 * Keeping vhost-user back ends from memory that is not ready for them
 *
 * A back end maps RAM for itself, past our userfaultfd.  During a lazy
 * restore it would read zeros, and make them the guest's.  So one that speaks
 * the postcopy messages gives us its own userfaultfd, and we answer that.
 * Any other starts only once all memory is in, while the guest runs without it.
 *
 * No back end gets RAM but through qemu_halite_vhost_user_share(), which is
 * what makes this safe.  Holding a device back only spares it a wait there,
 * under the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "exec/cpu-common.h"
#include "exec/ramblock.h"
#include "hw/virtio/vhost-user-faults.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/timer.h"
#include "standard-headers/linux/vhost_types.h"
#include "error.h"
#include "hooks.h"
#include "lazy.h"
#include "save.h"
#include "vhost-user.h"

#include <restore-daemon/client/fault-relay.h>

#define HALITE_POLL_MS 5

/* A device that has not been told that the guest runs */
typedef struct HaliteHeld {
    VirtIODevice *vdev;
    HaliteVirtioRun *run;
} HaliteHeld;

/* A back end whose faults we answer */
typedef struct HaliteServed {
    struct vhost_dev *dev;          /* NULL once it has disconnected */
    struct vhost_memory *table;
    struct halite_fault_relay *relay;
} HaliteServed;

static GSList *held, *served;
static QEMUTimer *timer;

static size_t table_size(const struct vhost_memory *table)
{
    return sizeof(*table) + table->nregions * sizeof(table->regions[0]);
}

static HaliteServed *served_find(const struct vhost_dev *dev)
{
    for (GSList *l = served; l; l = l->next) {
        if (((HaliteServed *)l->data)->dev == dev) {
            return l->data;
        }
    }
    return NULL;
}

/* All memory must be in.  Until it replies, the back end may still fault. */
static void served_end(HaliteServed *entry)
{
    Error *err = NULL;

    served = g_slist_remove(served, entry);
    if (entry->dev && vhost_user_faults_end(entry->dev, &err) < 0) {
        warn_reportf_err(err, "halite: ");
    }
    halite_fault_relay_free(entry->relay);
    g_free(entry->table);
    g_free(entry);
}

static void held_drop(HaliteHeld *entry)
{
    held = g_slist_remove(held, entry);
    object_unref(entry->vdev);
    g_free(entry);
}

static bool held_is_wanted(const HaliteHeld *entry)
{
    VirtIODevice *vdev = entry->vdev;

    for (int i = 0; DEVICE(vdev)->realized && i < virtio_get_num_queues(vdev);
         i++) {
        if (!virtio_queue_empty(virtio_get_queue(vdev, i))) {
            return true;
        }
    }
    return false;
}

/* The guest's notifications went nowhere, and not every back end looks. */
static void held_start(const HaliteHeld *entry)
{
    entry->run(entry->vdev, true, RUN_STATE_RUNNING);
    for (int i = 0; i < virtio_get_num_queues(entry->vdev); i++) {
        if (entry->vdev->vhost_started) {
            virtio_queue_notify(entry->vdev, i);
        }
    }
}

static void back_ends_poll(void *opaque)
{
    if (qemu_halite_lazy_fills_shared_ram()) {
        for (GSList *l = held; l; l = l->next) {
            if (held_is_wanted(l->data)) {
                qemu_halite_lazy_finish(NULL);
            }
        }
        timer_mod(timer, qemu_clock_get_ms(QEMU_CLOCK_REALTIME) +
                         HALITE_POLL_MS);
        return;
    }
    while (served) {
        served_end(served->data);
    }
    while (held) {
        HaliteHeld entry = *(HaliteHeld *)held->data;

        object_ref(entry.vdev);
        held_drop(held->data);
        if (DEVICE(entry.vdev)->realized) {
            held_start(&entry);
        }
        object_unref(entry.vdev);
    }
}

static void back_ends_watch(void)
{
    if (!timer) {
        timer = timer_new_ms(QEMU_CLOCK_REALTIME, back_ends_poll, NULL);
    }
    timer_mod(timer, qemu_clock_get_ms(QEMU_CLOCK_REALTIME));
}

/* Whatever comes of it, leaves an entry if the back end has been told. */
static bool serve(struct vhost_dev *dev, Error **errp)
{
    const struct vhost_memory *table = dev->mem;
    g_autofree uint64_t *bases = g_new(uint64_t, table->nregions);
    g_autofree struct halite_shared_range *ranges =
        g_new(struct halite_shared_range, table->nregions);
    int uffd = vhost_user_faults_begin(dev, errp);
    struct halite_error err;
    HaliteServed *entry;

    if (uffd < 0) {
        return false;
    }
    entry = g_new0(HaliteServed, 1);
    entry->dev = dev;
    entry->table = g_memdup2(table, table_size(table));
    served = g_slist_prepend(served, entry);
    back_ends_watch();
    if (vhost_user_faults_set_mem_table(dev, bases, errp) < 0) {
        return false;
    }
    for (unsigned i = 0; i < table->nregions; i++) {
        uint8_t *host = (uint8_t *)(uintptr_t)table->regions[i].userspace_addr;
        ram_addr_t offset;
        RAMBlock *rb = qemu_ram_block_from_host(host, false, &offset);

        /* libvhost-user has long sent our own address back in place of its */
        if (bases[i] == (uintptr_t)host &&
            !halite_fault_relay_locate(vhost_user_faults_get_pid(dev),
                                       qemu_ram_get_fd(rb),
                                       rb->fd_offset + offset,
                                       table->regions[i].memory_size, &bases[i],
                                       &err)) {
            error_setg(errp, "it does not tell where it has mapped RAM: %s",
                       err.message);
            return false;
        }
        ranges[i] = (struct halite_shared_range) {
            .theirs = bases[i],
            .ours = host,
            .bytes = table->regions[i].memory_size,
            .hugetlb = qemu_ram_pagesize(rb) == HALITE_HUGE_BYTES,
        };
    }
    entry->relay = halite_fault_relay_new(uffd, ranges, table->nregions, &err);
    return entry->relay || qemu_halite_propagate(errp, &err);
}

/* The entry tells whether that worked.  It is tried once. */
static HaliteServed *serve_once(struct vhost_dev *dev)
{
    Error *err = NULL;

    if (!served_find(dev) && vhost_user_faults_supported(dev) &&
        !serve(dev, &err)) {
        warn_reportf_err(err, "halite: a vhost-user back end cannot start "
                         "until all of the guest's memory is restored: ");
    }
    return served_find(dev);
}

/* Only trying tells, and it is too late to hold a device once it starts. */
static bool can_start(VirtIODevice *vdev, struct vhost_dev *dev)
{
    HaliteServed *entry;

    if (!virtio_device_started(vdev, vdev->status)) {
        return vhost_user_faults_supported(dev);
    }
    entry = serve_once(dev);
    return entry && entry->relay;
}

bool qemu_halite_virtio_may_run(VirtIODevice *vdev, bool running,
                                HaliteVirtioRun *run)
{
    struct vhost_dev *dev;
    HaliteHeld *entry;

    for (GSList *l = held; l; l = l->next) {
        if (((HaliteHeld *)l->data)->vdev == vdev) {
            held_drop(l->data);
            break;
        }
    }
    if (!qemu_halite_get(NULL) || !qemu_halite_vhost_user_is(vdev, &dev)) {
        return running;
    }
    if (!running) {
        qemu_halite_vhost_user_drain(vdev);
        return false;
    }
    if (!qemu_halite_lazy_fills_shared_ram() || (dev && can_start(vdev, dev))) {
        return true;
    }
    info_report("halite: the vhost-user back end of %s does not support "
                "postcopy, so it starts only once all of the guest's memory "
                "is restored", vdev->name);
    entry = g_new(HaliteHeld, 1);
    *entry = (HaliteHeld) { VIRTIO_DEVICE(object_ref(vdev)), run };
    held = g_slist_prepend(held, entry);
    back_ends_watch();
    return false;
}

int qemu_halite_vhost_user_share(struct vhost_dev *dev)
{
    HaliteServed *entry = served_find(dev);
    Error *err = NULL;

    qemu_halite_save_lose_shared_ram();
    /* A device with several vhost_devs sends its table by the first */
    if (dev->vq_index || (!entry && !qemu_halite_lazy_fills_shared_ram())) {
        return 0;
    }
    if (qemu_halite_lazy_has_begun()) {
        entry = serve_once(dev);
    }
    /* Not all back ends survive a change of table while they report faults */
    if (entry && entry->relay &&
        entry->table->nregions == dev->mem->nregions &&
        !memcmp(entry->table, dev->mem, table_size(dev->mem))) {
        return 1;
    }
    if (!qemu_halite_lazy_wait(&err)) {
        error_reportf_err(err, "halite: a vhost-user back end cannot start: ");
        return -EIO;
    }
    if (entry) {
        served_end(entry);
    }
    return 0;
}

/* What it had begun may still fault, so its faults are answered to the end. */
void qemu_halite_vhost_user_gone(struct vhost_dev *dev)
{
    HaliteServed *entry = served_find(dev);

    if (entry) {
        entry->dev = NULL;
        back_ends_watch();
    }
}
