/*
 * Disks that are still being fetched
 *
 * Such a disk has a stub in its chain: an empty qcow2 image with a feature that
 * no other program knows, on a backing file that 'halite serve' is filling.
 * While the stub has that feature, its reads go to the NBD server that its
 * header names.  The graph is the same before and after, so libvirt sees only
 * files.  Halite's docs/internals/lazy-disks.md has the whole design.
 *
 * The nbd driver would pass the server's errors on to the guest, and cannot be
 * opened while the server is away.  Here every failure means waiting.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block-io.h"
#include "block/nbd.h"
#include "block/qcow2.h"
#include "io/channel-socket.h"
#include "qapi/error.h"
#include "qemu/co-shared-resource.h"
#include "qemu/error-report.h"
#include "lazy-disk.h"

#define EXTENSION_SOCKET 0x48414c54 /* "HALT" */
#define SOCKET_PATTERN "^/run/halite-disks/[0-9a-f]{32}\\z"

enum {
    MAX_CONNECTIONS = 16,
    FIRST_PAUSE_MS = 2,
    MAX_PAUSE_MS = 256,
    WARN_AFTER_MS = 5000,
};

struct HaliteLazyDisk {
    BlockDriverState *bs;
    SocketAddress address;
    SharedResource *connections;    /* Each carries one request at a time */
    GAsyncQueue *idle;              /* Of QIOChannel */
    bool is_complete, has_warned;   /* Atomic; they publish nothing */
};

HaliteLazyDisk *qemu_halite_lazy_disk_open(BlockDriverState *bs)
{
    BDRVQcow2State *s = bs->opaque;
    Qcow2UnknownHeaderExtension *extension;
    HaliteLazyDisk *disk;
    char *path = NULL;

    if (!(s->incompatible_features & QCOW2_INCOMPAT_HALITE_LAZY)) {
        return NULL;
    }
    /* Or a later update of the header would bring it back */
    s->incompatible_features &= ~QCOW2_INCOMPAT_HALITE_LAZY;
    QLIST_FOREACH(extension, &s->unknown_header_ext, next) {
        if (extension->magic == EXTENSION_SOCKET && !path) {
            path = g_strndup((char *)extension->data, extension->len);
        }
    }
    /* An image from elsewhere must not choose what QEMU connects to */
    if (path && !g_regex_match_simple(SOCKET_PATTERN, path, G_REGEX_RAW, 0)) {
        g_clear_pointer(&path, g_free);
    }
    disk = g_new(HaliteLazyDisk, 1);
    *disk = (HaliteLazyDisk) {
        .bs = bs,
        .address.type = SOCKET_ADDRESS_TYPE_UNIX,
        .address.u.q_unix.path = path ?: g_strdup("/dev/null"),
        .connections = shres_create(MAX_CONNECTIONS),
        .idle = g_async_queue_new_full(object_unref),
    };
    return disk;
}

void qemu_halite_lazy_disk_close(HaliteLazyDisk *disk)
{
    if (disk) {
        g_async_queue_unref(disk->idle);
        shres_destroy(disk->connections);
        g_free(disk->address.u.q_unix.path);
        g_free(disk);
    }
}

static void drop_idle_connections(HaliteLazyDisk *disk)
{
    QIOChannel *ioc;

    while ((ioc = g_async_queue_try_pop(disk->idle))) {
        object_unref(ioc);
    }
}

bool coroutine_mixed_fn GRAPH_RDLOCK
qemu_halite_lazy_disk_is_incomplete(HaliteLazyDisk *disk)
{
    uint64_t features;

    if (!disk || qatomic_read(&disk->is_complete)) {
        return false;
    }
    if (bdrv_pread(disk->bs->file, offsetof(QCowHeader, incompatible_features),
                   sizeof(features), &features, 0) < 0 ||
        be64_to_cpu(features) & QCOW2_INCOMPAT_HALITE_LAZY) {
        return true;
    }
    qatomic_set(&disk->is_complete, true);
    drop_idle_connections(disk);
    return false;
}

bool GRAPH_RDLOCK
qemu_halite_lazy_disk_check_writable(BlockDriverState *bs, Error **errp)
{
    BDRVQcow2State *s = bs->drv == &bdrv_qcow2 ? bs->opaque : NULL;

    if (s && qemu_halite_lazy_disk_is_incomplete(s->lazy)) {
        error_setg(errp, "%s is still being fetched; try again when 'halite "
                   "status' no longer lists it", bs->filename);
        return false;
    }
    return true;
}

static QIOChannel *coroutine_fn get_connection(HaliteLazyDisk *disk,
                                               Error **errp)
{
    NBDExportInfo info = { .name = (char *)"", .mode = NBD_MODE_SIMPLE };
    g_autoptr(QIOChannel) ioc = g_async_queue_try_pop(disk->idle);

    if (ioc) {
        return g_steal_pointer(&ioc);
    }
    ioc = QIO_CHANNEL(qio_channel_socket_new());
    if (qio_channel_socket_connect_sync(QIO_CHANNEL_SOCKET(ioc),
                                        &disk->address, NULL) < 0) {
        /* The socket's name is a secret, and so stays out of the log */
        error_setg(errp, "'halite serve' is not serving it");
        return NULL;
    }
    qio_channel_set_blocking(ioc, false, NULL);
    qio_channel_set_follow_coroutine_ctx(ioc, true);
    if (nbd_receive_negotiate(ioc, NULL, NULL, NULL, &info, errp) < 0) {
        return NULL;
    }
    return g_steal_pointer(&ioc);
}

static bool coroutine_fn try_read(HaliteLazyDisk *disk, int64_t offset,
                                  QEMUIOVector *qiov, Error **errp)
{
    NBDRequest request = {
        .type = NBD_CMD_READ,
        .mode = NBD_MODE_SIMPLE,
        .from = offset,
        .len = qiov->size,
    };
    g_autoptr(QIOChannel) ioc = get_connection(disk, errp);
    NBDSimpleReply reply;

    if (!ioc) {
        return false;
    }
    if (nbd_send_request(ioc, &request) < 0 ||
        nbd_read(ioc, &reply, sizeof(reply), NULL, NULL) < 0 ||
        be32_to_cpu(reply.magic) != NBD_SIMPLE_REPLY_MAGIC || reply.error ||
        qio_channel_readv_all(ioc, qiov->iov, qiov->niov, NULL) < 0) {
        error_setg(errp, "'halite serve' cannot supply the data");
        drop_idle_connections(disk);
        return false;
    }
    g_async_queue_push_front(disk->idle, g_steal_pointer(&ioc));
    return true;
}

static bool coroutine_fn GRAPH_RDLOCK
read_piece(HaliteLazyDisk *disk, int64_t offset, QEMUIOVector *qiov)
{
    int64_t started_ms = qemu_clock_get_ms(QEMU_CLOCK_REALTIME);

    for (int64_t ms = FIRST_PAUSE_MS; ; ms = MIN(2 * ms, MAX_PAUSE_MS)) {
        Error *err = NULL;
        bool is_read;

        co_get_from_shres(disk->connections, 1);
        is_read = try_read(disk, offset, qiov, &err);
        co_put_to_shres(disk->connections, 1);
        if (is_read) {
            return true;
        }
        if (!qemu_halite_lazy_disk_is_incomplete(disk)) {
            error_free(err);
            return false;
        }
        if (qemu_clock_get_ms(QEMU_CLOCK_REALTIME) - started_ms >
            WARN_AFTER_MS && !qatomic_xchg(&disk->has_warned, true)) {
            warn_report("halite: the guest is waiting for %s: %s; see "
                        "'halite status'", disk->bs->filename,
                        error_get_pretty(err));
        }
        error_free(err);
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, ms * SCALE_MS);
    }
}

bool coroutine_fn GRAPH_RDLOCK
qemu_halite_lazy_disk_read(HaliteLazyDisk *disk, int64_t offset, int64_t bytes,
                           QEMUIOVector *qiov, size_t qiov_offset)
{
    bool is_read = disk && !qatomic_read(&disk->is_complete);

    for (int64_t at = 0; is_read && at < bytes; at += NBD_MAX_BUFFER_SIZE) {
        QEMUIOVector piece;

        qemu_iovec_init_slice(&piece, qiov, qiov_offset + at,
                              MIN(bytes - at, NBD_MAX_BUFFER_SIZE));
        is_read = read_piece(disk, offset + at, &piece);
        qemu_iovec_destroy(&piece);
    }
    return is_read;
}
