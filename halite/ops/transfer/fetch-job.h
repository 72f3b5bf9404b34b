/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * All that the service needs to fetch the memory of one checkpoint. It holds the key and the
 * credentials, so its file is in the service's runtime directory, and only if that is in memory. It
 * has its own copy of the manifest, so a checkpoint that is replaced meanwhile is not mixed up with
 * this one.
 */
#ifndef HALITE_OPS_TRANSFER_FETCH_JOB_H
#define HALITE_OPS_TRANSFER_FETCH_JOB_H

#include "halite/ops/transfer/location.h"

/* A job may outlast an upgrade, so another layout gets another suffix. */
#define FETCH_JOB_SUFFIX ".fetch"

struct fetch_job {
    char *url;
    char *path; /* For a disk, of its stub. For memory, see fetch_job_clients(). */
    char *directory, **variables;
    struct halite_manifest *manifest;
    struct halite_key key;
    bool has_key;
    uint64_t lease_id; /* 0 where this host may only read. */
    int fd;            /* Of its file, read-only. */
};

GVariant *fetch_job_encode(const struct location *location, const struct halite_manifest *manifest,
                           const char *path, bool takes_lease);
/* Returns an fd that has its flock, or -1. */
int fetch_job_write(int directory, const char *name, GVariant *job, struct halite_error *err);
/* Removes what a writer that was killed has left under a temporary name, with its credentials. */
void fetch_jobs_remove_abandoned(const char *directory);
/* Fills in a job of zeros, but for its fd. */
bool fetch_job_read(const char *path, struct fetch_job *job, struct halite_error *err);
void fetch_job_clear(struct fetch_job *job);

/*
 * Returns an fd, or -1. Until that is closed, the job waits for QEMUs that restore its image. Each
 * of the `clients` is the absolute path of a file in which libvirt keeps a QEMU's id, or else the
 * name by which their template takes fetchers (source-fetchers.h).
 */
int fetch_job_submit(const char *root, const struct location *location,
                     const struct halite_manifest *manifest, const GPtrArray *clients,
                     bool takes_lease, struct halite_error *err);
GPtrArray *fetch_job_clients(const struct fetch_job *job);

/* For its worker, which gets the command's settings and working directory, and never frees it. */
bool fetch_job_enter(const char *path, struct fetch_job *job, struct halite_error *err);
struct location *fetch_job_open_location(const struct fetch_job *job, struct halite_error *err);
/* Whether the command still has its fd. */
bool fetch_job_is_held(const struct fetch_job *job);
/* The process that has entered it, or 0; or -1 if the job has gone. */
pid_t fetch_job_find_worker(const char *path);

#endif
