/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Regains huge pages for RAM that was filled page by page, and memory for RAM that is to be
 * preallocated. What is still owed is kept by 2 MiB, so that the work can be stopped and taken up.
 */
#ifndef HALITE_COLLAPSE_H
#define HALITE_COLLAPSE_H

#include "halite/guest/trace.h"
#include "halite/host/ram.h"

/*
 * Borrows `ram`, and starts with what `earlier` still owes to the RAM blocks that both have.
 * `earlier` is optional, and may be running.
 */
struct halite_collapse;
struct halite_collapse *halite_collapse_new(const struct halite_ram *ram,
                                            const struct halite_collapse *earlier,
                                            struct halite_error *err);
void halite_collapse_free(struct halite_collapse *collapse);
DEFINE_AUTO(halite_collapse)

/* Owes huge pages to all anonymous RAM. `spared` is optional, with a bit for each 2 MiB to omit. */
void halite_collapse_add(struct halite_collapse *collapse, const uint64_t *spared);
/* Owes every page to the preallocated RAM blocks that a restore empties. */
void halite_collapse_add_preallocation(struct halite_collapse *collapse);

/*
 * Returns once nothing is owed or it is stopped. Fails if it could not preallocate. It changes no
 * byte of RAM, and does nothing that khugepaged or a vCPU could not: so RAM may be registered with
 * a userfaultfd and set aside as soon as it is told to stop, without waiting for it. Huge
 * pages are made in time that the vCPUs, and others, leave idle.
 */
bool halite_collapse_run(struct halite_collapse *collapse, struct halite_cpu_threads vcpus,
                         struct halite_error *err);

/* For any thread. */
void halite_collapse_stop(struct halite_collapse *collapse);

#endif
