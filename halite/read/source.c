/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/read/source.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "halite/base/util.h"
#include "halite/read/retry.h"

struct input_source {
    struct halite_source source;
    struct halite_input input;
};

static ssize_t read_file(struct halite_source *source, void *buffer, size_t length, uint64_t offset,
                         struct halite_error *err)
{
    ssize_t count = TEMP_FAILURE_RETRY(pread(source->fd, buffer, length, source->base + offset));

    if (count < 0) {
        halite_error_set_errno(err, errno, "cannot read at offset %" PRIu64, source->base + offset);
    }
    return count;
}

struct halite_source *halite_source_from_file(int fd, uint64_t base, uint32_t retry_ms,
                                              struct halite_error *err)
{
    AUTO_CLOSE int own = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    struct stat status;

    if (own < 0 || fstat(own, &status) < 0) {
        return halite_fail_errno_null(err, errno, "cannot examine the image");
    }
    if (!S_ISREG(status.st_mode)) {
        return halite_fail_null(err, HALITE_INVALID,
                                "the image is not a regular file; copy it to one");
    }
    struct halite_source *source = halite_alloc(1, sizeof(*source), err);

    if (source) {
        source->read = read_file;
        source->base = MIN(base, (uint64_t)status.st_size);
        source->bytes = (uint64_t)status.st_size - source->base;
        source->retry_ms = retry_ms;
        source->fd = take_fd(&own);
        source->is_file = true;
    }
    return source;
}

static ssize_t read_input(struct halite_source *source, void *buffer, size_t length,
                          uint64_t offset, struct halite_error *err)
{
    const struct halite_input *input = &((struct input_source *)source)->input;

    (void)offset;
    return input->read(input->opaque, buffer, length, err);
}

struct halite_source *halite_source_from_input(struct halite_input input, struct halite_error *err)
{
    struct input_source *self = halite_alloc(1, sizeof(*self), err);

    if (!self) {
        return NULL;
    }
    self->source.read = read_input;
    self->source.bytes = HALITE_UNKNOWN_BYTES;
    self->source.fd = -1;
    self->input = input;
    return &self->source;
}

struct halite_source *halite_source_ref(struct halite_source *source)
{
    source->other_references++;
    return source;
}

void halite_source_free(struct halite_source *source)
{
    if (source && source->other_references-- == 0) {
        for (uint32_t i = 0; i < source->annex.ancestor_count; i++) {
            halite_source_free(source->annex.ancestors[i]);
        }
        free(source->annex.spans);
        close_fd(&source->fd);
        free(source);
    }
}

static int compare_with_span(const void *key, const void *element)
{
    uint64_t offset = *(const uint64_t *)key;
    const struct halite_span *span = element;

    return offset < span->offset ? -1 : offset - span->offset >= span->bytes;
}

struct halite_span halite_source_locate(struct halite_source *source, uint64_t offset,
                                        uint64_t bytes)
{
    const struct halite_annex *annex = &source->annex;

    if (!annex->spans || offset >= source->bytes) {
        return (struct halite_span){ offset, bytes, source, offset };
    }
    const struct halite_span *span =
        bsearch(&offset, annex->spans, annex->span_count, sizeof(*span), compare_with_span);

    if (!span) {
        return (struct halite_span){ offset, MIN(bytes, annex->spans->offset - offset), source,
                                     offset };
    }
    uint64_t skipped = offset - span->offset;

    return (struct halite_span){ offset, MIN(bytes, span->bytes - skipped), span->source,
                                 span->position + skipped };
}

ssize_t halite_source_try(struct halite_source *source, void *buffer, size_t length,
                          uint64_t offset, struct halite_error *err)
{
    struct halite_span span = halite_source_locate(source, offset, length);

    return span.source->read(span.source, buffer, span.bytes, span.position, err);
}

bool halite_source_read_up_to(struct halite_source *source, void *buffer, size_t length,
                              uint64_t offset, size_t *done, struct halite_error *err)
{
    struct halite_retry retry = { 0 };

    for (*done = 0; *done < length;) {
        ssize_t count = halite_source_try(source, (uint8_t *)buffer + *done, length - *done,
                                          offset + *done, err);

        if (count == 0) {
            break;
        }
        if (count > 0) {
            *done += (size_t)count;
            retry = (struct halite_retry){ 0 };
        } else if (err->os_errno == EBADF || halite_retry_fail(&retry, source->retry_ms)) {
            return false;
        } else {
            usleep(halite_retry_wait_us(&retry));
        }
    }
    return true;
}

bool halite_source_read(struct halite_source *source, void *buffer, size_t length, uint64_t offset,
                        struct halite_error *err)
{
    size_t done;

    return halite_source_read_up_to(source, buffer, length, offset, &done, err) &&
           (done == length || halite_fail_cut(err));
}

bool halite_source_copy(struct halite_source *source, uint64_t offset, uint64_t length, int fd,
                        struct halite_error *err)
{
    AUTO_FREE uint8_t *buffer = halite_alloc(MIN(length, MIB), 1, err);

    for (uint64_t done = 0, step; buffer && done < length; done += step) {
        step = MIN(length - done, MIB);
        if (!halite_source_read(source, buffer, step, offset + done, err) ||
            !halite_write_all(fd, buffer, step, err)) {
            return false;
        }
    }
    return buffer;
}

void halite_source_expect_random(struct halite_source *source)
{
    for (uint32_t i = 0; source->is_file && i <= source->annex.ancestor_count; i++) {
        posix_fadvise(i ? source->annex.ancestors[i - 1]->fd : source->fd, 0, 0, POSIX_FADV_RANDOM);
    }
}

void halite_source_expect(struct halite_source *source, uint64_t offset, uint64_t length)
{
    for (uint64_t end = offset + length; source->is_file && offset < end;) {
        struct halite_span span = halite_source_locate(source, offset, end - offset);

        posix_fadvise(span.source->fd, span.source->base + span.position, span.bytes,
                      POSIX_FADV_WILLNEED);
        offset += span.bytes;
    }
}
