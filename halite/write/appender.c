/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/write/appender.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "halite/base/util.h"
#include "halite/format/metadata.h"

/* Writeback is started this often, so that the final sync has little to wait for. */
#define WRITEBACK_BYTES (4 * MIB)

struct halite_appender {
    int fd;
    int old_flags; /* To put back, or -1. */
    int cancel_fd;
    const struct halite_machine *machine;
    struct halite_preamble preamble;
    _Atomic uint64_t bytes; /* Others read it as a statistic. */
    uint64_t unflushed_bytes;

    struct halite_encoder pending; /* Metadata on its way out. */
    struct halite_directory directory;
    size_t block_capacity, part_capacity;
    const struct halite_page_set *pages;
    uint32_t *map;                        /* By the rank of a page: its block plus 1, or 0. */
    const struct halite_block_refs *refs; /* Or NULL. */
    const uint32_t *sources;
};
DEFINE_AUTO(halite_appender)

struct halite_appender *halite_appender_new(int fd, const struct halite_machine *machine,
                                            const struct halite_page_set *pages,
                                            struct halite_error *err)
{
    AUTO(halite_appender) *appender = halite_alloc(1, sizeof(*appender), err);
    struct stat status;

    if (!appender) {
        return NULL;
    }
    appender->fd = fd;
    appender->old_flags = -1;
    appender->machine = machine;
    appender->pages = pages;
    appender->preamble.version = HALITE_FORMAT_VERSION;
    if ((appender->cancel_fd = halite_event_new(err)) < 0 ||
        !(appender->map = halite_alloc(halite_page_set_count(pages), sizeof(uint32_t), err))) {
        return NULL;
    }
    if (getrandom(appender->preamble.id, HALITE_IMAGE_ID_BYTES, 0) != HALITE_IMAGE_ID_BYTES ||
        fstat(fd, &status) < 0) {
        return halite_fail_errno_null(err, errno, "cannot start the image");
    }
    if (!S_ISREG(status.st_mode)) {
        appender->old_flags = fcntl(fd, F_GETFL);
        fcntl(fd, F_SETFL, appender->old_flags | O_NONBLOCK);
        fcntl(fd, F_SETPIPE_SZ, (int)MIB);
    }
    return TAKE(appender);
}

void halite_appender_free(struct halite_appender *appender)
{
    if (!appender) {
        return;
    }
    if (appender->old_flags >= 0) {
        fcntl(appender->fd, F_SETFL, appender->old_flags);
    }
    close_fd(&appender->cancel_fd);
    halite_directory_clear(&appender->directory);
    free(appender->pending.bytes);
    free(appender->map);
    free(appender);
}

static const char *remedy(int os_errno)
{
    switch (os_errno) {
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
        return " (free some space, or save elsewhere)";
    case EPIPE:
        return " (its reader has gone)";
    default:
        return "";
    }
}

static bool write_out(struct halite_appender *appender, const uint8_t *bytes, size_t length,
                      struct halite_error *err)
{
    appender->unflushed_bytes += length;
    while (length) {
        struct pollfd fds[] = { { appender->fd, POLLOUT, 0 }, { appender->cancel_fd, POLLIN, 0 } };
        ssize_t count = write(appender->fd, bytes, length);

        if (count >= 0) {
            bytes += count;
            length -= (size_t)count;
            appender->bytes += (uint64_t)count;
        } else if (errno != EAGAIN && errno != EINTR) {
            return halite_fail_errno(err, errno, "cannot write the image%s", remedy(errno));
        } else if (poll(fds, ARRAY_COUNT(fds), -1) > 0 && fds[1].revents) {
            return halite_fail(err, HALITE_CANCELLED, "cancelled");
        }
    }
    if (appender->unflushed_bytes >= WRITEBACK_BYTES) {
        sync_file_range(appender->fd, 0, 0, SYNC_FILE_RANGE_WRITE);
        appender->unflushed_bytes = 0;
    }
    return true;
}

static struct halite_encoder *begin_record(struct halite_appender *appender)
{
    appender->pending.length = 0;
    halite_record_begin(&appender->pending);
    return &appender->pending;
}

static bool write_record(struct halite_appender *appender, enum halite_record_type type,
                         struct halite_error *err)
{
    struct halite_encoder *out = &appender->pending;

    halite_record_end(out, 0, type);
    if (out->failed) {
        return halite_fail_errno(err, ENOMEM, "cannot encode the image's metadata");
    }
    halite_record_seal(out->bytes, &appender->preamble, appender->bytes);
    return write_out(appender, out->bytes, out->length, err);
}

void halite_appender_borrow(struct halite_appender *appender, const struct halite_block_refs *refs,
                            const uint32_t *sources)
{
    if (refs->count) {
        appender->preamble.required_features = HALITE_FEATURE_ANCESTORS;
        appender->preamble.optional_features =
            refs->has_template_key ? HALITE_OPTIONAL_TEMPLATE_KEY : 0;
        appender->refs = refs;
        appender->sources = sources;
    }
}

bool halite_appender_begin(struct halite_appender *appender, const struct halite_layout *layout,
                           struct halite_error *err)
{
    uint8_t preamble[HALITE_PREAMBLE_BYTES];

    halite_preamble_encode(&appender->preamble, preamble);
    halite_head_encode(appender->machine,
                       (uint32_t)(layout->memory_block_bytes / HALITE_PAGE_BYTES),
                       (uint32_t)layout->locality_block_bytes, begin_record(appender));
    return write_out(appender, preamble, sizeof(preamble), err) &&
           write_record(appender, HALITE_RECORD_HEAD, err);
}

bool halite_appender_add(struct halite_appender *appender, struct halite_batch *batch,
                         struct halite_error *err)
{
    struct halite_directory *directory = &appender->directory;
    const uint32_t *member = batch->members;
    size_t position = 0;

    if (!halite_grow(&directory->blocks, &appender->block_capacity,
                     directory->block_count + batch->block_count, sizeof(*directory->blocks),
                     err)) {
        return false;
    }
    for (size_t i = 0; i < batch->block_count; i++) {
        const struct halite_block_info *block = &batch->blocks[i];

        directory->blocks[directory->block_count++] = *block;
        for (uint32_t left = halite_block_info_pages(block); left; left--) {
            appender->map[halite_page_set_rank(appender->pages, *member++)] =
                directory->block_count;
        }
        position += halite_record_seal(batch->records.bytes + position, &appender->preamble,
                                       appender->bytes + position);
    }
    return write_out(appender, batch->records.bytes, batch->records.length, err);
}

/* Lays out by page the part of the map that starts at `first`. Returns how far its pages reach. */
static uint32_t expand_part(const struct halite_appender *appender, uint32_t first, uint32_t *part)
{
    uint32_t rank = halite_page_set_rank(appender->pages, first), length = 0;

    for (uint32_t page = halite_page_set_next(appender->pages, first);
         page - first < HALITE_MAP_PART_PAGES;
         page = halite_page_set_next(appender->pages, page + 1)) {
        memset(part + length, 0, (page - first - length) * sizeof(*part));
        length = page - first;
        part[length++] = appender->map[rank++];
    }
    return length;
}

/* Borrowed blocks are numbered after the image's own. */
static void map_block_refs(struct halite_appender *appender)
{
    for (uint32_t rank = 0; appender->refs && rank < halite_page_set_count(appender->pages);
         rank++) {
        uint32_t source = appender->sources[rank];

        if (source && source <= appender->refs->count) {
            appender->map[rank] = appender->directory.block_count + source;
        }
    }
}

static bool write_map(struct halite_appender *appender, struct halite_error *err)
{
    struct halite_directory *directory = &appender->directory;
    AUTO_FREE uint32_t *part = halite_alloc(HALITE_MAP_PART_PAGES, sizeof(*part), err);

    if (!part) {
        return false;
    }
    map_block_refs(appender);
    for (uint32_t page = 0; page < appender->machine->page_count; page += HALITE_MAP_PART_PAGES) {
        if (!halite_map_encode(part, expand_part(appender, page, part), begin_record(appender))) {
            continue;
        }
        struct halite_map_part entry = { page / HALITE_MAP_PART_PAGES,
                                         .bytes = (uint32_t)appender->pending.length };

        if (!write_record(appender, HALITE_RECORD_MAP, err) ||
            !APPEND(directory->parts, directory->part_count, appender->part_capacity, entry, err)) {
            return false;
        }
    }
    return true;
}

bool halite_appender_end(struct halite_appender *appender, const struct halite_trace *trace,
                         struct halite_error *err)
{
    struct halite_directory *directory = &appender->directory;
    uint8_t trailer[HALITE_TRAILER_BYTES - HALITE_RECORD_HEADER_BYTES];

    directory->trace_count = (uint32_t)MIN(trace->count, HALITE_MAX_TRACE_TOUCHES);
    halite_trace_encode(trace->touches, directory->trace_count, begin_record(appender));
    directory->trace_bytes = (uint32_t)appender->pending.length;
    if (!write_record(appender, HALITE_RECORD_TRACE, err) || !write_map(appender, err)) {
        return false;
    }
    store_le64(trailer, appender->bytes);
    halite_directory_encode(directory, begin_record(appender));
    if (appender->refs) {
        halite_block_refs_encode(appender->refs, &appender->pending);
    }
    if (!write_record(appender, HALITE_RECORD_DIRECTORY, err)) {
        return false;
    }
    halite_put_bytes(begin_record(appender), trailer, sizeof(trailer));
    return write_record(appender, HALITE_RECORD_TRAILER, err);
}

void halite_appender_cancel(struct halite_appender *appender)
{
    halite_event_signal(appender->cancel_fd);
}

struct halite_id halite_appender_id(const struct halite_appender *appender)
{
    struct halite_id id;

    memcpy(id.bytes, appender->preamble.id, sizeof(id.bytes));
    return id;
}

uint64_t halite_appender_bytes(struct halite_appender *appender)
{
    return appender->bytes;
}
