/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The job of fetching one disk while guests run on it. It is a fetch job whose manifest has only
 * that disk and whose path is the stub. Unlike that of memory, it has to outlast a reboot.
 */
#ifndef HALITE_OPS_TRANSFER_DISK_JOB_H
#define HALITE_OPS_TRANSFER_DISK_JOB_H

#include "halite/ops/transfer/fetch-job.h"

#define DISK_JOB_SUFFIX ".disk"

char *disk_job_directory(const char *root);

/*
 * Makes the stub and its base, and returns once a worker has shown that it can fetch the disk. If
 * it fails, nothing is left. Unless it `needs_hold`, a remote that cannot be written only gets a
 * note.
 */
bool disk_job_start(const char *root, struct location *location,
                    const struct halite_manifest *manifest, const struct halite_part *part,
                    const char *stub, bool needs_hold, struct halite_error *err);

/*
 * Has a stub's disk fetched from this location, with the present credentials, from now on; unless
 * it is arriving well from another. If it `needs_hold`, it moves only to where it has one.
 */
bool disk_job_renew(const char *root, struct location *location,
                    const struct halite_manifest *manifest, const struct halite_part *part,
                    const char *stub, bool needs_hold, struct halite_error *err);
/* That for each job that is failing, and whose disk the location has, even if only by its hold. */
void disk_jobs_rescue(const char *root, struct location *location);

/* Fails if a job of this catalogue relies on the hold of that name. */
bool disk_jobs_check_hold_is_idle(const char *root, const struct location *location,
                                  const char *hold, struct halite_error *err);

/* Whether its stub has become an ordinary layer. */
bool disk_job_is_finished(const struct fetch_job *job);

/* Appends what halite-status(1) says of each disk that is being fetched; of all, without `stubs`.
 */
void disk_jobs_describe(const char *root, GHashTable *stubs, json_object *list);

/* What has yet to arrive, at most, in the file system of that directory. */
uint64_t disk_jobs_missing_bytes(const char *root, const char *directory);

/* A file in memory with such a job, for a disk that is only to be read; or -1. */
int disk_job_in_memory(const struct location *location, const struct halite_manifest *whole,
                       const struct halite_part *part, struct halite_error *err);

/*
 * Runs nbdkit, which may be NULL if there is none, with our plugin. Returns its id, or 0. For a job
 * in memory, `base_fd` is -1 and the service's directory NULL.
 */
pid_t disk_job_start_nbdkit(const char *nbdkit, int listener, int job_fd, int base_fd,
                            const char *service_directory, struct halite_error *err);

#endif
