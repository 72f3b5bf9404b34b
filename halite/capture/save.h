/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A save of RAM in this process, on threads of its own: lazy, while the guest runs on; of a
 * stopped guest; or only a trace.
 */
#ifndef HALITE_SAVE_H
#define HALITE_SAVE_H

#include "halite/base/io.h"
#include "halite/base/output.h"
#include "halite/capture/freeze.h"
#include "halite/host/collapse.h"
#include "halite/write/pack.h"

/* The files of a save that the next may be compared with. */
struct halite_increment {
    /* Holds the parent's hashes, or else nothing is borrowed. At the end it gets this image's. */
    int hashes_fd;
    int parent_fd; /* The image starts at its position, and only its index is read. Or -1. */
};

/* Everything is borrowed until the save is freed. */
struct halite_save_request {
    struct halite_ram ram;
    int uffd; /* -1 to read RAM in place, which nothing may then write to. */
    /* Optional: the restore of this RAM, whose fd is then used. It is resumed whatever happens. */
    const struct halite_suspended_restore *restore;
    bool guest_stopped; /* Throughout; so nothing is traced, and RAM is given back last. */
    int fd;             /* Synced at the end. -1 to trace without saving. */
    struct halite_output *output;    /* Optional: what `fd` belongs to. Committed at the end. */
    struct halite_pack_options pack; /* Of its parent and hashes, only a template may be given. */
    const struct halite_increment *increment; /* Optional. */
    const struct halite_trace *known_order;   /* Optional. Aged by what this save traces. */
    struct halite_cpu_threads cpu_threads;
    uint32_t trace_ms;
    bool throttle; /* The walk through untouched memory yields to faults. */

    /* Optional, for RAM that is read in place: as in struct halite_memory. */
    bool (*confirm)(void *opaque, struct halite_error *err);
    /* Optional. Called from the save's thread once halite_save_wait() would not wait. */
    void (*done)(void *opaque);
    void *opaque;
};

struct halite_save_stats {
    struct halite_pack_stats pack;
    struct halite_fault_stats faults;
    bool tracing;
};

/* Captures the instant; the guest must be stopped. On failure RAM is as it was. */
struct halite_save;
struct halite_save *halite_save_start(const struct halite_save_request *request,
                                      struct halite_error *err);

/* Whatever the outcome, RAM is as it was before. On success, gives the aged order. */
bool halite_save_wait(struct halite_save *save, struct halite_trace *order,
                      struct halite_error *err);

/* After waiting: what halite_collapse_add() should spare, or NULL. The caller frees it. */
uint64_t *halite_save_sparse_chunks(const struct halite_save *save);

/* Cancels and waits if need be. */
void halite_save_free(struct halite_save *save);
DEFINE_AUTO(halite_save)

/* The rest are for any thread. */
void halite_save_guest_runs(struct halite_save *save);
/* Closes the trace window and stops yielding to faults. */
void halite_save_hurry(struct halite_save *save);
void halite_save_cancel(struct halite_save *save);
bool halite_save_is_over(struct halite_save *save);
struct halite_save_stats halite_save_stats(struct halite_save *save);

#endif
