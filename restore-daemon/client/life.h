/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The life of a restore, as a state machine that one thread runs:
 *
 *      +------------------- has left -------> HANDOVER ---+
 *      |                                                  v
 *   WORKER --fails, or a copy is offered--> TAKEOVER --> ENGINE --> DETACH --> OVER
 *      |                                        |           |          ^
 *      |                                        +-> FATAL <-+          |
 *      +------------------------- is done -----------------------------+
 *
 * Without a worker it starts at ENGINE. An engine that has read all, but keeps some of it packed,
 * goes through RELEASE and PACKED to DETACH or FATAL. A clone starts at SHARE, which leads to
 * DETACH, or through ORPHAN to ENGINE. Freeing it ends any state. The thread alone touches the
 * fields that are not constant; others see its shared status, and ask for things through flags.
 */
#ifndef HALITE_RESTORE_LIFE_H
#define HALITE_RESTORE_LIFE_H

#include "halite/base/window.h"
#include "restore-daemon/client/image-lock.h"
#include "restore-daemon/client/learning.h"
#include "restore-daemon/client/options.h"
#include "restore-daemon/client/shared-status.h"
#include "restore-daemon/client/template-client.h"
#include "restore-daemon/client/worker-client.h"

/* The rest is for restore.c alone. */

enum state {
    WORKER,   /* A worker of halited fills RAM. */
    HANDOVER, /* That has placed the traced blocks, and left the rest to be moved in from here. */
    TAKEOVER, /* It has been given up on. */
    SHARE,    /* halited fills a template, which RAM is a mapping of. */
    ORPHAN,   /* That has been given up on. */
    ENGINE,   /* An engine in this process fills RAM. It waits out what the worker would not. */
    RELEASE,  /* That has read all of the image. */
    PACKED,   /* It fills RAM from what it holds in memory. */
    DETACH,   /* All is in place. */
    FATAL,    /* The guest waits for a page that it can never have. */
    OVER,
};

struct halite_restore {
    /* Constant once started. */
    struct halite_restore_options options;
    struct halite_reader *reader;
    struct halite_uffd_ram ram;
    struct halite_ram claimed;                      /* The same, until its files are let go. */
    struct halite_template_client *template_client; /* Or NULL. */
    int wake_fd;

    /* The owner's. */
    pthread_t thread;
    bool has_thread, owns_template_client;

    /* The thread's while it runs. */
    enum state state;
    struct halite_error cause; /* Of TAKEOVER or FATAL. */
    struct halite_image_lock *image_lock;
    struct halite_source *source;
    struct halite_source *copy; /* While the engine reads another copy instead. */
    int control_fd, stray_pidfd, uffd_holder_fd;
    struct halite_client *client;
    struct halite_worker_client worker;
    struct halite_engine *engine;
    uint64_t pulse, pulse_us;   /* Its latest, and when that was first seen. */
    uint64_t claim_deadline_us; /* While another process waits to open a file of RAM. */
    uint64_t released_us;
    struct halite_trace touches;
    struct halite_learning learning;
    bool trace_is_due; /* For the trace file. */
    struct halite_shared_status shared_status;

    /* Requests to the thread; they publish nothing. */
    struct halite_window window;
    atomic_bool hurried;      /* The image is to be let go soon. */
    atomic_bool wanted_whole; /* So is RAM. */
    atomic_bool stopping;

    /* Under discard_lock. */
    pthread_mutex_t discard_lock;
    struct halite_engine *packed_engine; /* In the state PACKED. */
    uint64_t *discarded_frames;          /* A bitmap, if anything can be packed. */
};

/* An index-only image's blocks come from a fetcher, which only an engine in this process can read.
 */
bool halite_life_await_feed(struct halite_restore *restore, struct halite_error *err);

/* Once RAM is empty and registered: enters the first state, and starts the thread. */
bool halite_life_begin(struct halite_restore *restore, struct halite_error *err);

/* Waits for the thread, if there is one. Its fields are then the caller's. */
void halite_life_join(struct halite_restore *restore);

/* Ends any state, even before the first, and lets go of RAM and the image. */
void halite_life_end(struct halite_restore *restore);

#endif
