/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A back end is one way to fill a guest's RAM. life.c chooses one from its table and drives it. One
 * that cannot go on puts another in its place, in the end always the engine in this process
 * (backend-local.c). This header is private to the folder.
 */
#ifndef HALITE_BACKEND_H
#define HALITE_BACKEND_H

#include "halite/base/window.h"
#include "restore-daemon/client/image-lock.h"
#include "restore-daemon/client/learning.h"
#include "restore-daemon/client/options.h"
#include "restore-daemon/client/shared-status.h"

enum halite_fill {
    HALITE_FILL_RUNNING,
    HALITE_FILL_PACKED, /* The image is needed no more: what RAM lacks is in this process. */
    HALITE_FILL_DONE,
    HALITE_FILL_FATAL, /* The guest waits for a page that it can never have. */
};

struct halite_restore;

/* The first four run once, in this order, before the restore has a thread. */
struct halite_backend {
    bool (*suits)(const struct halite_restore *restore); /* NULL if it suits any. */
    /* Optional: gets what it needs beside the image, in `fd`. It may narrow the options. */
    bool (*open)(struct halite_restore *restore, int fd, struct halite_error *err);
    /* Optional: its own way to register RAM with the userfaultfd, and empty it. */
    bool (*register_ram)(struct halite_restore *restore, struct halite_error *err);
    bool (*start)(struct halite_restore *restore, struct halite_error *err);

    /* Waits for a moment, passes on requests, and reports. `err` goes with FATAL. */
    enum halite_fill (*poll)(struct halite_restore *restore, struct halite_error *err);
    /* Stops wherever it is, even before `start`, and frees `backend_data`. It may run twice. */
    void (*stop)(struct halite_restore *restore);
};

extern const struct halite_backend halite_backend_fetched, halite_backend_template,
    halite_backend_worker, halite_backend_local;

struct halite_restore {
    /* Constant once started. */
    struct halite_reader *reader;
    struct halite_uffd_ram ram;
    struct halite_ram claimed; /* The same, until its files are let go. */
    int wake_fd;

    /* The owner's. */
    pthread_t thread;
    bool has_thread;
    struct halite_template_client *template_client; /* Until the owner takes it; or NULL. */

    /* The thread's while it runs. */
    struct halite_restore_options options;
    const struct halite_backend *backend;
    void *backend_data;
    struct halite_image_lock *image_lock;
    struct halite_source *source;
    struct halite_source *copy; /* While the engine reads another copy instead. */
    struct halite_client *client;
    struct halite_disk_shares *disk_shares; /* If a worker has left them. */
    int control_fd, uffd_holder_fd;
    int old_worker_pidfd;       /* Of one that was given up on, until it has gone. */
    uint64_t claim_deadline_us; /* While another process waits to open a file of RAM. */
    struct halite_learning learning;
    bool trace_is_due; /* For the trace file. */
    bool was_offered;  /* There has been a `copy` that was not a fetcher's. */
    struct halite_shared_status shared_status;

    /* The same, for the engine in this process. */
    struct halite_engine *engine;
    uint64_t pulse, pulse_us; /* Its latest, and when that was first seen. */
    uint64_t packed_us;       /* When the image was closed. */
    struct halite_trace touches;

    /* Requests to the thread; they publish nothing. */
    struct halite_window window;
    atomic_bool hurried;      /* The image is to be let go soon. */
    atomic_bool wanted_whole; /* So is RAM. */
    atomic_bool save_is_near;
    atomic_bool stopping;

    atomic_bool has_order; /* Publishes learning.order, which then stays as it is. */

    /* Under discard_lock. */
    pthread_mutex_t discard_lock;
    struct halite_engine *packed_engine; /* While it is packed. */
    uint64_t *discarded_frames;          /* A bitmap, if anything can be packed. */
};

/* What is done for a back end without `open`. */
bool halite_backend_open_ancestors(struct halite_restore *restore, int fd,
                                   struct halite_error *err);

/*
 * Waits a few milliseconds, or for one of the fds, which may be -1. Meanwhile it answers the
 * control socket and watches for writers. Returns whether `copy` has changed.
 */
bool halite_backend_wait(struct halite_restore *restore, int fd, int other_fd);

/* Takes in a report of progress and the pages that faulted, and publishes the status. */
void halite_backend_report(struct halite_restore *restore,
                           const struct halite_engine_status *status, struct halite_trace *touches);
void halite_backend_publish(struct halite_restore *restore);

void halite_backend_warn(struct halite_restore *restore, const char *context,
                         struct halite_error cause);

static inline struct halite_source *halite_backend_source(const struct halite_restore *restore)
{
    return restore->copy ? restore->copy : restore->source;
}

/* For an index-only image: opens the control socket, and waits for a fetcher to become `copy`. */
bool halite_fetched_await(struct halite_restore *restore, struct halite_error *err);

/* The engine in this process, for the back ends that build on it or fall back on it. */
bool halite_local_start(struct halite_restore *restore, struct halite_error *err);
enum halite_fill halite_local_poll(struct halite_restore *restore, struct halite_error *err);
void halite_local_stop(struct halite_restore *restore);

/*
 * Starts it in place of a process of halited, reading faults from `uffd`. `cause` says how that
 * process failed, unless the reason is that another copy of the image was offered. Returns RUNNING,
 * or FATAL with the reason in `cause`.
 */
enum halite_fill halite_local_take_over(struct halite_restore *restore, const char *from, int uffd,
                                        struct halite_error *cause);

#endif
