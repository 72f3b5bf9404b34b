/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Reads through io_uring. */
#include <errno.h>
#include <liburing.h>
#include <sys/syscall.h>

#include "halite/base/util.h"
#include "halite/read/source.h"

#define BUSY_WAIT_US 1000

struct uring_source {
    struct halite_source source;
    struct io_uring ring;
    int fd;
    uint64_t base;
};

static void submit(struct halite_source *source, struct halite_read *read)
{
    struct uring_source *self = (struct uring_source *)source;
    struct io_uring_sqe *entry = io_uring_get_sqe(&self->ring);

    io_uring_prep_read(entry, self->fd, read->buffer, read->length, self->base + read->offset);
    io_uring_sqe_set_data(entry, read);
    io_uring_sqe_set_flags(entry, read->bulk ? IOSQE_ASYNC : 0);
    /* A ring that has worked refuses only while the kernel is short of memory. */
    while (io_uring_submit(&self->ring) < 1) {
        usleep(BUSY_WAIT_US);
    }
}

static struct halite_read *reap(struct halite_source *source)
{
    struct uring_source *self = (struct uring_source *)source;
    struct io_uring_cqe *completion;

    if (io_uring_peek_cqe(&self->ring, &completion) != 0) {
        return NULL;
    }
    struct halite_read *read = io_uring_cqe_get_data(completion);

    read->result = completion->res;
    io_uring_cqe_seen(&self->ring, completion);
    return read;
}

static void destroy(struct halite_source *source)
{
    io_uring_queue_exit(&((struct uring_source *)source)->ring);
    free(source);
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

struct halite_source *halite_source_new_uring(int fd, uint64_t base, struct halite_error *err)
{
    AUTO_FREE struct uring_source *self = halite_alloc(1, sizeof(*self), err);

    if (!self) {
        return NULL;
    }
    int status = io_uring_queue_init(HALITE_SOURCE_DEPTH, &self->ring, IORING_SETUP_R_DISABLED);

    if (status == 0 && (status = restrict_ring(&self->ring)) < 0) {
        io_uring_queue_exit(&self->ring);
    }
    if (status < 0) {
        halite_error_set_errno(err, -status, "cannot set up io_uring");
        return NULL;
    }
    self->source = (struct halite_source){ submit, reap, destroy, self->ring.ring_fd };
    self->fd = fd;
    self->base = base;
    return &TAKE(self)->source;
}
