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

/* The URL, the path, the manifest, the key, the directory, the variables and the lease. */
#define TYPE "(ayayayayayaayt)"
#define FORMAT "(^ay^ay^ay^ay^ay^aayt)"

GVariant *fetch_job_encode(const struct location *location, const struct halite_manifest *manifest,
                           const char *path, bool takes_lease)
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
    return g_variant_ref_sink(g_variant_new(FORMAT, url, path, text, key ?: "", directory,
                                            variables->pdata,
                                            (guint64)(takes_lease ? halite_lease_new_id() : 0)));
}

int fetch_job_write(int directory, const char *name, GVariant *job, struct halite_error *err)
{
    AUTO(halite_output) *output = halite_output_open_at(directory, name, err);
    AUTO_CLOSE int fd = output ? fcntl(halite_output_fd(output), F_DUPFD_CLOEXEC, 0) : -1;

    if (output && (fd < 0 || flock(fd, LOCK_EX) < 0)) {
        return halite_fail_errno_fd(err, errno, "cannot lock the job for 'halite serve'");
    }
    return output && halite_write_all(fd, g_variant_get_data(job), g_variant_get_size(job), err) &&
                   halite_output_commit(output, err)
               ? take_fd(&fd)
               : -1;
}

void fetch_jobs_remove_abandoned(const char *directory)
{
    g_autoptr(GDir) names = g_dir_open(directory, 0, NULL);

    for (const char *name; names && (name = g_dir_read_name(names));) {
        g_autofree char *path = g_build_filename(directory, name, NULL);
        AUTO_CLOSE int fd = g_str_has_prefix(name, ".halite-")
                                ? open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)
                                : -1;

        if (fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) == 0) {
            unlink(path);
        }
    }
}

/* One to a line. They are escaped, since a remote has a say in a domain's name. */
static char *encode_clients(const GPtrArray *clients)
{
    GString *text = g_string_new(NULL);

    FOR_EACH (const char, client, clients) {
        g_autofree char *line = g_strescape(client, NULL);

        g_string_append_printf(text, "%s%s", text->len ? "\n" : "", line);
    }
    return g_string_free(text, false);
}

GPtrArray *fetch_job_clients(const struct fetch_job *job)
{
    g_auto(GStrv) lines = g_strsplit(job->path, "\n", -1);
    GPtrArray *clients = g_ptr_array_new_with_free_func(g_free);

    for (char **line = lines; *line; line++) {
        g_ptr_array_add(clients, g_strcompress(*line));
    }
    return clients;
}

int fetch_job_submit(const char *root, const struct location *location,
                     const struct halite_manifest *manifest, const GPtrArray *clients,
                     bool takes_lease, struct halite_error *err)
{
    g_autofree char *lines = encode_clients(clients);
    g_autofree char *uuid = g_uuid_string_random(),
                    *name = g_strconcat(uuid, FETCH_JOB_SUFFIX, NULL);
    g_autoptr(GVariant) job = fetch_job_encode(location, manifest, lines, takes_lease);
    AUTO_CLOSE int directory = service_open_directory(root, err);
    struct statfs system;

    if (directory >= 0 && (fstatfs(directory, &system) < 0 || system.f_type != TMPFS_MAGIC)) {
        return halite_fail_fd(
            err, HALITE_UNSUPPORTED,
            "/run is not a tmpfs, so the credentials for the bucket cannot be kept there");
    }
    AUTO_CLOSE int fd = directory < 0 ? -1 : fetch_job_write(directory, name, job, err);

    if (fd >= 0 && !service_call(root, true, err)) {
        unlinkat(directory, name, 0);
        return -1;
    }
    return take_fd(&fd);
}

bool fetch_job_read(const char *path, struct fetch_job *job, struct halite_error *err)
{
    g_autofree char *bytes = NULL, *text = NULL, *key = NULL;
    gsize length;

    if (!g_file_get_contents(path, &bytes, &length, NULL)) {
        return halite_fail_errno(err, errno, "cannot read %s", path);
    }
    g_autoptr(GVariant) fields = g_variant_ref_sink(
        g_variant_new_from_data(G_VARIANT_TYPE(TYPE), bytes, length, false, NULL, NULL));

    g_variant_get(fields, FORMAT, &job->url, &job->path, &text, &key, &job->directory,
                  &job->variables, &job->lease_id);
    job->has_key = halite_hash_parse(key, job->key.bytes);
    return ((job->manifest = halite_manifest_decode(text, err)) && job->manifest->parts->len) ||
           halite_fail(err, HALITE_CORRUPT, "%s is damaged", path);
}

void fetch_job_clear(struct fetch_job *job)
{
    g_free(job->url);
    g_free(job->path);
    g_free(job->directory);
    g_strfreev(job->variables);
    halite_manifest_free(job->manifest);
    explicit_bzero(job, sizeof(*job));
}

bool fetch_job_enter(const char *path, struct fetch_job *job, struct halite_error *err)
{
    if ((job->fd = open(path, O_RDONLY | O_CLOEXEC)) < 0) {
        return halite_fail_errno(err, errno, "cannot read %s", path);
    }
    /* It may be replaced at any time. The lock comes last: closing any fd of a file ends that. */
    g_autofree char *opened = g_strdup_printf("/proc/self/fd/%d", job->fd);

    if (!fetch_job_read(opened, job, err)) {
        if (err->code == HALITE_CORRUPT) {
            unlink(path);
            halite_error_set(
                err, HALITE_CORRUPT,
                "%s was damaged, and has been removed; use 'halite recover' if a guest "
                "waits for its memory, and 'halite pull' if for its disk",
                path);
        }
        return false;
    }
    if (fcntl(job->fd, F_SETLK, &(struct flock){ .l_type = F_RDLCK }) < 0) {
        return halite_fail_errno(err, errno, "cannot lock %s", path);
    }
    clearenv();
    for (char **variable = job->variables; *variable; variable++) {
        putenv(*variable);
    }
    G_GNUC_UNUSED int ignored = chdir(job->directory); /* Only relative paths need it. */

    return true;
}

struct location *fetch_job_open_location(const struct fetch_job *job, struct halite_error *err)
{
    return location_open_with_key(job->url, job->has_key ? &job->key : NULL, false, err);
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
