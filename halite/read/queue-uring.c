/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/read/queue-driver.h"

#include <errno.h>
#include <inttypes.h>
#include <liburing.h>
#include <sys/syscall.h>

#include "halite/base/util.h"

#define BUSY_WAIT_US 1000

struct uring_driver {
    struct halite_queue_driver driver;
    struct io_uring ring;
    struct halite_source *source;
};

/*
 * A new ring may get the addresses of one that another thread has closed. The kernel orders the
 * two, but liburing maps rings by raw system calls, so ThreadSanitizer learns of it only from this.
 */
static atomic_uint closed_rings;

static struct halite_span next_span(const struct uring_driver *self, const struct halite_read *read)
{
    return halite_source_locate(self->source, read->offset + read->done, read->length - read->done);
}

static void submit(struct halite_queue_driver *driver, struct halite_read *read)
{
    struct uring_driver *self = (struct uring_driver *)driver;
    struct io_uring_sqe *entry = io_uring_get_sqe(&self->ring);
    struct halite_span span = next_span(self, read);

    io_uring_prep_read(entry, span.source->fd, read->bytes + read->done, (unsigned)span.bytes,
                       span.source->base + span.position);
    io_uring_sqe_set_data(entry, read);
    io_uring_sqe_set_flags(entry, read->bulk ? IOSQE_ASYNC : 0);
    /* A ring that has worked refuses only while the kernel is short of memory. */
    while (io_uring_submit(&self->ring) < 1) {
        usleep(BUSY_WAIT_US);
    }
}

static struct halite_read *reap(struct halite_queue_driver *driver)
{
    struct uring_driver *self = (struct uring_driver *)driver;
    struct io_uring_cqe *completion;

    if (io_uring_peek_cqe(&self->ring, &completion) != 0) {
        return NULL;
    }
    struct halite_read *read = io_uring_cqe_get_data(completion);

    read->result = MAX(completion->res, -1);
    if (completion->res < 0) {
        struct halite_span span = next_span(self, read);

        halite_error_set_errno(&read->error, -completion->res, "cannot read at offset %" PRIu64,
                               span.source->base + span.position);
    }
    io_uring_cqe_seen(&self->ring, completion);
    return read;
}

static void destroy(struct halite_queue_driver *driver)
{
    closed_rings++;
    io_uring_queue_exit(&((struct uring_driver *)driver)->ring);
    free(driver);
}

/* seccomp does not see what goes through a ring, so the ring itself is limited to reads. */
static int restrict_ring(struct io_uring *ring)
{
    struct io_uring_restriction rules[] = {
        { .opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_READ },
        { .opcode = IORING_RESTRICTION_SQE_FLAGS_ALLOWED, .sqe_flags = IOSQE_ASYNC },
    };
    int fd = ring->ring_fd;

    /* liburing 2.3 declares wrappers for these two but does not export them. */
    if (syscall(SYS_io_uring_register, fd, IORING_REGISTER_RESTRICTIONS, rules,
                ARRAY_COUNT(rules)) < 0 ||
        syscall(SYS_io_uring_register, fd, IORING_REGISTER_ENABLE_RINGS, NULL, 0) < 0 ||
        syscall(SYS_io_uring_enter, fd, 0, 0, 0, NULL, 0) < 0) {
        return -errno;
    }
    return 0;
}

struct halite_queue_driver *halite_queue_uring_new(struct halite_source *source,
                                                   struct halite_error *err)
{
    AUTO_FREE struct uring_driver *self = halite_alloc(1, sizeof(*self), err);

    if (!self) {
        return NULL;
    }
    int status = io_uring_queue_init(HALITE_QUEUE_DEPTH, &self->ring, IORING_SETUP_R_DISABLED);

    atomic_load(&closed_rings);
    if (status == 0 && (status = restrict_ring(&self->ring)) < 0) {
        io_uring_queue_exit(&self->ring);
    }
    if (status < 0) {
        return halite_fail_errno_null(err, -status, "cannot set up io_uring");
    }
    self->driver = (struct halite_queue_driver){ submit, reap, destroy, self->ring.ring_fd };
    self->source = source;
    return &TAKE(self)->driver;
}
