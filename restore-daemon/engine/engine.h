/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The restore engine: fills regions of a userfaultfd from an image, faults first. halited's
 * workers and QEMU run the same one.
 *
 * It never replaces a page that is present. So a second engine can take over from a first at any
 * moment, knowing nothing of it, provided that no page is discarded meanwhile. An engine with a
 * stage does take pages away for a moment, so it has to be the only one, and the last. So does one
 * that is told of discards.
 */
#ifndef HALITE_ENGINE_H
#define HALITE_ENGINE_H

#include "halite/read/queue.h"
#include "halite/read/reader.h"
#include "restore-daemon/common/stats.h"
#include "restore-daemon/engine/options.h"

enum halite_engine_state {
    HALITE_ENGINE_RUNNING,
    HALITE_ENGINE_DAMAGED, /* A block is lost. The engine goes on, and keeps trying that one. */
    HALITE_ENGINE_DONE,    /* Every stored page is in place. Unregister, and the rest are zero. */
    HALITE_ENGINE_LEFT,    /* It has handed over, and writes to RAM no more. */
    HALITE_ENGINE_FATAL,   /* A fault cannot be answered. The guest must not run on. */
};

struct halite_engine_status {
    enum halite_engine_state state;
    bool recording;
    bool waiting; /* A fault has gone unanswered for a second or more. */
    bool has_hot; /* The traced blocks are in. */
    bool has_all; /* It reads no more, and has freed its queue: what is not in is packed. */
    uint64_t packed_bytes;
    uint64_t pulse; /* Moves on soon after each look at the status, unless the engine is stuck. */
    uint64_t unpacked_units;
    struct halite_engine_stats stats;
    /* Why it is fatal; else what failed the fault that waits; else why it is damaged; else OK. */
    struct halite_error error;
};

/*
 * Takes the queue, even on failure, and reads through nothing else. The reader and what `ram`
 * points to are borrowed. RAM is registered, and empty at first.
 */
struct halite_engine;
struct halite_engine *halite_engine_start(const struct halite_reader *reader,
                                          struct halite_queue *queue, struct halite_uffd_ram ram,
                                          const struct halite_engine_options *options,
                                          struct halite_error *err);

/* Stops it wherever it is. It writes to RAM no more. Never waits for storage. */
void halite_engine_free(struct halite_engine *engine);

/* As much for one that is DONE or has LEFT, without waiting for threads that may starve. */
void halite_engine_retire(struct halite_engine *engine);

/* The rest are for any thread. */

/* An eventfd that is signalled when the state or `has_all` changes. The caller clears it. */
int halite_engine_event_fd(const struct halite_engine *engine);

/*
 * If `touches` is not NULL, swaps in the pages that faulted since the last call, with thread ids
 * in place of vCPUs. When the status says that recording is over, they are the last of it.
 */
void halite_engine_status(struct halite_engine *engine, struct halite_engine_status *status,
                          struct halite_trace *touches);

void halite_engine_stop_recording(struct halite_engine *engine);

/* The first reads the rest at full speed. The second unpacks it so, and packs no more. */
void halite_engine_hurry(struct halite_engine *engine);
void halite_engine_unpack(struct halite_engine *engine);

/*
 * Once it `has_all`: frees pages of one RAM block, which start at `host`, and makes them zero. It
 * waits for a step of each of the engine's threads, none of which waits for storage any more.
 */
void halite_engine_discard(struct halite_engine *engine, uint32_t first_page, uint32_t count,
                           uint8_t *host);

/* How a save takes its place for a while (suspension.h); or NULL, if it keeps nothing packed. */
struct halite_suspension *halite_engine_suspension(const struct halite_engine *engine);

/* Takes a queue on another copy of the image. From then on, faults wait out damage too. */
void halite_engine_switch(struct halite_engine *engine, struct halite_queue *queue);

#endif
