/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The restore engine: fills regions of a userfaultfd from an image, faults first. halited's
 * workers and QEMU run the same one.
 *
 * It never replaces a page that is present. So a second engine can take over from a first at any
 * moment, knowing nothing of it, provided that no page is discarded meanwhile.
 */
#ifndef HALITE_ENGINE_H
#define HALITE_ENGINE_H

#include <stdatomic.h>

#include "halite/host/uffd.h"
#include "halite/read/reader.h"
#include "halite/read/source.h"
#include "restore-daemon/common/stats.h"

/*
 * What engines that read from one disk tell each other, so that one guest's fill yields to another
 * guest's faults. Both are times by halite_now_us(). They publish nothing, and are not trusted.
 */
struct halite_disk_share {
    _Atomic uint64_t urgent_us; /* When an engine last waited for faulted or traced blocks. */
    _Atomic uint64_t cold_us;   /* When one last read cold blocks while yielding to another. */
};

struct halite_engine_options {
    bool fill;       /* Read what no fault asks for. Hurrying turns it on. */
    bool readahead;  /* Read a faulting block's neighbours where requests are dear. */
    bool throttle;   /* Fill yields to faults. */
    bool head_start; /* With throttle, untraced memory is left alone for the first moments. */
    bool record;     /* Begin by installing only what the guest touches, to learn its order. */
    uint32_t retry_ms;
    /* Optional: lowers the calling thread's priority. Cold memory is then filled at that one. */
    void (*demote)(void);
    struct halite_disk_share *share; /* Optional. */
};

/* Everything is borrowed until the engine is freed. */
struct halite_engine_job {
    struct halite_reader *reader;
    struct halite_source *source;
    int uffd;
    const uint64_t *addresses; /* Of each RAM block of the image; registered, and empty at first. */
};

enum halite_engine_state {
    HALITE_ENGINE_RUNNING,
    HALITE_ENGINE_DONE,    /* Every stored page is in place. Unregister, and the rest are zero. */
    HALITE_ENGINE_DAMAGED, /* A block is lost. The engine goes on, and tries it again on a fault. */
    HALITE_ENGINE_FATAL,   /* A fault cannot be answered. The guest must not run on. */
};

struct halite_engine_status {
    enum halite_engine_state state;
    bool recording;
    struct halite_engine_stats stats;
    struct halite_error error; /* If damaged or fatal. */
};

struct halite_engine;
/* No other thread may read through the reader during this call. */
struct halite_engine *halite_engine_start(const struct halite_engine_job *job,
                                          const struct halite_engine_options *options,
                                          struct halite_error *err);
/* Stops it wherever it is, and waits for reads in flight. */
void halite_engine_free(struct halite_engine *engine);

/* The rest are for any thread. */

/* An eventfd that is signalled when the state changes. The caller clears it. */
int halite_engine_event_fd(const struct halite_engine *engine);

/*
 * If `touches` is not NULL, swaps in the pages that faulted since the last call, with thread ids
 * in place of vCPUs. When the status says that recording is over, they are the last of it.
 */
void halite_engine_status(struct halite_engine *engine, struct halite_engine_status *status,
                          struct halite_trace *touches);

void halite_engine_stop_recording(struct halite_engine *engine);

/* Brings in the rest at full speed. */
void halite_engine_hurry(struct halite_engine *engine);

#endif
