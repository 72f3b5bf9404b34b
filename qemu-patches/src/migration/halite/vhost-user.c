/*
 * Devices whose back end is another process, with its own mapping of RAM
 *
 * Some back ends, qemu-storage-daemon among them, say that a ring has stopped
 * while they still have requests from it.  Those would write to RAM as it is
 * being saved, and a restored guest would wait for them for ever.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "standard-headers/linux/virtio_ids.h"
#include "system/dma.h"
#include "vhost-user.h"

#define HALITE_DRAIN_PATIENCE_US (5 * G_USEC_PER_SEC)
#define HALITE_DRAIN_POLL_US 100
#define SCSI_EVENT_QUEUE 1

bool qemu_halite_vhost_user_is(VirtIODevice *vdev, struct vhost_dev **dev)
{
    VirtioDeviceClass *class = VIRTIO_DEVICE_GET_CLASS(vdev);

    *dev = class->get_vhost ? class->get_vhost(vdev) : NULL;
    if (*dev && (*dev)->vhost_ops) {
        return (*dev)->vhost_ops->backend_type == VHOST_BACKEND_TYPE_USER;
    }
    *dev = NULL;
    return g_str_has_prefix(object_get_typename(OBJECT(vdev)), "vhost-user-");
}

static VirtIODevice *as_vhost_user(Object *obj)
{
    struct vhost_dev *dev;

    return object_dynamic_cast(obj, TYPE_VIRTIO_DEVICE) &&
           DEVICE(obj)->realized &&
           qemu_halite_vhost_user_is(VIRTIO_DEVICE(obj), &dev)
           ? VIRTIO_DEVICE(obj) : NULL;
}

static int find_any(Object *obj, void *opaque)
{
    return as_vhost_user(obj) != NULL;
}

bool qemu_halite_vhost_user_exists(void)
{
    return object_child_foreach_recursive(object_get_root(), find_any, NULL);
}

/* Both rings of a split queue begin with flags and an index. */
static uint16_t ring_index(VirtIODevice *vdev, hwaddr ring)
{
    uint16_t index = 0;

    lduw_le_dma(vdev->dma_as, ring + offsetof(struct vring_used, idx), &index,
                MEMTXATTRS_UNSPECIFIED);
    return index;
}

/* Only storage owes an answer to every request; others keep buffers in store */
static bool has_requests(VirtIODevice *vdev)
{
    bool scsi = vdev->device_id == VIRTIO_ID_SCSI;
    bool storage = scsi || vdev->device_id == VIRTIO_ID_BLOCK ||
                   vdev->device_id == VIRTIO_ID_FS;

    if (!storage || !(vdev->status & VIRTIO_CONFIG_S_DRIVER_OK) ||
        virtio_vdev_has_feature(vdev, VIRTIO_F_RING_PACKED)) {
        return false;
    }
    for (int i = 0; i < virtio_get_num_queues(vdev); i++) {
        uint16_t taken;

        if (!virtio_queue_get_desc_addr(vdev, i) ||
            (scsi && i == SCSI_EVENT_QUEUE)) {
            continue;
        }
        taken = vdev->vhost_started
                ? ring_index(vdev, virtio_queue_get_avail_addr(vdev, i))
                : virtio_queue_get_last_avail_idx(vdev, i);
        if (taken != ring_index(vdev, virtio_queue_get_used_addr(vdev, i))) {
            return true;
        }
    }
    return false;
}

void qemu_halite_vhost_user_drain(VirtIODevice *vdev)
{
    int64_t deadline_us = g_get_monotonic_time() + HALITE_DRAIN_PATIENCE_US;

    while (vdev->vhost_started && has_requests(vdev) &&
           g_get_monotonic_time() < deadline_us) {
        g_usleep(HALITE_DRAIN_POLL_US);
    }
}

static int find_busy(Object *obj, void *opaque)
{
    VirtIODevice *vdev = as_vhost_user(obj);

    if (vdev && has_requests(vdev)) {
        g_autofree char *path = object_get_canonical_path(obj);

        error_setg(opaque, "The vhost-user back end of %s has not finished "
                   "its requests; let the guest run, and save it again", path);
        return true;
    }
    return false;
}

bool qemu_halite_vhost_user_is_quiet(Error **errp)
{
    return !object_child_foreach_recursive(object_get_root(), find_busy, errp);
}
