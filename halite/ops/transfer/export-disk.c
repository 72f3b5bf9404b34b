/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/transfer/export-disk.h"

#include <errno.h>
#include <libnbd.h>
#include <signal.h>
#include <sys/pidfd.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "halite/base/fds.h"
#include "halite/base/output.h"
#include "halite/catalogue/integrity.h"
#include "halite/disk/layer-file.h"
#include "halite/disk/raw-file.h"
#include "halite/disk/stub.h"
#include "halite/job/interrupt.h"
#include "halite/ops/transfer/disk-job.h"
#include "halite/ops/transfer/operand.h"
#include "halite/remote/chunks.h"
#include "halite/virt/disks.h"

struct export
{
    const struct export_request *request;
    struct operand *operand;
    const struct halite_disk *disk;
    const struct halite_part *part; /* NULL unless it is in a remote. */
    json_object *result;
};

static void export_clear(struct export *e)
{
    operand_free(e->operand);
    json_object_put(e->result);
}

static bool find_disk(struct export *e, struct halite_error *err)
{
    const struct export_request *request = e->request;
    const struct halite_checkpoint *checkpoint = e->operand->checkpoint;
    g_autoptr(GString) targets = g_string_new(NULL);

    if (!checkpoint) {
        return halite_fail(err, HALITE_INVALID,
                           "%s is not a checkpoint, and has no disks; see 'halite checkpoint'",
                           request->checkpoint);
    }
    if ((e->disk = disks_find(checkpoint->disks, request->target))) {
        e->part = e->operand->manifest ? halite_manifest_find(e->operand->manifest,
                                                              HALITE_PART_DISK, request->target)
                                       : NULL;
        return true;
    }
    FOR_EACH (const struct halite_disk, disk, checkpoint->disks) {
        g_string_append_printf(targets, "%s%s", targets->len ? ", " : "", disk->target);
    }
    return halite_fail(err, HALITE_INVALID, "%s has no disk '%s'; it has %s", request->checkpoint,
                       request->target, targets->len ? targets->str : "none");
}

/* A copy is held against the digest as it is made. Nothing does that for what a client reads. */
static bool check_local(const struct export *e, struct halite_error *err)
{
    const struct history *h = e->operand->history;
    enum disk_check how = e->request->file && e->disk->digest ? CHECK_PRESENT : CHECK_QUICK;

    return halite_chain_await(e->disk->layers, err) &&
           integrity_check_disk(h ? h->catalogue : NULL, e->operand->checkpoint, e->disk, how, err);
}

static bool check_file(const struct export *e, struct halite_error *err)
{
    const char *path = e->request->file;
    struct stat status;

    if (stat(path, &status) < 0) {
        return true;
    }
    if (!S_ISREG(status.st_mode)) {
        return halite_fail(err, HALITE_INVALID,
                           "%s is not a regular file; to write to a device or a pipe, use --socket "
                           "and nbdcopy",
                           path);
    }
    bool is_needed = halite_layer_is_open(path) || halite_layer_is_same(path, e->operand->path);

    FOR_EACH (const struct halite_layer, layer, e->disk->layers) {
        is_needed |= halite_layer_is_same(path, layer->path);
    }
    if (is_needed) {
        return halite_fail(err, HALITE_INVALID,
                           "%s is in use by a guest or by the checkpoint; name another file", path);
    }
    return e->request->force ||
           halite_fail(err, HALITE_INVALID, "%s exists; use --force to replace it", path);
}

static bool copy_local(const struct halite_disk *disk, int fd, struct halite_error *err)
{
    struct halite_digest found, wanted;

    return halite_raw_export(disk->layers, fd, &found, err) &&
           (!halite_digest_parse(disk->digest, &wanted) ||
            (found.sum == wanted.sum && found.disk_bytes == wanted.disk_bytes) ||
            halite_fail(err, HALITE_CORRUPT,
                        "it has been written or damaged since the checkpoint; 'halite verify' says "
                        "more"));
}

static bool write_file(const struct export *e, struct halite_error *err)
{
    AUTO(halite_output) *output = halite_output_open(e->request->file, err);

    if (!output) {
        return false;
    }
    int fd = halite_output_fd(output);

    if (!(e->part ? halite_disk_export(
                        &e->operand->location->transfer,
                        &(struct halite_sent_disk){ e->part->object, e->part->digest }, fd, err)
                  : copy_local(e->disk, fd, err)) ||
        !halite_output_commit(output, err)) {
        return halite_fail_prefix(err, "cannot export disk %s to %s", e->disk->target,
                                  e->request->file);
    }
    json_add_text(e->result, "file", e->request->file);
    e->request->ready(e->result);
    return true;
}

static int listen_privately(const char *path, struct halite_error *err)
{
    struct halite_address address;

    if (!halite_socket_address(path, &address, err)) {
        return -1;
    }
    mode_t mask = umask(0177);
    int listener = halite_socket_listen(address, SOCK_STREAM);

    umask(mask);
    if (listener < 0 && errno == EADDRINUSE) {
        return halite_fail_fd(err, HALITE_INVALID, "%s exists; remove it, or name another", path);
    }
    return listener >= 0 ? listener : halite_fail_errno_fd(err, errno, "cannot make %s", path);
}

static pid_t start_server(const struct export *e, int listener, struct halite_error *err)
{
    if (!e->part) {
        return halite_nbd_serve(e->disk->layers, listener, err);
    }
    g_autofree char *nbdkit = g_find_program_in_path("nbdkit");
    AUTO_CLOSE int job =
        disk_job_in_memory(e->operand->location, e->operand->manifest, e->part, err);

    return job < 0 ? 0 : disk_job_start_nbdkit(nbdkit, listener, job, -1, NULL, err);
}

static bool is_served(const char *path)
{
    struct nbd_handle *handle = nbd_create();
    bool is_connected = handle && nbd_connect_unix(handle, path) == 0;

    if (is_connected) {
        nbd_shutdown(handle, 0);
    }
    nbd_close(handle);
    return is_connected;
}

/* Whether it ran until an interrupt. */
static bool watch_server(struct export *e, pid_t pid, struct halite_error *err)
{
    const char *path = e->request->socket;
    AUTO_CLOSE int process = pidfd_open(pid, 0);
    g_autofree char *absolute = g_canonicalize_filename(path, NULL);
    g_autofree char *escaped = g_uri_escape_string(absolute, "/", false);
    g_autofree char *uri = g_strconcat("nbd+unix:///?socket=", escaped, NULL);

    if (process >= 0 && is_served(path)) {
        /* qemu-nbd's own locks keep the layers now, and checkpoints need not wait. */
        if (!e->part) {
            operand_free(TAKE(e->operand));
        }
        json_add_text(e->result, "socket", absolute);
        json_add_text(e->result, "uri", uri);
        e->request->ready(e->result);
        interrupt_wait(process, -1, err);
    }
    return !interrupt_check(err) ||
           halite_fail(err, HALITE_IO, "the server of %s has ended; its reason is above", path);
}

static bool serve(struct export *e, struct halite_error *err)
{
    AUTO_CLOSE int listener = listen_privately(e->request->socket, err);

    if (listener < 0) {
        return false;
    }
    pid_t pid = start_server(e, listener, err);

    close_fd(&listener);
    bool has_worked = pid && watch_server(e, pid, err);

    if (pid) {
        kill(pid, SIGKILL);
        waitpid(pid, NULL, 0);
    }
    unlink(e->request->socket);
    return has_worked;
}

bool export_disk(const struct export_request *request, struct halite_error *err)
{
    __attribute__((cleanup(export_clear))) struct export e = {
        request, operand_open_disks(request->uri, request->key_file, request->checkpoint, err),
        .result = json_object_new_object()
    };

    if (!e.operand || !find_disk(&e, err) || (request->file && !check_file(&e, err)) ||
        (!e.part && !check_local(&e, err))) {
        return false;
    }
    /* Without one, a delete meanwhile makes reads fail, and no more. */
    G_GNUC_UNUSED AUTO(halite_lock) *lease =
        e.part ? halite_lock_lease(&e.operand->location->transfer, &e.part->object, IGNORE_ERROR)
               : NULL;

    json_add_text(e.result, "target", e.disk->target);
    json_add_number(e.result, "capacity_bytes", e.disk->capacity_bytes);
    return request->file ? write_file(&e, err) : serve(&e, err);
}
