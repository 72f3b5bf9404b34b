/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The process that feeds a guest its memory from a bucket, so that QEMU needs no network, no
 * credentials and no key. It outlives the command that starts it, and ends with the restore.
 */
#ifndef HALITE_OPS_TRANSFER_FETCHER_H
#define HALITE_OPS_TRANSFER_FETCHER_H

#include "halite/ops/transfer/location.h"

/*
 * Keeps sweeps from a checkpoint's memory. Returns NULL where that is not allowed, since many hosts
 * may only read.
 */
struct halite_lock *fetcher_lease(struct location *location,
                                  const struct halite_manifest *manifest);

/*
 * It starts to fill the cache at once. Until the fd that is returned is closed, it waits for a QEMU
 * that has this image, index-only, and whose id libvirt keeps in `pid_file`. Returns -1 on failure.
 */
int fetcher_start(const struct location *location, const struct halite_manifest *manifest,
                  const char *pid_file, struct halite_error *err);

/* That process. */
bool fetcher_run(const char *url, const char *pid_file, struct halite_error *err);

#endif
