/*
 * Loading a whole image, front to back, before the guest runs
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/thread-pool.h"
#include "migration/qemu-file-types.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "../qemu-file.h"
#include "clone.h"
#include "daemon.h"
#include "devices.h"
#include "eager.h"
#include "error.h"
#include "guest.h"
#include "obstacles.h"
#include "order.h"
#include "restore-info.h"

#include <halite/host/populated.h>
#include <halite/read/ancestors.h>
#include <halite/read/fd-server.h>
#include <halite/read/load.h>

/* No guest runs yet, and the host may be busy booting */
#define HALITE_MIN_DAEMON_TIMEOUT_MS 10000

/* A thread of the pool has this while the coroutine waits for it. */
typedef struct HaliteEagerLoad {
    struct halite_input channel;
    int fd;
    const Halite *object;
    struct halite_reader *reader;   /* Only for an incremental image */
    struct halite_loader *loader;
    struct halite_ram ram;
    struct halite_trace order;
    struct halite_error err;

    bool is_saved_clone;
    struct halite_daemon daemon;
    struct halite_saved_clone clone;    /* Without a client, RAM is private */
} HaliteEagerLoad;

/* While it runs; for statistics */
static struct halite_loader *current_loader;

static ssize_t read_channel(void *opaque, void *buffer, size_t length,
                            struct halite_error *err)
{
    /* QEMUFile cannot tell the end from an error; either cuts the image */
    return qemu_get_buffer(opaque, buffer, length);
}

struct halite_input qemu_halite_eager_input(QEMUFile *f)
{
    qemu_file_set_blocking(f, true);
    return (struct halite_input) { read_channel, f };
}

static bool eager_attach(HaliteEagerLoad *load)
{
    if (!load->is_saved_clone) {
        return halite_fd_server_get_ancestors(load->fd, load->reader,
                                              &load->err);
    }
    load->clone.tmpl = halite_saved_clone_attach(load->reader, &load->daemon,
                                                 &load->err);
    return load->clone.tmpl ||
           halite_fail_prefix(&load->err, "the clone stays saved, because its "
                              "template cannot be opened");
}

static struct halite_loader *eager_new_loader(HaliteEagerLoad *load,
                                              struct halite_source *source)
{
    if (load->fd < 0 || !halite_source_is_incremental(source)) {
        return halite_loader_open(source, &load->err);
    }
    load->reader = halite_reader_open(source, &load->err);
    return load->reader && eager_attach(load)
           ? halite_loader_from_reader(load->reader, &load->err) : NULL;
}

static int eager_open(void *opaque)
{
    HaliteEagerLoad *load = opaque;
    struct halite_source *source =
        load->fd < 0
        ? halite_source_from_input(load->channel, &load->err)
        : halite_source_from_file(load->fd, lseek(load->fd, 0, SEEK_CUR),
                                  load->object->retry_ms, &load->err);

    load->loader = source ? eager_new_loader(load, source) : NULL;
    halite_source_free(source);
    return load->loader ? 0 : -1;
}

static int eager_run(void *opaque)
{
    HaliteEagerLoad *load = opaque;
    struct halite_installer ram = halite_ram_installer(&load->ram);

    if (!halite_ram_zero(&load->ram, &load->err)) {
        return -1;
    }
    if (load->clone.client) {
        load->clone.image = load->reader;
        load->clone.loader = load->loader;
        load->clone.ram = load->ram;
        return halite_saved_clone_load(&load->clone, &load->order, &load->err)
               ? 0 : -1;
    }
    return halite_loader_run(load->loader, &ram, &load->order, &load->err)
           ? 0 : -1;
}

static int eager_join(void *opaque)
{
    HaliteEagerLoad *load = opaque;
    const Halite *h = load->object;
    struct halite_engine_options pace = {
        .fill = h->fill,
        .readahead = h->readahead,
        .throttle = h->throttle,
    };

    return halite_saved_clone_join(&load->clone, &load->daemon, &pace,
                                   h->io_uring, &load->err) ? 0 : -1;
}

/* If this fails, all of the clone's memory is loaded from the files. */
static void coroutine_fn eager_try_sharing(HaliteEagerLoad *load)
{
    HaliteRestoreInfo *info = qemu_halite_restore_info();
    g_autoptr(Error) why = NULL;

    if (qemu_halite_ram_can_be_lazy(&why) &&
        qemu_halite_clone_can_share(&why) &&
        thread_pool_submit_co(eager_join, load) < 0) {
        qemu_halite_propagate(&why, &load->err);
    }
    if (why) {
        g_free(info->reason);
        info->reason = g_strdup_printf("the clone's memory is private: %s",
                                       error_get_pretty(why));
        warn_report("halite: %s", info->reason);
    }
}

static void eager_update_info(HaliteRestoreInfo *info)
{
    if (current_loader) {
        struct halite_load_stats stats = halite_loader_stats(current_loader);

        info->read_bytes = stats.block_bytes;
        info->installed_blocks = stats.block_count;
        info->installed_pages = stats.page_count;
    }
}

static bool coroutine_fn eager_fill(HaliteEagerLoad *load, Error **errp)
{
    const struct halite_machine *image = halite_loader_machine(load->loader);
    g_autoptr(HaliteGuest) guest = qemu_halite_guest_new_for_image(image, errp);
    HaliteRestoreInfo *info = qemu_halite_restore_info();
    int ret;

    if (!guest) {
        return false;
    }
    load->ram = qemu_halite_guest_ram(guest);
    if (load->is_saved_clone) {
        eager_try_sharing(load);
    }
    current_loader = load->loader;
    ret = thread_pool_submit_co(eager_run, load);
    eager_update_info(info);
    current_loader = NULL;
    if (ret < 0 && load->is_saved_clone) {
        halite_error_prefix(&load->err, "the clone stays saved, because its "
                            "managed save or its template cannot be loaded "
                            "('halite verify' checks each)");
    }
    if (ret < 0) {
        return qemu_halite_propagate(errp, &load->err);
    }
    if (load->clone.client) {
        qemu_halite_clone_begin(g_steal_pointer(&load->clone.client),
                                load->ram);
        qemu_halite_clone_set_key(
            &halite_reader_info(load->reader)->refs->template_key);
    }
    info->total_bytes = info->read_bytes;
    info->blocks = info->installed_blocks;
    qemu_halite_order_set(&load->order, image);
    return qemu_halite_devices_load(image, errp);
}

bool coroutine_fn qemu_halite_eager_load(Halite *h, QEMUFile *f, int fd,
                                         Error **errp)
{
    HaliteEagerLoad load = {
        .channel = qemu_halite_eager_input(f),
        .fd = fd,
        .object = h,
        .is_saved_clone = fd >= 0 && qemu_halite_clone_is_managed_save(fd),
        .daemon = qemu_halite_daemon_get(h),
        .clone.uffd = -1,
    };
    bool ok;

    load.daemon.timeout_ms = MAX(load.daemon.timeout_ms,
                                 HALITE_MIN_DAEMON_TIMEOUT_MS);
    qemu_halite_restore_info()->has_engine = true;
    qemu_halite_restore_info()->engine = HALITE_ENGINE_QEMU;
    qemu_halite_restore_set_update(eager_update_info);

    ok = thread_pool_submit_co(eager_open, &load) < 0
         ? qemu_halite_propagate(errp, &load.err) : eager_fill(&load, errp);
    halite_trace_clear(&load.order);
    halite_saved_clone_clear(&load.clone);
    halite_loader_free(load.loader);
    halite_reader_free(load.reader);
    return ok;
}
