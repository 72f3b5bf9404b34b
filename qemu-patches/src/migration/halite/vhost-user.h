/*
 * Devices whose back end is another process, with its own mapping of RAM
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_VHOST_USER_H
#define QEMU_MIGRATION_HALITE_VHOST_USER_H

#include "hw/virtio/vhost.h"

/* Whether @vdev is one.  If so, *dev is its back end, or NULL if unknown. */
bool qemu_halite_vhost_user_is(VirtIODevice *vdev, struct vhost_dev **dev);
bool qemu_halite_vhost_user_exists(void);

/* With the vCPUs paused: give storage some time to finish its requests. */
void qemu_halite_vhost_user_drain(VirtIODevice *vdev);

/* With the guest stopped: fail if a back end has yet to finish a request. */
bool qemu_halite_vhost_user_is_quiet(Error **errp);

#endif
