/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Threads: the caller fills batches and puts them in a ring; the pool compresses them in any
 * order; the output thread appends them in ring order. There is one lock, never held across work.
 * The first failure, or cancellation, stops them all.
 */
#include "halite/write/writer.h"

#include "halite/base/threads.h"
#include "halite/base/util.h"

#define RING_SLOTS (HALITE_MAX_THREADS + 4)
/* A batch's last block is short, so a batch should hold several. Traced ones interleave finer. */
#define COLD_BATCH_BLOCKS 32u
#define HOT_BATCH_BLOCKS 16u
#define MIN_BATCH_PAGES 256u
#define REUSED_BATCH_BYTES (512 * KIB)

struct halite_writer {
    /* Constant once the threads start. */
    const struct halite_memory *memory;
    struct halite_layout layout;
    struct halite_appender *appender;
    size_t cpu_count;
    unsigned ring_limit;

    /* The caller's. */
    pthread_t threads[HALITE_MAX_THREADS + 1];
    unsigned thread_count;
    struct halite_chains copies;
    struct halite_batch **open; /* One for each vCPU, one for unknown vCPUs, one for the rest. */

    /* Under lock. Counts only grow, and written <= claimed <= submitted. */
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_output, has_room;
    struct {
        struct halite_batch *batch;
        bool compressed;
    } ring[RING_SLOTS];
    uint64_t submitted, claimed, written;
    const struct halite_trace *final_trace; /* Set when nothing more will be submitted. */
    bool finished;
    struct halite_error failure;
    uint64_t done_pages;
};
DEFINE_AUTO(halite_writer)
DEFINE_AUTO(halite_batch)

static bool stopped_locked(const struct halite_writer *writer)
{
    return writer->finished || writer->failure.code != HALITE_OK;
}

/* With NULL, the image is complete. */
static void stop(struct halite_writer *writer, const struct halite_error *failure)
{
    LOCK_GUARD(&writer->lock);
    if (!stopped_locked(writer)) {
        writer->finished = !failure;
        if (failure) {
            writer->failure = *failure;
        }
    }
    pthread_cond_broadcast(&writer->has_work);
    pthread_cond_broadcast(&writer->has_output);
    pthread_cond_broadcast(&writer->has_room);
}

static bool compress_batches(struct halite_writer *writer, struct halite_error *err)
{
    const struct halite_memory *memory = writer->memory;
    AUTO(halite_cutter) *cutter = halite_cutter_new(memory, &writer->layout, err);

    while (cutter) {
        pthread_mutex_lock(&writer->lock);
        while (!stopped_locked(writer) && writer->claimed == writer->submitted) {
            pthread_cond_wait(&writer->has_work, &writer->lock);
        }
        if (stopped_locked(writer)) {
            pthread_mutex_unlock(&writer->lock);
            return true;
        }
        size_t slot = writer->claimed++ % RING_SLOTS;
        struct halite_batch *batch = writer->ring[slot].batch;

        pthread_mutex_unlock(&writer->lock);

        if (!halite_cutter_run(cutter, batch, err)) {
            break;
        }
        if (memory->release) {
            memory->release(memory->opaque, batch->pages, batch->page_count);
        }

        LOCK_GUARD(&writer->lock);
        writer->ring[slot].compressed = true;
        pthread_cond_signal(&writer->has_output);
    }
    return false;
}

static void *run_compressor(void *opaque)
{
    struct halite_error err;

    if (!compress_batches(opaque, &err)) {
        stop(opaque, &err);
    }
    return NULL;
}

static bool append_batches(struct halite_writer *writer, struct halite_error *err)
{
    for (size_t slot = 0;; slot = (slot + 1) % RING_SLOTS) {
        pthread_mutex_lock(&writer->lock);
        while (!stopped_locked(writer) && !writer->ring[slot].compressed &&
               !(writer->final_trace && writer->written == writer->submitted)) {
            pthread_cond_wait(&writer->has_output, &writer->lock);
        }
        *err = writer->failure;
        const struct halite_trace *trace = writer->final_trace;
        AUTO(halite_batch) *batch =
            writer->ring[slot].compressed ? TAKE(writer->ring[slot].batch) : NULL;

        writer->ring[slot].compressed = false;
        pthread_mutex_unlock(&writer->lock);

        if (err->code != HALITE_OK) {
            return false;
        }
        if (!batch) {
            return (!writer->memory->confirm ||
                    writer->memory->confirm(writer->memory->opaque, err)) &&
                   halite_appender_end(writer->appender, trace, err);
        }
        if (!halite_appender_add(writer->appender, batch, err)) {
            return false;
        }

        LOCK_GUARD(&writer->lock);
        writer->written++;
        /* A batch of blocks that came compressed has no pages of its own. */
        writer->done_pages +=
            batch->page_count ? batch->page_count + batch->copy_count : batch->member_count;
        pthread_cond_signal(&writer->has_room);
    }
}

static void *run_output(void *opaque)
{
    struct halite_writer *writer = opaque;
    struct halite_error err;
    bool good = halite_appender_begin(writer->appender, &writer->layout, &err) &&
                append_batches(writer, &err);

    stop(writer, good ? NULL : &err);
    return NULL;
}

struct halite_writer *
halite_writer_new(struct halite_appender *appender, const struct halite_machine *machine,
                  const struct halite_memory *memory, const struct halite_page_set *pages,
                  const struct halite_layout *layout, struct halite_error *err)
{
    AUTO(halite_writer) *writer = halite_alloc(1, sizeof(*writer), err);
    unsigned compressors = halite_threads_default_count();

    if (!writer) {
        return NULL;
    }
    pthread_mutex_init(&writer->lock, NULL);
    pthread_cond_init(&writer->has_work, NULL);
    pthread_cond_init(&writer->has_output, NULL);
    pthread_cond_init(&writer->has_room, NULL);
    writer->appender = appender;
    writer->memory = memory;
    writer->copies.pages = pages;
    writer->layout = *layout;
    writer->cpu_count = machine->cpu_count;
    writer->ring_limit = MIN(2 * compressors + 4, RING_SLOTS);
    if (!(writer->open = halite_alloc(writer->cpu_count + 2, sizeof(void *), err))) {
        return NULL;
    }
    for (; writer->thread_count < compressors; writer->thread_count++) {
        if (!halite_thread_start(&writer->threads[writer->thread_count], "halite-compress",
                                 run_compressor, writer, err)) {
            return NULL;
        }
    }
    return TAKE(writer);
}

bool halite_writer_begin(struct halite_writer *writer, struct halite_error *err)
{
    bool started = halite_thread_start(&writer->threads[writer->thread_count], "halite-write",
                                       run_output, writer, err);

    writer->thread_count += started;
    return started;
}

void halite_writer_free(struct halite_writer *writer)
{
    if (!writer) {
        return;
    }
    if (writer->thread_count) {
        halite_writer_cancel(writer);
    }
    while (writer->thread_count) {
        pthread_join(writer->threads[--writer->thread_count], NULL);
    }
    for (size_t i = 0; i < RING_SLOTS; i++) {
        halite_batch_free(writer->ring[i].batch);
    }
    for (size_t i = 0; writer->open && i < writer->cpu_count + 2; i++) {
        halite_batch_free(writer->open[i]);
    }
    free(writer->open);
    pthread_cond_destroy(&writer->has_work);
    pthread_cond_destroy(&writer->has_output);
    pthread_cond_destroy(&writer->has_room);
    pthread_mutex_destroy(&writer->lock);
    free(writer);
}

void halite_writer_set_copies(struct halite_writer *writer, const uint32_t *next_copy)
{
    writer->copies.next = next_copy;
}

static bool submit(struct halite_writer *writer, struct halite_batch **batch,
                   struct halite_error *err)
{
    if (!*batch) {
        return true;
    }
    (*batch)->copies = writer->copies;
    LOCK_GUARD(&writer->lock);
    while (!stopped_locked(writer) && writer->submitted - writer->written == writer->ring_limit) {
        pthread_cond_wait(&writer->has_room, &writer->lock);
    }
    bool good = writer->failure.code == HALITE_OK;

    if (good) {
        writer->ring[writer->submitted++ % RING_SLOTS].batch = TAKE(*batch);
        pthread_cond_signal(&writer->has_work);
    } else {
        *err = writer->failure;
    }
    return good;
}

bool halite_writer_add(struct halite_writer *writer, struct halite_origin origin,
                       const uint32_t *pages, uint32_t count, struct halite_error *err)
{
    bool hot = origin.kind == HALITE_ORIGIN_ACCESS;
    struct halite_batch **open =
        &writer->open[hot ? MIN(origin.id, writer->cpu_count) : writer->cpu_count + 1];
    uint64_t limit = (hot ? HOT_BATCH_BLOCKS : COLD_BATCH_BLOCKS) *
                     writer->layout.locality_block_bytes / HALITE_PAGE_BYTES;

    limit = MIN(MAX(limit, MIN_BATCH_PAGES), HALITE_MAX_BLOCK_PAGES);
    if (*open &&
        ((*open)->origin.kind != origin.kind || (*open)->origin.id != origin.id ||
         (*open)->page_count + count > limit) &&
        !submit(writer, open, err)) {
        return false;
    }
    if (!*open && !(*open = halite_alloc(1, sizeof(**open), err))) {
        return false;
    }
    (*open)->origin = origin;
    memcpy((*open)->pages + (*open)->page_count, pages, count * sizeof(*pages));
    (*open)->page_count += count;
    return true;
}

bool halite_writer_add_block(struct halite_writer *writer, const struct halite_block *block,
                             struct halite_error *err)
{
    struct halite_batch **open = &writer->open[writer->cpu_count + 1];

    return (*open || (*open = halite_alloc(1, sizeof(**open), err))) &&
           halite_batch_add_block(*open, block, err) &&
           ((*open)->records.length < REUSED_BATCH_BYTES || submit(writer, open, err));
}

bool halite_writer_flush(struct halite_writer *writer, struct halite_error *err)
{
    for (size_t i = 0; i < writer->cpu_count + 2; i++) {
        if (!submit(writer, &writer->open[i], err)) {
            return false;
        }
    }
    return true;
}

bool halite_writer_finish(struct halite_writer *writer, const struct halite_trace *trace,
                          struct halite_error *err)
{
    if (!halite_writer_flush(writer, err)) {
        return false;
    }
    pthread_mutex_lock(&writer->lock);
    writer->final_trace = trace;
    pthread_cond_signal(&writer->has_output);
    pthread_mutex_unlock(&writer->lock);

    /* Even after a failure, so that the caller gets its trace back. */
    while (writer->thread_count) {
        pthread_join(writer->threads[--writer->thread_count], NULL);
    }
    if (!writer->finished) {
        *err = writer->failure;
    }
    return writer->finished;
}

void halite_writer_cancel(struct halite_writer *writer)
{
    stop(writer, &(struct halite_error){ .code = HALITE_CANCELLED, .message = "cancelled" });
    halite_appender_cancel(writer->appender);
}

uint64_t halite_writer_done_pages(struct halite_writer *writer)
{
    LOCK_GUARD(&writer->lock);
    return writer->done_pages;
}
