/*
 * Loading a whole image, front to back, before the guest runs
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/thread-pool.h"
#include "migration/qemu-file-types.h"
#include "qapi/error.h"
#include "../qemu-file.h"
#include "devices.h"
#include "eager.h"
#include "error.h"
#include "guest.h"
#include "order.h"
#include "restore-info.h"

#include <halite/host/populated.h>
#include <halite/read/ancestors.h>
#include <halite/read/fd-server.h>
#include <halite/read/load.h>

/* A thread of the pool has this while the coroutine waits for it. */
typedef struct HaliteEagerLoad {
    struct halite_input channel;
    int fd;
    uint32_t retry_ms;
    struct halite_reader *reader;   /* Only for an incremental image */
    struct halite_loader *loader;
    struct halite_ram ram;
    struct halite_trace order;
    struct halite_error err;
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

static struct halite_loader *eager_new_loader(HaliteEagerLoad *load,
                                              struct halite_source *source)
{
    if (load->fd < 0 || !halite_source_is_incremental(source)) {
        return halite_loader_open(source, &load->err);
    }
    load->reader = halite_reader_open(source, &load->err);
    return load->reader
           && halite_fd_server_get_ancestors(load->fd, load->reader, &load->err)
           ? halite_loader_from_reader(load->reader, &load->err) : NULL;
}

static int eager_open(void *opaque)
{
    HaliteEagerLoad *load = opaque;
    struct halite_source *source =
        load->fd < 0
        ? halite_source_from_input(load->channel, &load->err)
        : halite_source_from_file(load->fd, lseek(load->fd, 0, SEEK_CUR),
                                  load->retry_ms, &load->err);

    load->loader = source ? eager_new_loader(load, source) : NULL;
    halite_source_free(source);
    return load->loader ? 0 : -1;
}

static int eager_run(void *opaque)
{
    HaliteEagerLoad *load = opaque;
    struct halite_installer ram = halite_ram_installer(&load->ram);

    return halite_ram_zero(&load->ram, &load->err) &&
           halite_loader_run(load->loader, &ram, &load->order, &load->err)
           ? 0 : -1;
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
    current_loader = load->loader;
    ret = thread_pool_submit_co(eager_run, load);
    eager_update_info(info);
    current_loader = NULL;
    if (ret < 0) {
        return qemu_halite_propagate(errp, &load->err);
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
        .retry_ms = h->retry_ms,
    };
    bool ok;

    qemu_halite_restore_info()->has_engine = true;
    qemu_halite_restore_info()->engine = HALITE_ENGINE_QEMU;
    qemu_halite_restore_set_update(eager_update_info);

    ok = thread_pool_submit_co(eager_open, &load) < 0
         ? qemu_halite_propagate(errp, &load.err) : eager_fill(&load, errp);
    halite_trace_clear(&load.order);
    halite_loader_free(load.loader);
    halite_reader_free(load.reader);
    return ok;
}
