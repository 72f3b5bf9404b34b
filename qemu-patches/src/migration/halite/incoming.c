/*
 * Recognising an incoming image, and choosing how to load it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/thread-pool.h"
#include "io/channel-file.h"
#include "migration/qemu-file-types.h"
#include "monitor/monitor.h"
#include "qapi/error.h"
#include "../qemu-file.h"
#include "checkpoint-file.h"
#include "clone.h"
#include "daemon.h"
#include "eager.h"
#include "error.h"
#include "hooks.h"
#include "lazy.h"
#include "nics.h"
#include "obstacles.h"
#include "restore-info.h"

#include <halite/format/record.h>
#include <halite/read/fd-server.h>
#include <restore-daemon/client/pipe.h>

/* A thread of the pool has this while the coroutine waits for it. */
typedef struct HalitePeek {
    int fd;
    uint32_t retry_ms;
    uint8_t bytes[HALITE_TICKET_BYTES];
    size_t length;
} HalitePeek;

/* Likewise. */
typedef struct HaliteRedeem {
    int ticket_fd, image_fd;
    struct halite_ticket ticket;
    struct halite_error err;
} HaliteRedeem;

/* Likewise. */
typedef struct HaliteUnpipe {
    struct halite_pipe pipe;
    struct halite_daemon daemon;
    bool is_for_lazy, is_unread;
    int fd;
    struct halite_error err;
} HaliteUnpipe;

/* What was seen of a file that is a clone's ticket; else empty */
static HalitePeek incoming_ticket;

/* The descriptor that @f reads, if it is of this S_IFMT @type; or -1. */
static int incoming_fd(QEMUFile *f, mode_t type)
{
    QIOChannelFile *file =
        (QIOChannelFile *)object_dynamic_cast(OBJECT(qemu_file_get_ioc(f)),
                                              TYPE_QIO_CHANNEL_FILE);
    struct stat st;

    return file && !fstat(file->fd, &st) && (st.st_mode & S_IFMT) == type
           ? file->fd : -1;
}

/* A read that failed would make an image pass for a stock stream. */
static int peek_file(void *opaque)
{
    HalitePeek *peek = opaque;
    struct halite_error ignored;    /* QEMU's own loader will meet it */
    struct halite_source *source =
        halite_source_from_file(peek->fd, lseek(peek->fd, 0, SEEK_CUR),
                                peek->retry_ms, &ignored);

    if (source) {
        halite_source_read_up_to(source, peek->bytes, sizeof(peek->bytes), 0,
                                 &peek->length, &ignored);
    }
    halite_source_free(source);
    return 0;
}

bool coroutine_fn qemu_halite_incoming_is_image(QEMUFile *f)
{
    Halite *h = qemu_halite_get(NULL);
    HalitePeek peek = { incoming_fd(f, S_IFREG), h ? h->retry_ms : 0 };
    uint8_t *magic = peek.bytes;

    if (peek.fd >= 0) {
        thread_pool_submit_co(peek_file, &peek);
    } else {
        peek.length = qemu_peek_buffer(f, &magic, HALITE_MAGIC_BYTES, 0);
    }
    if (peek.length >= HALITE_TICKET_MIN_BYTES &&
        !memcmp(magic, HALITE_TICKET_MAGIC, HALITE_MAGIC_BYTES)) {
        incoming_ticket = peek;
        return true;
    }
    /* An image that is cut this short deserves our error message too */
    return peek.length &&
           !memcmp(magic, HALITE_MAGIC, MIN(peek.length, HALITE_MAGIC_BYTES));
}

/* @fd is the image's file; or -1, and then @no_file says why there is none. */
static bool coroutine_fn load_image(Halite *h, QEMUFile *f, int fd,
                                    const char *no_file, bool shares,
                                    Error **errp)
{
    HaliteRestoreInfo *info = qemu_halite_restore_info();
    bool try_eager = true;
    Error *why = NULL;

    info->has_mode = true;
    info->mode = HALITE_RESTORE_MODE_LAZY;
    if (h->restore == HALITE_RESTORE_MODE_EAGER) {
        error_setg(&why, "the halite object has restore=eager");
    } else if (fd < 0) {
        error_setg(&why, "the image comes through a pipe or socket; a lazy "
                   "restore needs the file itself (%s)", no_file);
    } else if (qemu_halite_clone_is_managed_save(fd)) {
        error_setg(&why, "a clone's managed save and its template are checked "
                   "before the guest runs");
    } else if (qemu_halite_ram_can_be_lazy(&why) &&
               qemu_halite_lazy_load(h, fd, shares, &try_eager, &why)) {
        return true;
    }

    if (!try_eager) {
        error_propagate(errp, why);
        return false;
    }
    if (h->restore == HALITE_RESTORE_MODE_LAZY) {
        error_propagate_prepend(errp, why, "restore=lazy cannot be met: ");
        return false;
    }
    info->mode = HALITE_RESTORE_MODE_EAGER;
    info->reason = g_strdup(error_get_pretty(why));
    error_free(why);
    return qemu_halite_eager_load(h, f, fd, errp);
}

static int unpipe(void *opaque)
{
    HaliteUnpipe *job = opaque;

    job->fd = halite_pipe_to_file(&job->pipe, &job->daemon, job->is_for_lazy,
                                  &job->is_unread, &job->err);
    return 0;
}

static bool coroutine_fn load_stream(Halite *h, QEMUFile *f, Error **errp)
{
    HaliteUnpipe job = {
        .pipe.fd = incoming_fd(f, S_IFIFO),
        .daemon = qemu_halite_daemon_get(h),
        .is_for_lazy = h->restore != HALITE_RESTORE_MODE_EAGER,
    };
    uint8_t *preamble;
    bool ok;

    if (job.pipe.fd < 0 ||
        qemu_peek_buffer(f, &preamble, HALITE_PREAMBLE_BYTES, 0) <
        HALITE_PREAMBLE_BYTES) {
        return load_image(h, f, -1, "the file cannot be reached from this "
                          "stream", false, errp);
    }
    memcpy(job.pipe.preamble, preamble, HALITE_PREAMBLE_BYTES);
    job.pipe.input = qemu_halite_eager_input(f);
    thread_pool_submit_co(unpipe, &job);
    if (job.fd < 0) {
        return job.is_unread
               ? load_image(h, f, -1, job.err.message, false, errp)
               : qemu_halite_propagate(errp, &job.err);
    }
    ok = qemu_halite_checkpoint_file_check(job.fd, errp) &&
         load_image(h, f, job.fd, NULL, false, errp);
    close(job.fd);
    return ok;
}

static int redeem_ticket(void *opaque)
{
    HaliteRedeem *job = opaque;

    if (halite_ticket_decode(incoming_ticket.bytes, incoming_ticket.length,
                             &job->ticket, &job->err)) {
        job->image_fd =
            halite_fd_server_get_image(job->ticket_fd, &job->ticket, &job->err);
    }
    return 0;
}

static bool coroutine_fn incoming_load(Halite *h, QEMUFile *f, Error **errp)
{
    int fd = incoming_fd(f, S_IFREG);
    HaliteRedeem job = { .ticket_fd = fd, .image_fd = -1 };
    HaliteNics *nics;
    bool ok;

    if (fd < 0) {
        return load_stream(h, f, errp);
    }
    monitor_fdset_drop_source(fd);
    if (!incoming_ticket.length) {
        return load_image(h, f, fd, NULL, false, errp);
    }
    thread_pool_submit_co(redeem_ticket, &job);
    incoming_ticket.length = 0;
    if (job.image_fd < 0) {
        return qemu_halite_propagate(errp, &job.err);
    }
    nics = qemu_halite_nics_set_aside();
    ok = load_image(h, f, job.image_fd, NULL, job.ticket.shares, errp);
    qemu_halite_nics_put_back(nics);
    if (job.ticket.has_key) {
        qemu_halite_clone_set_key(&job.ticket.key);
    }
    close(job.image_fd);
    return ok;
}

int coroutine_fn qemu_halite_incoming_load(QEMUFile *f, Error **errp)
{
    ERRP_GUARD();
    Halite *h = qemu_halite_get(errp);

    qemu_halite_restore_begin();
    if (!h || !incoming_load(h, f, errp)) {
        qemu_halite_restore_set_status(HALITE_STATUS_FAILED,
                                       error_get_pretty(*errp));
        error_prepend(errp, "Cannot restore the Halite image: ");
        return -EINVAL;
    }
    qemu_halite_restore_guest_can_run();
    if (qemu_halite_restore_info()->mode == HALITE_RESTORE_MODE_EAGER) {
        qemu_halite_restore_set_status(HALITE_STATUS_COMPLETED, NULL);
    }
    return 0;
}
