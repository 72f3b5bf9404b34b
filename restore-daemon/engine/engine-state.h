/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What the parts of the engine share.
 *
 * Threads: one loop thread takes faults (faults.c), starts reads and takes their results
 * (fetch.c). It installs the faulting memory block itself, so that a fault crosses no other
 * thread. The pool (pool.c) installs the rest. There is one lock, never held across I/O,
 * decompression or installing. Freeing stops the loop, which drains its reads, and then the pool.
 *
 * A block goes ABSENT -> READING -> QUEUED -> CLAIMED -> DONE, or from any of the middle three to
 * LOST, and from there to READING if a fault needs it. Only the loop moves a block out of ABSENT,
 * READING and LOST. While recording, a block goes from READING back to ABSENT.
 */
#ifndef HALITE_ENGINE_STATE_H
#define HALITE_ENGINE_STATE_H

#include "halite/base/util.h"
#include "halite/format/unpack.h"
#include "halite/guest/installer.h"
#include "restore-daemon/engine/engine.h"

#define POOL_MAX_THREADS 8u

enum block_state {
    BLOCK_ABSENT,
    BLOCK_READING,
    BLOCK_QUEUED,
    BLOCK_CLAIMED,
    BLOCK_DONE,
    BLOCK_LOST,
};

enum fetch_kind {
    FETCH_DEMAND, /* For a fault. */
    FETCH_HOT,    /* The traced part of the image. */
    FETCH_COLD,
};

/* One read of adjacent blocks. */
struct fetch {
    struct halite_read read;
    enum fetch_kind kind;
    uint32_t first_block, block_count;
    uint64_t offset;
    uint32_t length;
    unsigned references; /* Under the lock: one for each block that points here, and each user. */

    /* The loop's. */
    uint64_t started_us;
    uint64_t failing_since_us, retry_at_us;
    struct fetch *next_retry;

    uint8_t bytes[];
};

enum queue_id {
    QUEUE_FOREGROUND,
    QUEUE_BACKGROUND,
    QUEUE_COUNT
};

struct slot {
    struct fetch *fetch;     /* While QUEUED or CLAIMED. */
    uint32_t previous, next; /* While QUEUED. */
    uint8_t queue;
    uint8_t state;
    bool was_read, was_demanded;
};

struct queue {
    uint32_t head, tail; /* Blocks, or HALITE_NO_BLOCK. */
    pthread_cond_t has_work;
};

/* A fault that has not been answered. */
struct waiter {
    uint32_t page;
    uint32_t thread_id;
    uint32_t block; /* HALITE_NO_BLOCK until the page map has been read. */
    uint64_t since_us;
    bool counted;
    bool fetched; /* A read was under way while it waited. */
};

struct halite_engine {
    /* Constant once the threads start. */
    struct halite_engine_job job;
    struct halite_engine_options options;
    const struct halite_machine *machine;
    const struct halite_image_info *info;
    struct halite_installer installer;
    int event_fd; /* To the owner. */
    int wake_fd;  /* To the loop. */

    /* The owner's. */
    pthread_t loop, pool[2 * POOL_MAX_THREADS];
    bool has_loop;
    unsigned pool_count;

    /* Requests to the loop; they publish nothing. */
    atomic_bool hurried, stop_recording, stopping;

    /* The loop's. */
    struct halite_unpacker *unpacker;
    struct halite_shelf *shelf; /* While recording. */
    struct waiter *waiters;
    size_t waiter_count, waiter_capacity;
    unsigned in_flight[FETCH_COLD + 1]; /* By kind, with those that wait for a retry. */
    unsigned submitted;
    struct fetch *retries;
    uint32_t next_hot, next_cold;
    uint64_t started_us, last_cold_us;
    uint64_t own_urgent_us, others_urgent_us;
    uint64_t demand_latency_us; /* A moving average. */

    /* Under the lock. */
    pthread_mutex_t lock;
    struct slot *slots;
    struct queue queues[QUEUE_COUNT];
    uint64_t buffered_bytes;
    bool pool_stopping;
    struct halite_engine_status status;
    struct halite_trace touches;
};

/* engine.c */
void halite_engine_abort(struct halite_engine *engine, const struct halite_error *cause);
/* Moves a block to DONE, or with a cause to LOST. */
void halite_engine_settle_locked(struct halite_engine *engine, uint32_t block,
                                 const struct halite_error *cause);

/* faults.c, for the loop. Failure is fatal. */
bool halite_faults_take(struct halite_engine *engine, struct halite_error *err);
bool halite_faults_advance(struct halite_engine *engine, struct halite_error *err);
/* While recording: shelves the blocks of a fetch that faults wait for. */
bool halite_faults_shelve(struct halite_engine *engine, const struct fetch *fetch,
                          struct halite_error *err);

/* fetch.c, for the loop except where noted. */
/* Returns whether the read could start now. */
bool halite_fetch_demand(struct halite_engine *engine, uint32_t block);
/* Starts what is due. Returns whether something waits for time to pass. */
bool halite_fetch_advance(struct halite_engine *engine);
bool halite_fetch_reap(struct halite_engine *engine, struct halite_error *err);
void halite_fetch_drain(struct halite_engine *engine);
/* For any thread. */
const uint8_t *halite_fetch_record(const struct halite_engine *engine, const struct fetch *fetch,
                                   uint32_t block);
void halite_fetch_release_locked(struct halite_engine *engine, struct fetch *fetch);

/* pool.c */
bool halite_pool_start(struct halite_engine *engine, struct halite_error *err);
void halite_pool_stop(struct halite_engine *engine);
void halite_pool_add_locked(struct halite_engine *engine, uint32_t block, enum queue_id id,
                            bool first);
void halite_pool_claim_locked(struct halite_engine *engine, uint32_t block);
/* Keeps a starved background moving. Returns whether it has work left. */
bool halite_pool_promote(struct halite_engine *engine);

#endif
