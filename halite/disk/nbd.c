/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/disk/nbd.h"

#include <errno.h>
#include <libnbd.h>
#include <sys/mman.h>

#include "halite/disk/layer-file.h"
#include "halite/job/program.h"
#include "halite/text/json.h"

#define CONTEXT_DEPTH "qemu:allocation-depth"
#define END_OF_QUOTED_CHAIN "}': "
#define MAX_LOG_BYTES (256 * KIB)
/* For a larger read, qemu-nbd maps and clears fresh memory each time. */
#define READ_BYTES (512 * KIB)
/* Ranges are widened to this, so that small clusters do not make for many requests. */
#define RANGE_BYTES (64 * MIB)

struct halite_nbd {
    struct nbd_handle *handle;
    const char *path; /* Of the top layer. */
    uint64_t bytes;
    GPtrArray *layers;
    int log_fd; /* qemu-nbd's standard error. */
};

/* qemu-nbd's own words say more than that it hung up. */
static bool fail(const struct halite_nbd *nbd, const char *verb, struct halite_error *err)
{
    g_autofree char *log = g_malloc0(MAX_LOG_BYTES + 1);
    int os_errno = nbd_get_errno();
    bool has_spoken = pread(nbd->log_fd, log, MAX_LOG_BYTES, 0) > 0;
    char *quote = g_strrstr(log, END_OF_QUOTED_CHAIN);
    char *said = quote ? quote + strlen(END_OF_QUOTED_CHAIN) : log;

    halite_error_set(err, HALITE_IO, "cannot %s %s: %s", verb, nbd->path,
                     has_spoken ? g_strdelimit(g_strstrip(said), "\n", ' ')
                     : os_errno ? g_strerror(os_errno)
                                : nbd_get_error());
    err->os_errno = os_errno;
    return false;
}

/* The chain as QEMU's "json:" file name. */
static char *describe_chain(const GPtrArray *layers)
{
    g_autoptr(json_object) below = NULL;

    for (guint i = layers->len; i > 0; i--) {
        const struct halite_layer *layer = layers->pdata[i - 1];
        json_object *node = json_pair("driver", json_object_new_string(layer->format));
        json_object *file = json_add_object(node, "file");

        json_add_text(file, "driver", halite_layer_is_device(layer->path) ? "host_device" : "file");
        json_object_object_add(file, "filename", json_object_new_string(layer->path));
        json_object_object_add(node, "backing", below);
        below = node;
    }
    return g_strconcat("json:", json_object_to_json_string(below), NULL);
}

static bool connect_to_server(struct halite_nbd *nbd, bool is_writable)
{
    g_autofree char *chain = describe_chain(nbd->layers);
    g_autofree char *log = g_strdup_printf("/proc/%d/fd/%d", getpid(), nbd->log_fd);
    /*
     * qemu-nbd ends with its client, but would wait for ever for one that is killed before it
     * connects. The shell is there only to redirect, which libnbd cannot.
     */
    char *argv[] = { "setpriv",
                     "--pdeathsig=KILL",
                     "sh",
                     "-c",
                     "exec qemu-nbd --allocation-depth \"$@\" 2>>\"$0\"",
                     log,
                     is_writable ? "--detect-zeroes=on" : "--read-only",
                     chain,
                     NULL };
    int64_t bytes;

    if (nbd->log_fd < 0 || !(nbd->handle = nbd_create()) ||
        nbd_add_meta_context(nbd->handle, LIBNBD_CONTEXT_BASE_ALLOCATION) < 0 ||
        nbd_add_meta_context(nbd->handle, CONTEXT_DEPTH) < 0 ||
        nbd_connect_systemd_socket_activation(nbd->handle, argv) < 0 ||
        (bytes = nbd_get_size(nbd->handle)) < 0) {
        return false;
    }
    nbd->bytes = (uint64_t)bytes;
    return true;
}

struct halite_nbd *halite_nbd_open(const GPtrArray *layers, unsigned first, bool is_writable,
                                   struct halite_error *err)
{
    AUTO(halite_nbd) *nbd = g_new0(struct halite_nbd, 1);
    const struct halite_layer *top = layers->pdata[first];

    nbd->log_fd = memfd_create("qemu-nbd", MFD_CLOEXEC);
    nbd->layers = halite_chain_new();
    for (guint i = first; i < layers->len; i++) {
        const struct halite_layer *layer = layers->pdata[i];

        if (!layer->path || !layer->format) {
            return halite_fail_null(err, HALITE_UNSUPPORTED,
                                    "an image beneath %s is not a local file of a known format",
                                    top->path);
        }
        if (access(layer->path, R_OK) < 0) {
            halite_error_set_errno(err, errno, "cannot read %s", layer->path);
            if (err->os_errno == EACCES) {
                halite_error_advise(err, "use sudo");
            }
            return NULL;
        }
        halite_chain_add(nbd->layers, layer->path, layer->format);
    }
    nbd->path = halite_chain_path(nbd->layers, 0);
    if (!connect_to_server(nbd, is_writable)) {
        fail(nbd, "open", err);
        return NULL;
    }
    if (nbd->bytes > HALITE_MAX_DISK_BYTES) {
        return halite_fail_null(err, HALITE_UNSUPPORTED, "%s is larger than 256 TiB", top->path);
    }
    return TAKE(nbd);
}

pid_t halite_nbd_serve(const GPtrArray *layers, int listener, struct halite_error *err)
{
    /* This says what is wrong with a chain. */
    AUTO(halite_nbd) *nbd = halite_nbd_open(layers, 0, false, err);
    g_autofree char *chain = nbd ? describe_chain(layers) : NULL;
    const char *argv[] = { "qemu-nbd", "--read-only", "--persistent", "--shared=0", chain, NULL };

    return chain ? program_start_server(argv, &listener, 1, err) : 0;
}

void halite_nbd_free(struct halite_nbd *nbd)
{
    if (!nbd) {
        return;
    }
    if (nbd->handle) {
        nbd_shutdown(nbd->handle, 0);
        /* This waits for qemu-nbd, so its locks on the images are gone. */
        nbd_close(nbd->handle);
    }
    close_fd(&nbd->log_fd);
    g_ptr_array_unref(nbd->layers);
    g_free(nbd);
}

uint64_t halite_nbd_bytes(const struct halite_nbd *nbd)
{
    return nbd->bytes;
}

struct mapping {
    unsigned depth; /* 0 to map data. */
    uint64_t *blocks;
    uint64_t at, end;
};

static int mark_extents(void *opaque, const char *context, G_GNUC_UNUSED uint64_t offset,
                        uint32_t *entries, size_t count, G_GNUC_UNUSED int *error)
{
    struct mapping *map = opaque;

    if (strcmp(context, map->depth ? CONTEXT_DEPTH : LIBNBD_CONTEXT_BASE_ALLOCATION) != 0) {
        return 0;
    }
    for (size_t i = 0; i + 1 < count; i += 2) {
        uint64_t end = MIN(map->at + entries[i], map->end);
        uint32_t state = entries[i + 1]; /* As a depth, 1 is the top, and 0 is no layer. */

        if (map->depth ? state && state <= map->depth : !(state & LIBNBD_STATE_ZERO)) {
            for (uint64_t block = map->at / HALITE_DISK_BLOCK_BYTES;
                 block < DIV_UP(end, HALITE_DISK_BLOCK_BYTES); block++) {
                bit_set(map->blocks, block);
            }
        }
        map->at = end;
    }
    return 0;
}

static int by_start(const void *a, const void *b)
{
    const struct halite_disk_range *left = a, *right = b;

    return (left->start > right->start) - (left->start < right->start);
}

/* Where qemu-nbd need be asked at all, since it takes its time over empty space too. */
static GArray *list_ranges(const struct halite_nbd *nbd, unsigned depth)
{
    GArray *ranges = g_array_new(false, false, sizeof(struct halite_disk_range));
    g_autoptr(GArray) unused = g_array_new(false, false, sizeof(struct halite_disk_range));
    uint64_t beneath_bytes = 0;

    for (guint i = nbd->layers->len; i > 0; i--) {
        bool is_mapped = !depth || i <= depth;
        uint64_t bytes =
            halite_layer_add_ranges(nbd->layers->pdata[i - 1], !depth, is_mapped ? ranges : unused);
        struct halite_disk_range cut_off = { bytes, beneath_bytes };

        /* A layer hides what lies beyond its end. */
        if (depth && is_mapped && bytes < beneath_bytes) {
            g_array_append_val(ranges, cut_off);
        }
        beneath_bytes = MAX(beneath_bytes, bytes ?: UINT64_MAX);
    }
    g_array_sort(ranges, by_start);
    return ranges;
}

static bool map_range(struct halite_nbd *nbd, struct mapping *map, struct halite_error *err)
{
    nbd_extent_callback callback = { .callback = mark_extents, .user_data = map };

    while (map->at < map->end) {
        uint64_t from = map->at;

        if (nbd_block_status(nbd->handle, MIN(map->end - from, GIB), from, callback, 0) < 0) {
            return fail(nbd, "map", err);
        }
        if (map->at == from) {
            return halite_fail(
                err, HALITE_UNSUPPORTED,
                "qemu-nbd does not report which parts of %s hold data; upgrade qemu-utils",
                nbd->path);
        }
    }
    return true;
}

static uint64_t *map_blocks(struct halite_nbd *nbd, unsigned depth, struct halite_error *err)
{
    AUTO_FREE uint64_t *blocks =
        halite_bitmap_new(DIV_UP(nbd->bytes, HALITE_DISK_BLOCK_BYTES), err);
    g_autoptr(GArray) ranges = list_ranges(nbd, depth);
    struct mapping map = { depth, blocks, 0, 0 };

    for (guint i = 0; blocks && i < ranges->len; i++) {
        struct halite_disk_range range = g_array_index(ranges, struct halite_disk_range, i);
        uint64_t end = DIV_UP(MIN(range.end, nbd->bytes), RANGE_BYTES) * RANGE_BYTES;

        map.at = MAX(map.at, range.start - range.start % RANGE_BYTES);
        map.end = MIN(end, nbd->bytes);
        if (!map_range(nbd, &map, err)) {
            return NULL;
        }
    }
    return TAKE(blocks);
}

uint64_t *halite_nbd_map_data(struct halite_nbd *nbd, struct halite_error *err)
{
    return map_blocks(nbd, 0, err);
}

uint64_t *halite_nbd_map_top(struct halite_nbd *nbd, unsigned depth, struct halite_error *err)
{
    return depth ? map_blocks(nbd, depth, err)
                 : halite_bitmap_new(DIV_UP(nbd->bytes, HALITE_DISK_BLOCK_BYTES), err);
}

static size_t part_within(const struct halite_nbd *nbd, size_t length, uint64_t offset)
{
    return offset < nbd->bytes ? MIN(length, nbd->bytes - offset) : 0;
}

bool halite_nbd_read(struct halite_nbd *nbd, uint8_t *buffer, size_t length, uint64_t offset,
                     struct halite_error *err)
{
    size_t part = part_within(nbd, length, offset);

    memset(buffer + part, 0, length - part);
    for (size_t at = 0; at < part; at += READ_BYTES) {
        if (nbd_pread(nbd->handle, buffer + at, MIN(part - at, READ_BYTES), offset + at, 0) < 0) {
            return fail(nbd, "read", err);
        }
    }
    return true;
}

bool halite_nbd_write(struct halite_nbd *nbd, const uint8_t *buffer, size_t length, uint64_t offset,
                      struct halite_error *err)
{
    size_t part = part_within(nbd, length, offset);

    return !part || nbd_pwrite(nbd->handle, buffer, part, offset, 0) == 0 ||
           fail(nbd, "write", err);
}

bool halite_nbd_flush(struct halite_nbd *nbd, struct halite_error *err)
{
    return nbd_flush(nbd->handle, 0) == 0 || fail(nbd, "write", err);
}
