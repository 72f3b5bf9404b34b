/*
 * What the rest of QEMU calls in Halite
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_HOOKS_H
#define QEMU_MIGRATION_HALITE_HOOKS_H

#include "qapi/qapi-types-migration.h"
#include "qapi/qapi-types-run-state.h"
#include "qemu/coroutine-core.h"

struct VirtIODevice;
struct vhost_dev;
typedef void HaliteVirtioRun(void *vdev, bool running, RunState state);

#ifdef CONFIG_HALITE

/* Decide whether the migration that is about to start is a Halite save. */
void qemu_halite_outgoing_connect(MigrationState *s);

/*
 * Wait, in the migration thread, until guest RAM is ordinary memory, or fit for
 * a Halite save.  If this returns false, the migration has been cancelled or
 * has failed.
 */
bool qemu_halite_outgoing_wait(MigrationState *s);

/*
 * Run the whole migration, in its thread, if it is a Halite save.  Returns
 * whether it was; the state of @s gives the outcome.
 */
bool qemu_halite_outgoing_save(MigrationState *s);

/* Correct the progress that query-migrate reports during a Halite save. */
void qemu_halite_populate_ram_info(MigrationStats *ram);

/*
 * Fail if @f brings a checkpoint that the disks no longer match.  Consumes
 * nothing.
 */
bool coroutine_fn qemu_halite_incoming_check_disks(QEMUFile *f, Error **errp);

/* Peek at @f, consuming nothing. */
bool coroutine_fn qemu_halite_incoming_is_image(QEMUFile *f);

/* The counterpart of qemu_loadvm_state() for a Halite image. */
int coroutine_fn qemu_halite_incoming_load(QEMUFile *f, Error **errp);

/* Note a request to stop the guest, which is not running. */
void qemu_halite_vm_stop(RunState state);

/* Whether a memory backend that is to be private should be mapped shared. */
bool qemu_halite_backend_is_better_shared(Object *backend);

/*
 * The guest starts or stops: return what to tell @vdev.  If that is to wait,
 * @run is called later.
 */
bool qemu_halite_virtio_may_run(struct VirtIODevice *vdev, bool running,
                                HaliteVirtioRun *run);

/*
 * A vhost-user back end is about to get its memory table.  Returns 0 to let
 * it, 1 if that has been seen to, or a negative errno.
 */
int qemu_halite_vhost_user_share(struct vhost_dev *dev);
void qemu_halite_vhost_user_gone(struct vhost_dev *dev);

/*
 * Discard guest RAM, if it is a mapping of a clone's template.  Returns
 * whether it was.  For any thread.
 */
bool qemu_halite_discard(uint8_t *host, size_t length);

/* Finish any save, because QEMU is about to exit. */
void qemu_halite_shutdown(void);

#else

static inline void qemu_halite_outgoing_connect(MigrationState *s)
{
}

static inline bool qemu_halite_outgoing_wait(MigrationState *s)
{
    return true;
}

static inline bool qemu_halite_outgoing_save(MigrationState *s)
{
    return false;
}

static inline void qemu_halite_populate_ram_info(MigrationStats *ram)
{
}

static inline bool qemu_halite_incoming_check_disks(QEMUFile *f, Error **errp)
{
    return true;
}

static inline bool qemu_halite_incoming_is_image(QEMUFile *f)
{
    return false;
}

static inline int qemu_halite_incoming_load(QEMUFile *f, Error **errp)
{
    g_assert_not_reached();
}

static inline void qemu_halite_vm_stop(RunState state)
{
}

static inline bool qemu_halite_backend_is_better_shared(Object *backend)
{
    return false;
}

static inline bool qemu_halite_virtio_may_run(struct VirtIODevice *vdev,
                                              bool running,
                                              HaliteVirtioRun *run)
{
    return running;
}

static inline int qemu_halite_vhost_user_share(struct vhost_dev *dev)
{
    return 0;
}

static inline void qemu_halite_vhost_user_gone(struct vhost_dev *dev)
{
}

static inline bool qemu_halite_discard(uint8_t *host, size_t length)
{
    return false;
}

static inline void qemu_halite_shutdown(void)
{
}

#endif

#endif
