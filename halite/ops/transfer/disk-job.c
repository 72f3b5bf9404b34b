/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A job is named after its stub, and so is its hold. Submitting it again replaces both. */
#include "halite/ops/transfer/disk-job.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "halite/catalogue/catalogue.h"
#include "halite/disk/layer-file.h"
#include "halite/disk/stub.h"
#include "halite/host/marks.h"
#include "halite/job/interrupt.h"
#include "halite/job/program.h"
#include "halite/job/service-socket.h"
#include "halite/remote/chunks.h"
#include "halite/remote/holds.h"

#define FOLDER "fetches"
#define PLUGIN "nbdkit-halite-plugin.so"

enum {
    POLL_MS = 2,
    START_US = 30 * G_USEC_PER_SEC
};

char *disk_job_directory(const char *root)
{
    return g_build_filename(root, FOLDER, NULL);
}

static char *path_of_job(const char *root, const char *stub)
{
    g_autofree char *uuid = uuid_of_text(stub);

    return g_strconcat(root, "/" FOLDER "/", uuid, DISK_JOB_SUFFIX, NULL);
}

static struct halite_manifest *manifest_of(const struct halite_manifest *whole,
                                           const struct halite_part *part)
{
    struct halite_manifest *manifest =
        halite_manifest_new(whole->domain, whole->uuid, whole->checkpoint);
    struct halite_part *copy = halite_manifest_add(manifest, part->kind, part->name);

    copy->object = part->object;
    copy->digest = part->digest;
    return manifest;
}

/* The worker takes no last step until the fd is closed. */
static int submit(const char *root, const struct location *location,
                  const struct halite_manifest *whole, const struct halite_part *part,
                  const char *stub, struct halite_error *err)
{
    AUTO(halite_manifest) *manifest = manifest_of(whole, part);
    g_autoptr(GVariant) job = fetch_job_encode(location, manifest, stub, false);
    g_autofree char *path = path_of_job(root, stub);
    AUTO_CLOSE int fd = halite_root_make_directory(root, FOLDER, err)
                            ? fetch_job_write(AT_FDCWD, path, job, err)
                            : -1;

    return fd >= 0 && service_call(root, true, err) ? take_fd(&fd) : -1;
}

static char *name_of_hold(const struct location *location, const struct halite_part *part,
                          const char *stub)
{
    g_autofree char *uuid = uuid_of_text(stub);

    return halite_hold_name(&location->transfer, &part->object, uuid);
}

/* `err` says why the disk has no hold. */
static bool do_without_hold(const struct location *location, const struct halite_part *part,
                            bool is_needed, struct halite_error *err)
{
    if (is_needed || err->code == HALITE_CANCELLED) {
        return halite_fail_prefix(err, "nothing would keep a delete from removing it meanwhile");
    }
    progress_note("disk %s is lost, with the guest's writes, if its checkpoint is deleted from %s "
                  "before it has been fetched: %s",
                  part->name, location->plain->url, err->message);
    return true;
}

/* The command may reach a remote that the service, or the user 'nobody', cannot. */
static bool await_map(const char *stub, struct halite_error *err)
{
    struct halite_trailer trailer = { 0 };

    for (gint64 end_us = g_get_monotonic_time() + START_US; g_get_monotonic_time() < end_us;) {
        if (!halite_stub_query(stub, &trailer, err) || trailer.has_map || *trailer.failure) {
            return trailer.has_map ||
                   (*trailer.failure && halite_fail(err, HALITE_IO, "%s", trailer.failure));
        }
        if (!interrupt_wait(-1, POLL_MS, err)) {
            return false;
        }
    }
    return halite_fail(
        err, HALITE_IO,
        "'halite serve' has not begun to fetch it; see 'journalctl -u halite-serve'");
}

bool disk_job_start(const char *root, struct location *location,
                    const struct halite_manifest *manifest, const struct halite_part *part,
                    const char *stub, bool needs_hold, struct halite_error *err)
{
    g_autofree char *base = halite_stub_base(stub), *path = path_of_job(root, stub);
    g_autofree char *hold = name_of_hold(location, part, stub);
    AUTO_CLOSE int job = halite_stub_create(stub, part->digest.disk_bytes,
                                            halite_map_entry_count(&part->object), err)
                             ? submit(root, location, manifest, part, stub, err)
                             : -1;

    if (job >= 0 &&
        (halite_hold_put(&location->transfer, hold, err) ||
         do_without_hold(location, part, needs_hold, err)) &&
        location_confirm(location, manifest, err) && await_map(stub, err)) {
        return true;
    }
    if (job >= 0) {
        halite_hold_remove(&location->transfer, hold, IGNORE_ERROR);
    }
    unlink(stub);
    unlink(base);
    unlink(path);
    return false;
}

static bool has_checkpoint_with(struct location *location, const char *domain,
                                const struct halite_part *part, struct halite_error *err)
{
    g_autoptr(GPtrArray) names = halite_references_list(&location->transfer, domain, err);
    g_autoptr(GPtrArray) all =
        names ? halite_references_read(&location->transfer, names, false) : NULL;

    FOR_EACH (const struct halite_manifest, manifest, all) {
        const struct halite_part *other = halite_manifest_find(manifest, part->kind, part->name);

        if (other && halite_object_equal(&other->object, &part->object)) {
            return true;
        }
    }
    return all && halite_fail(err, HALITE_INVALID, "its checkpoint has been deleted from there");
}

/* A new hold may be too late for a sweep that is under way, unless a checkpoint has the disk. */
static bool ensure_hold(struct location *location, const char *domain,
                        const struct halite_part *part, const char *stub, struct halite_error *err)
{
    g_autofree char *name = name_of_hold(location, part, stub);
    g_autofree char *host = halite_hold_read(&location->transfer, name, err);

    /* One that cannot be read may be all that keeps the disk, and must not be taken for new. */
    if (host || err->os_errno != ENOENT || !halite_hold_put(&location->transfer, name, err)) {
        return host;
    }
    bool is_in_time = has_checkpoint_with(location, domain, part, err);

    if (!is_in_time) {
        halite_hold_remove(&location->transfer, name, IGNORE_ERROR);
    }
    return is_in_time;
}

static bool is_failing(const char *stub)
{
    struct halite_trailer trailer;

    return halite_stub_query(stub, &trailer, IGNORE_ERROR) && *trailer.failure;
}

/* A directory may have several paths. */
static bool is_fetched_from(const struct fetch_job *job, const struct location *location)
{
    const char *url = location->plain->url;

    return g_str_equal(job->url, url) || halite_is_same_file(job->url, url);
}

bool disk_job_renew(const char *root, struct location *location,
                    const struct halite_manifest *manifest, const struct halite_part *part,
                    const char *stub, bool needs_hold, struct halite_error *err)
{
    g_autofree char *path = path_of_job(root, stub);
    __attribute__((cleanup(fetch_job_clear))) struct fetch_job old = { 0 };
    bool is_known = fetch_job_read(path, &old, IGNORE_ERROR);
    bool moves = is_known && !is_fetched_from(&old, location);

    if (moves && !is_failing(stub)) {
        return true;
    }
    /* If the old worker finishes meanwhile, the new one removes the hold. */
    if (!ensure_hold(location, manifest->domain, part, stub, err) &&
        !do_without_hold(location, part, needs_hold && (moves || !is_known), err)) {
        return false;
    }
    AUTO_CLOSE int job = submit(root, location, manifest, part, stub, err);

    if (job >= 0 && moves) {
        progress_note("%s keeps its hold on disk %s; once that has arrived, 'halite list' shows "
                      "the hold there, and 'halite prune --release-hold' ends it",
                      old.url, part->name);
    }
    return job >= 0;
}

static void job_free(void *job)
{
    fetch_job_clear(job);
    g_free(job);
}

/* Of struct fetch_job: those that this user may read. */
static GPtrArray *list_jobs(const char *root)
{
    g_autofree char *directory = disk_job_directory(root);
    g_autoptr(GDir) names = g_dir_open(directory, 0, NULL);
    GPtrArray *jobs = g_ptr_array_new_with_free_func(job_free);

    for (const char *name; names && (name = g_dir_read_name(names));) {
        g_autofree char *path = g_build_filename(directory, name, NULL);
        struct fetch_job job = { 0 };

        if (g_str_has_suffix(name, DISK_JOB_SUFFIX) && fetch_job_read(path, &job, IGNORE_ERROR)) {
            g_ptr_array_add(jobs, g_memdup2(&job, sizeof(job)));
        } else {
            fetch_job_clear(&job);
        }
    }
    return jobs;
}

void disk_jobs_rescue(const char *root, struct location *location)
{
    g_autoptr(GPtrArray) jobs = list_jobs(root);

    FOR_EACH (const struct fetch_job, job, jobs) {
        const struct halite_part *part = job->manifest->parts->pdata[0];
        struct halite_error err;

        if (!is_failing(job->path) ||
            !halite_object_fetch_file(&location->transfer, &part->object, -1, &err)) {
            continue;
        }
        if (disk_job_renew(root, location, job->manifest, part, job->path, true, &err)) {
            progress_note("disk %s of '%s' is now fetched from %s, with these credentials",
                          part->name, job->manifest->domain, location->plain->url);
        } else {
            progress_note("disk %s of '%s' is fetched from %s only if its checkpoint is pulled: %s",
                          part->name, job->manifest->domain, location->plain->url, err.message);
        }
    }
}

bool disk_jobs_check_hold_is_idle(const char *root, const struct location *location,
                                  const char *hold, struct halite_error *err)
{
    g_autoptr(GPtrArray) jobs = list_jobs(root);

    FOR_EACH (const struct fetch_job, job, jobs) {
        const struct halite_part *part = job->manifest->parts->pdata[0];
        g_autofree char *name = name_of_hold(location, part, job->path);

        if (g_str_equal(name, hold) && is_fetched_from(job, location)) {
            return halite_fail(err, HALITE_INVALID,
                               "this host is still fetching disk %s of '%s' under that hold, and "
                               "releases it afterwards; see 'halite status'",
                               part->name, job->manifest->domain);
        }
    }
    return true;
}

bool disk_job_is_finished(const struct fetch_job *job)
{
    AUTO(halite_layer_file) *file = halite_layer_file_read(job->path, IGNORE_ERROR);

    return file && file->is_qcow2 && !file->socket;
}

void disk_jobs_describe(const char *root, GHashTable *stubs, json_object *list)
{
    g_autoptr(GPtrArray) jobs = list_jobs(root);

    FOR_EACH (const struct fetch_job, job, jobs) {
        const struct halite_part *part = job->manifest->parts->pdata[0];
        g_autofree char *name = halite_manifest_full_name(job->manifest);
        uint64_t count = halite_map_entry_count(&part->object);
        struct halite_trailer trailer;
        struct halite_error err;
        bool is_read = halite_stub_query(job->path, &trailer, &err);

        if (disk_job_is_finished(job) || (stubs && !g_hash_table_contains(stubs, job->path))) {
            continue;
        }
        json_object *entry = json_append_object(list);

        json_add_text(entry, "checkpoint", name);
        json_add_text(entry, "target", part->name);
        json_add_text(entry, "url", job->url);
        json_add_text(entry, "file", job->path);
        json_add_number(entry, "fetched-bytes",
                        is_read ? (count - trailer.chunk_count + trailer.present_count) *
                                      HALITE_CHUNK_BYTES
                                : 0);
        json_add_number(entry, "total-bytes", count * HALITE_CHUNK_BYTES);
        if (!is_read || *trailer.failure) {
            json_add_text(entry, "cause", is_read ? trailer.failure : err.message);
        }
    }
}

uint64_t disk_jobs_missing_bytes(const char *root, const char *directory)
{
    g_autoptr(GPtrArray) jobs = list_jobs(root);
    struct stat place, stub;
    uint64_t bytes = 0;

    FOR_EACH (const struct fetch_job, job, stat(directory, &place) == 0 ? jobs : NULL) {
        struct halite_trailer trailer;

        if (stat(job->path, &stub) == 0 && stub.st_dev == place.st_dev &&
            halite_stub_query(job->path, &trailer, IGNORE_ERROR)) {
            bytes += (trailer.chunk_count - trailer.present_count) * HALITE_CHUNK_BYTES;
        }
    }
    return bytes;
}

int disk_job_in_memory(const struct location *location, const struct halite_manifest *whole,
                       const struct halite_part *part, struct halite_error *err)
{
    AUTO(halite_manifest) *manifest = manifest_of(whole, part);
    g_autoptr(GVariant) job = fetch_job_encode(location, manifest, "", false);
    AUTO_CLOSE int fd = memfd_create("halite-job", MFD_CLOEXEC);
    ssize_t length = (ssize_t)g_variant_get_size(job);

    return fd >= 0 && write(fd, g_variant_get_data(job), length) == length
               ? take_fd(&fd)
               : halite_fail_errno_fd(err, errno, "cannot pass the disk to nbdkit");
}

/* As it is installed, or else in the build tree. */
static char *find_plugin(void)
{
    g_autofree char *program = g_file_read_link("/proc/self/exe", NULL);
    g_autofree char *directory = g_path_get_dirname(program ?: "/usr/bin/halite");
    g_autofree char *built = g_build_filename(directory, "..", PLUGIN, NULL);

    return access(built, F_OK) == 0 ? g_steal_pointer(&built)
                                    : g_build_filename(directory, "../lib/halite", PLUGIN, NULL);
}

pid_t disk_job_start_nbdkit(const char *nbdkit, int listener, int job_fd, int base_fd,
                            const char *service_directory, struct halite_error *err)
{
    g_autofree char *plugin = find_plugin();
    g_autofree char *memory_jobs = g_strconcat("memory-jobs=", service_directory, NULL);
    bool has_base = base_fd >= 0;
    const char *argv[] = { nbdkit,       "--foreground",
                           "--readonly", plugin,
                           "job=4",      has_base ? "base=5" : NULL,
                           memory_jobs,  NULL };

    if (!nbdkit || access(plugin, R_OK) < 0) {
        halite_error_set(err, HALITE_UNSUPPORTED, "%s is missing; install %s",
                         nbdkit ? plugin : "nbdkit", nbdkit ? "Halite again" : "it");
        return 0;
    }
    return program_start_server(argv, (int[]){ listener, job_fd, base_fd }, 2 + has_base, err);
}
