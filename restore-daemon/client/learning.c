/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/client/learning.h"

#include <poll.h>

#include "halite/base/output.h"
#include "halite/base/util.h"
#include "halite/guest/trace-aging.h"
#include "halite/guest/trace-file.h"
#include "halite/read/queue.h"
#include "restore-daemon/client/misses.h"

#define ENOUGH_TOUCHES 4096u
#define PATIENCE_MS 5000
#define SLOWEST_BYTES_PER_MS 1000

void halite_learning_clear(struct halite_learning *learning)
{
    halite_trace_clear(&learning->recorded);
    halite_trace_clear(&learning->missed);
    halite_trace_clear(&learning->order);
}

void halite_learning_add(struct halite_learning *learning, struct halite_trace *touches,
                         bool recorded)
{
    halite_trace_name_cpus(touches, learning->cpu_threads);
    halite_trace_append(recorded ? &learning->recorded : &learning->missed, learning->machine,
                        touches, learning->machine, IGNORE_ERROR);
}

bool halite_learning_has_enough(const struct halite_learning *learning)
{
    return learning->recorded.count >= ENOUGH_TOUCHES;
}

bool halite_learning_write(const struct halite_learning *learning, const char *path,
                           struct halite_error *err)
{
    AUTO(halite_output) *output = halite_output_open(path, err);

    return output &&
           halite_trace_file_write(halite_output_fd(output), &learning->recorded, learning->machine,
                                   err) &&
           halite_output_commit(output, err);
}

/* Returns a whole read, for the caller to free. */
static struct halite_read *read_soon(struct halite_source *source, uint64_t offset, uint64_t length,
                                     struct halite_error *err)
{
    AUTO(halite_queue) *queue = halite_queue_new(source, false, err);
    AUTO_FREE struct halite_read *read = NULL;

    if (!queue) {
        return NULL;
    }
    if (length > UINT32_MAX || !halite_queue_submit(queue, offset, (uint32_t)length, false)) {
        return halite_fail_null(err, HALITE_UNSUPPORTED, "its index is too large to read at once");
    }
    struct pollfd ready = { halite_queue_ready_fd(queue), POLLIN, 0 };

    while (!(read = halite_queue_reap(queue))) {
        if (poll(&ready, 1, PATIENCE_MS + (int)(length / SLOWEST_BYTES_PER_MS)) == 0) {
            return halite_fail_null(err, HALITE_IO, "its storage does not answer");
        }
    }
    if (read->error.code != HALITE_OK) {
        *err = read->error;
        return NULL;
    }
    return TAKE(read);
}

/* After this, the reader has all of the page map and waits for no read. */
static bool read_page_map(struct halite_reader *reader, struct halite_source *source,
                          struct halite_error *err)
{
    struct halite_lookup *lookup = halite_reader_lookup(reader);
    uint64_t offset, length = halite_lookup_lacks(lookup, &offset);
    AUTO_FREE struct halite_read *read = length ? read_soon(source, offset, length, err) : NULL;

    return !length || (read && halite_lookup_feed(lookup, offset, read->bytes, length, err));
}

bool halite_learning_read(struct halite_learning *learning, const struct halite_reader *reader,
                          struct halite_source *source, struct halite_error *err)
{
    const struct halite_image_info *info = halite_reader_info(reader);

    if (learning->has_read) {
        return true;
    }
    learning->has_read = true;
    AUTO_FREE struct halite_read *stored =
        read_soon(source, info->trace_offset, info->trace_bytes, err);

    return stored && halite_reader_decode_trace(reader, stored->bytes, &learning->order, err);
}

bool halite_learning_conclude(struct halite_learning *learning, struct halite_reader *reader,
                              struct halite_source *source, bool guest_ran,
                              struct halite_error *err)
{
    struct halite_trace *order = &learning->order, lacked = { 0 };
    uint32_t size = halite_reader_info(reader)->memory_block_pages;
    struct halite_news recorded = { &learning->recorded, HALITE_SAW_ALL, size };
    struct halite_news missed = { &lacked, HALITE_SAW_MISSES, size };
    bool good = halite_learning_read(learning, reader, source, err);

    /* What devices and the monitor touch in a paused guest says nothing of its work. */
    if (guest_ran) {
        good &=
            halite_trace_age(order, learning->machine, recorded, err) &&
            (!learning->missed.count || read_page_map(reader, source, err)) &&
            halite_misses_interpret(reader, &learning->missed, &lacked, &missed.evidence, err) &&
            halite_trace_age(order, learning->machine, missed, err);
    }
    halite_trace_clear(&lacked);
    return good;
}
