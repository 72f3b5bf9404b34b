/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A lazy restore into RAM of this process, seen through to its end. The engine runs in a worker of
 * halited if there is one, and here if there is none, the worker fails in any way, or the rest is
 * to be moved in as huge pages.
 */
#ifndef HALITE_RESTORE_H
#define HALITE_RESTORE_H

#include "halite/host/ram.h"
#include "halite/write/packed-memory.h"
#include "restore-daemon/client/options.h"
#include "restore-daemon/client/shared-status.h"
#include "restore-daemon/client/template-client.h"

/*
 * Opens the image at `base` in `fd`, which is not kept, and gets what a lazy restore takes.
 * It waits for storage and for halited. On failure, *try_eager says whether the fault is the host's
 * rather than the image's.
 */
struct halite_restore;
struct halite_restore *halite_restore_new(int fd, uint64_t base,
                                          const struct halite_restore_options *options,
                                          bool *try_eager, struct halite_error *err);

/* It can read from the image until the restore starts. */
struct halite_reader *halite_restore_reader(const struct halite_restore *restore);

/*
 * Empties RAM and starts to fill it. The mappings, one for each RAM block of the image and each
 * anonymous or a file in memory, and the thread ids are borrowed. From here until it is packed or
 * done, no page of them may be discarded, and no other mapping used but a fault relay's
 * (fault-relay.h).
 */
bool halite_restore_start(struct halite_restore *restore, const struct halite_mapping *mappings,
                          struct halite_cpu_threads cpu_threads, struct halite_error *err);

/*
 * Once it has started: what has mapped a template over RAM, or NULL. The caller takes it, and frees
 * it no sooner than the restore.
 */
struct halite_template_client *halite_restore_take_template_client(struct halite_restore *restore);

/* Once it is done, or prepared for a save: the order for the next save. */
bool halite_restore_order(struct halite_restore *restore, struct halite_trace *order,
                          struct halite_error *err);

/*
 * Once it is done: a pidfd of a worker that was given up on, or -1. The caller takes it. That
 * worker's userfaultfd can write into ranges that are registered to another, so until it has gone,
 * RAM must be neither registered again nor discarded.
 */
int halite_restore_take_old_worker(struct halite_restore *restore);

/* Once it is done: NULL, or a bit for each 2 MiB in which it has discarded pages. */
const uint64_t *halite_restore_discarded_frames(const struct halite_restore *restore);

/* If it is not done, RAM is left with holes, and the guest must never run. */
void halite_restore_free(struct halite_restore *restore);
DEFINE_AUTO(halite_restore)

/* The rest are for any thread. */
void halite_restore_guest_can_run(struct halite_restore *restore);
/* `is_busy` if it was saved in the midst of work, rather than waiting for some. */
void halite_restore_guest_runs(struct halite_restore *restore, bool is_busy);
void halite_restore_status(struct halite_restore *restore, struct halite_restore_status *status);

/* Has it done as soon as can be, with nothing left packed. */
void halite_restore_hurry(struct halite_restore *restore);

/*
 * Has it read the rest of the image as soon as can be, and unpack only what a save cannot copy.
 * Returns 1 once it is packed and has done so, -1 if the host has no room for that, and else 0.
 */
int halite_restore_expect_save(struct halite_restore *restore, struct halite_error *err);
void halite_restore_forget_save(struct halite_restore *restore);

/* Whether its blocks could go as they are into an image of that RAM, made with that codec. */
bool halite_restore_suits_save(const struct halite_restore *restore, const struct halite_ram *ram,
                               enum halite_codec codec);

/* Lets a save take its place. NULL if nothing is packed, or it is about to be done. */
const struct halite_suspended_restore *halite_restore_suspend(struct halite_restore *restore);

/* Whether it is packed, and a save is near or has taken its place. */
bool halite_restore_is_being_saved(struct halite_restore *restore);

/*
 * While it is packed, every discard has to come through here. Frees whole pages of one mapping and
 * makes them zero; or returns false, and then the caller is free to.
 */
bool halite_restore_discard(struct halite_restore *restore, uint8_t *host, size_t bytes);

#endif
