/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Both files end with the time that the stub was made with, so a checkpoint can record their stamps
 * beforehand, and finishing needs no lock on any catalogue.
 */
#include "halite/disk/stub.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sodium.h>
#include <sys/stat.h>

#include "halite/base/bytes.h"
#include "halite/base/io.h"
#include "halite/base/output.h"
#include "halite/disk/layer-file.h"
#include "halite/disk/qemu-img.h"
#include "halite/disk/stamp.h"
#include "halite/job/interrupt.h"
#include "halite/job/progress.h"

/* Other programs print it when they refuse the image. It has at most 46 bytes. */
#define FEATURE_NAME "still being fetched; see 'halite status'"
#define CHUNK_BYTES (4 * MIB)

enum {
    TRAILER_VERSION = 1,
    SECRET_BYTES = 16,
    POLL_MS = 100,
    POLLS_BEFORE_NOTE = 10
};

bool halite_trailer_read(int base_fd, uint64_t disk_bytes, struct halite_trailer *trailer,
                         uint8_t **flags, struct halite_error *err)
{
    uint8_t head[HALITE_TRAILER_AT_FLAGS];

    if (!halite_read_at(base_fd, head, sizeof(head), disk_bytes, err)) {
        return false;
    }
    *trailer = (struct halite_trailer){ .chunk_count = load_le64(head + HALITE_TRAILER_AT_COUNT) };
    if (load_le64(head + HALITE_TRAILER_AT_VERSION) != TRAILER_VERSION ||
        trailer->chunk_count > DIV_UP(disk_bytes, CHUNK_BYTES)) {
        return halite_fail(
            err, HALITE_CORRUPT,
            "the record of what has been fetched is damaged, or needs a newer Halite");
    }
    g_autofree uint8_t *bytes = g_malloc(trailer->chunk_count + 1);
    uint64_t offset = disk_bytes + sizeof(head);

    if (!halite_read_at(base_fd, bytes, trailer->chunk_count, offset, err)) {
        return false;
    }
    for (uint64_t i = 0; i < trailer->chunk_count; i++) {
        trailer->present_count += bytes[i] != 0;
    }
    trailer->has_map = lseek(base_fd, 0, SEEK_END) > (off_t)(offset + trailer->chunk_count);
    memcpy(trailer->failure, head + HALITE_TRAILER_AT_FAILURE, sizeof(trailer->failure) - 1);
    if (flags) {
        *flags = g_steal_pointer(&bytes);
    }
    return true;
}

void halite_trailer_set_failure(int base_fd, uint64_t disk_bytes, const char *text)
{
    struct halite_trailer trailer = { 0 };

    g_strlcpy(trailer.failure, text, sizeof(trailer.failure));
    halite_write_at(base_fd, trailer.failure, sizeof(trailer.failure),
                    disk_bytes + HALITE_TRAILER_AT_FAILURE, IGNORE_ERROR);
}

char *halite_stub_base(const char *stub)
{
    return g_strdup_printf("%.*s" HALITE_BASE_SUFFIX, (int)(strrchr(stub, '.') - stub), stub);
}

static bool create_base(const char *path, uint64_t disk_bytes, uint64_t chunk_count,
                        struct halite_error *err)
{
    AUTO(halite_output) *output = halite_output_open(path, err);
    g_autofree uint8_t *trailer = g_malloc0(HALITE_TRAILER_AT_FLAGS + chunk_count);

    store_le64(trailer + HALITE_TRAILER_AT_VERSION, TRAILER_VERSION);
    store_le64(trailer + HALITE_TRAILER_AT_COUNT, chunk_count);
    return output && ((halite_write_at(halite_output_fd(output), trailer,
                                       HALITE_TRAILER_AT_FLAGS + chunk_count, disk_bytes, err) &&
                       halite_output_commit(output, err)) ||
                      halite_fail_prefix(err, "%s", path));
}

bool halite_stub_create(const char *stub, uint64_t disk_bytes, uint64_t chunk_count,
                        struct halite_error *err)
{
    g_autofree char *base = halite_stub_base(stub);
    AUTO(halite_output) *output =
        create_base(base, disk_bytes, chunk_count, err) ? halite_output_open(stub, err) : NULL;
    uint8_t secret[SECRET_BYTES];
    char name[2 * SECRET_BYTES + 1];

    if (!output) {
        return false;
    }
    randombytes_buf(secret, sizeof(secret));
    sodium_bin2hex(name, sizeof(name), secret, sizeof(secret));
    g_autofree char *handle = g_strdup_printf("/proc/%d/fd/%d", getpid(), halite_output_fd(output));
    g_autofree char *socket = g_build_filename(HALITE_STUB_SOCKETS, name, NULL);

    return qemu_img_create(handle, disk_bytes, NULL, ",compat=1.1", err) &&
           halite_layer_make_stub(halite_output_fd(output), base, socket, FEATURE_NAME, err) &&
           halite_output_commit(output, err);
}

char *halite_stub_socket(const char *stub)
{
    AUTO(halite_layer_file) *file = stub ? halite_layer_file_read(stub, IGNORE_ERROR) : NULL;

    if (!file || !file->socket) {
        return NULL;
    }
    /* QEMU's user may own the file. Nothing can be bound to, or unlink, the directory itself. */
    bool is_ours = g_regex_match_simple("^" HALITE_STUB_SOCKETS "/[0-9a-f]{32}\\z", file->socket,
                                        G_REGEX_RAW, 0);

    return g_strdup(is_ours ? file->socket : HALITE_STUB_SOCKETS "/");
}

bool halite_stub_query(const char *stub, struct halite_trailer *trailer, struct halite_error *err)
{
    AUTO(halite_layer_file) *file = halite_layer_file_read(stub, err);
    g_autofree char *base = halite_stub_base(stub);
    AUTO_CLOSE int fd = file ? open(base, O_RDONLY | O_CLOEXEC) : -1;

    if (file && fd < 0) {
        return halite_fail_errno(err, errno, "cannot read %s", base);
    }
    if (!file || halite_trailer_read(fd, file->capacity_bytes, trailer, NULL, err)) {
        return file;
    }
    /* It is being finished. */
    *trailer = (struct halite_trailer){ .has_map = true };
    return halite_base_is_filled(fd, file->capacity_bytes);
}

/* Only finishing cuts the trailer off. */
bool halite_base_is_filled(int base_fd, uint64_t disk_bytes)
{
    struct halite_trailer trailer;

    return lseek(base_fd, 0, SEEK_END) == (off_t)disk_bytes ||
           (halite_trailer_read(base_fd, disk_bytes, &trailer, NULL, IGNORE_ERROR) &&
            trailer.present_count == trailer.chunk_count);
}

static bool copy_time_and_sync(int from_fd, int to_fd)
{
    struct stat status;

    return fstat(from_fd, &status) == 0 &&
           futimens(to_fd, (struct timespec[]){ { .tv_nsec = UTIME_OMIT }, status.st_mtim }) == 0 &&
           fsync(to_fd) == 0;
}

/* Clearing the bit changes the stub's time, so from then on it is the base that remembers it. */
bool halite_stub_finish(const char *stub, int base_fd, uint64_t disk_bytes,
                        struct halite_error *err)
{
    AUTO(halite_layer_file) *file = halite_layer_file_read(stub, err);

    if (!file) {
        return false;
    }
    AUTO_CLOSE int fd = open(stub, O_RDWR | O_NOFOLLOW | O_CLOEXEC);

    return (fd >= 0 &&
            (!file->socket || (ftruncate(base_fd, (off_t)disk_bytes) == 0 &&
                               copy_time_and_sync(fd, base_fd) && halite_layer_clear_stub(fd))) &&
            copy_time_and_sync(base_fd, fd)) ||
           halite_fail_errno(err, errno, "cannot finish %s", stub);
}

const char *halite_chain_find_stub(const GPtrArray *layers)
{
    const char *stub = layers->len > 1 ? halite_chain_path(layers, layers->len - 2) : NULL;
    g_autofree char *socket = halite_stub_socket(stub);

    return socket ? stub : NULL;
}

bool halite_stub_await(halite_stub_finder *find, const void *opaque, struct halite_error *err)
{
    bool has_told_failure = false;

    for (unsigned polls = 0;; polls++) {
        g_autofree char *stub = NULL;
        struct halite_trailer trailer = { 0 };

        if (!find(opaque, &stub, err)) {
            return false;
        }
        if (!stub) {
            return true;
        }
        if (halite_stub_query(stub, &trailer, IGNORE_ERROR)) {
            progress_report("Fetching disk", trailer.present_count * CHUNK_BYTES,
                            trailer.chunk_count * CHUNK_BYTES);
        }
        if (polls == POLLS_BEFORE_NOTE) {
            progress_note(
                "waiting until %s has been fetched; 'halite status' shows how far that is", stub);
        }
        if (polls >= POLLS_BEFORE_NOTE && *trailer.failure && !has_told_failure) {
            progress_note("%s; this is tried again until it works", trailer.failure);
            has_told_failure = true;
        }
        if (!interrupt_wait(-1, POLL_MS, err)) {
            return false;
        }
    }
}

static bool find_in_chain(const void *layers, char **found, G_GNUC_UNUSED struct halite_error *err)
{
    *found = g_strdup(halite_chain_find_stub(layers));
    return true;
}

bool halite_chain_await(const GPtrArray *layers, struct halite_error *err)
{
    return halite_stub_await(find_in_chain, layers, err);
}

void halite_chain_stamp(const GPtrArray *layers)
{
    const char *stub = halite_chain_find_stub(layers);
    AUTO(halite_layer_file) *file = stub ? halite_layer_file_read(stub, IGNORE_ERROR) : NULL;
    const char *above = NULL;

    FOR_EACH (struct halite_layer, layer, layers) {
        g_free(layer->stamp);
        if (file && above && layer_index == layers->len - 1) {
            layer->stamp =
                g_strdup_printf("%" PRIu64 "%s", file->capacity_bytes, strchr(above, ':'));
        } else {
            above = layer->stamp = layer->path ? stamp_of(layer->path) : NULL;
        }
    }
}
