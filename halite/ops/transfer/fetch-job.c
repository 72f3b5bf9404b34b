/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The command holds the file's flock. The worker holds a POSIX lock, whose owner can be asked for.
 */
#include "halite/ops/transfer/fetch-job.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/vfs.h>

#include "halite/base/io.h"
#include "halite/base/output.h"
#include "halite/job/service-socket.h"
#include "halite/remote/storage/remote.h"

/* The URL, the pid file, the manifest, the key, the directory, the variables and the lease. */
#define TYPE "(ayayayayayaayt)"
#define FORMAT "(^ay^ay^ay^ay^ay^aayt)"

static GVariant *encode(const struct location *location, const struct halite_manifest *manifest,
                        const char *pid_file, bool takes_lease)
{
    const char *url = location->plain->url;
    g_autofree char *text = halite_manifest_encode(manifest), *directory = g_get_current_dir();
    g_autofree char *key = location->key ? halite_hash_format(location->key->bytes) : NULL;
    g_autoptr(GPtrArray) variables = g_ptr_array_new();

    for (char **variable = environ; *variable; variable++) {
        if (halite_remote_needs_variable(url, *variable) ||
            g_str_has_prefix(*variable, "HALITE_CACHE_")) {
            g_ptr_array_add(variables, *variable);
        }
    }
    g_ptr_array_add(variables, NULL);
    return g_variant_ref_sink(g_variant_new(FORMAT, url, pid_file, text, key ?: "", directory,
                                            variables->pdata,
                                            (guint64)(takes_lease ? halite_lease_new_id() : 0)));
}

int fetch_job_submit(const char *root, const struct location *location,
                     const struct halite_manifest *manifest, const char *pid_file, bool takes_lease,
                     struct halite_error *err)
{
    g_autofree char *uuid = g_uuid_string_random(),
                    *name = g_strconcat(uuid, FETCH_JOB_SUFFIX, NULL);
    g_autoptr(GVariant) job = encode(location, manifest, pid_file, takes_lease);
    AUTO_CLOSE int directory = service_open_directory(root, err);
    struct statfs system;

    if (directory >= 0 && (fstatfs(directory, &system) < 0 || system.f_type != TMPFS_MAGIC)) {
        return halite_fail_fd(
            err, HALITE_UNSUPPORTED,
            "/run is not a tmpfs, so the credentials for the bucket cannot be kept there");
    }
    AUTO(halite_output) *output =
        directory < 0 ? NULL : halite_output_open_at(directory, name, err);
    AUTO_CLOSE int fd = output ? fcntl(halite_output_fd(output), F_DUPFD_CLOEXEC, 0) : -1;

    if (output && (fd < 0 || flock(fd, LOCK_EX) < 0)) {
        halite_error_set_errno(err, errno, "cannot lock the job for 'halite serve'");
    } else if (output &&
               halite_write_all(fd, g_variant_get_data(job), g_variant_get_size(job), err) &&
               halite_output_commit(output, err)) {
        if (service_call(root, true, err)) {
            return take_fd(&fd);
        }
        unlinkat(directory, name, 0);
    }
    return -1;
}

bool fetch_job_enter(const char *path, struct fetch_job *job, struct halite_error *err)
{
    g_autofree char *bytes = NULL, *text = NULL, *key = NULL, *directory = NULL;
    g_auto(GStrv) variables = NULL;
    gsize length;

    /* In this order, since closing any fd of a file ends its POSIX lock. */
    if (!g_file_get_contents(path, &bytes, &length, NULL) ||
        (job->fd = open(path, O_RDONLY | O_CLOEXEC)) < 0 ||
        fcntl(job->fd, F_SETLK, &(struct flock){ .l_type = F_RDLCK }) < 0) {
        return halite_fail_errno(err, errno, "cannot read %s", path);
    }
    g_autoptr(GVariant) fields = g_variant_ref_sink(
        g_variant_new_from_data(G_VARIANT_TYPE(TYPE), bytes, length, false, NULL, NULL));

    g_variant_get(fields, FORMAT, &job->url, &job->pid_file, &text, &key, &directory, &variables,
                  &job->lease_id);
    job->has_key = halite_hash_parse(key, job->key.bytes);
    clearenv();
    for (char **variable = variables; *variable; variable++) {
        putenv(g_strdup(*variable));
    }
    G_GNUC_UNUSED int ignored = chdir(directory); /* Only relative paths need it. */

    if ((job->manifest = halite_manifest_decode(text, err)) &&
        halite_manifest_find(job->manifest, HALITE_PART_MEMORY, NULL)) {
        return true;
    }
    unlink(path);
    return halite_fail(err, HALITE_CORRUPT,
                       "%s was damaged, and has been removed; use 'halite recover' if a guest "
                       "waits for its memory",
                       path);
}

bool fetch_job_is_held(const struct fetch_job *job)
{
    return flock(job->fd, LOCK_SH | LOCK_NB) < 0;
}

pid_t fetch_job_find_worker(const char *path)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct flock lock = { .l_type = F_WRLCK };

    if (fd < 0 && errno == ENOENT) {
        return -1;
    }
    return fcntl(fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK ? lock.l_pid : 0;
}
