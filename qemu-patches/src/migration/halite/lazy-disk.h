/*
 * Disks that are still being fetched: what qcow2 calls in Halite
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_LAZY_DISK_H
#define QEMU_MIGRATION_HALITE_LAZY_DISK_H

#include "block/block_int.h"

/* These are I/O functions, for any thread.  @disk may be NULL. */
typedef struct HaliteLazyDisk HaliteLazyDisk;

#ifdef CONFIG_HALITE

/* The incompatible feature of an image whose backing file is incomplete */
#define QCOW2_INCOMPAT_HALITE_LAZY (1ULL << 63)

/* For the end of opening @bs.  Takes that feature, or returns NULL. */
HaliteLazyDisk *qemu_halite_lazy_disk_open(BlockDriverState *bs);
void qemu_halite_lazy_disk_close(HaliteLazyDisk *disk);

/* Whether the backing file must not be used yet. */
bool coroutine_mixed_fn GRAPH_RDLOCK
qemu_halite_lazy_disk_is_incomplete(HaliteLazyDisk *disk);

/* Fails for an image that is such a disk: the fetch would overwrite a write. */
bool GRAPH_RDLOCK
qemu_halite_lazy_disk_check_writable(BlockDriverState *bs, Error **errp);

/*
 * Returns true once it has read the data, however long that takes; or false if
 * the backing file is complete, and is to be read as usual.
 */
bool coroutine_fn GRAPH_RDLOCK
qemu_halite_lazy_disk_read(HaliteLazyDisk *disk, int64_t offset, int64_t bytes,
                           QEMUIOVector *qiov, size_t qiov_offset);

#else

#define QCOW2_INCOMPAT_HALITE_LAZY 0
#define qemu_halite_lazy_disk_open(bs) NULL
#define qemu_halite_lazy_disk_close(disk)
#define qemu_halite_lazy_disk_is_incomplete(disk) false
#define qemu_halite_lazy_disk_check_writable(bs, errp) true
#define qemu_halite_lazy_disk_read(...) false

#endif

#endif
