/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The format is in QEMU's docs/interop/qcow2.rst, and the locks in its block/file-posix.c. */
#include "halite/store/layer-file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "halite/base/io.h"
#include "halite/convert/qemu-stream.h"

#define MAGIC "QFI\xfb"
#define OFFSET_MASK UINT64_C(0x00fffffffffffe00)

enum {
    AT_VERSION = 4,
    AT_BACKING_OFFSET = 8,
    AT_BACKING_BYTES = 16,
    AT_CLUSTER_BITS = 20,
    AT_CAPACITY = 24,
    AT_L1_COUNT = 36,
    AT_L1_OFFSET = 40,
    AT_SNAPSHOT_COUNT = 60,
    AT_INCOMPATIBLE = 72,
    AT_AUTOCLEAR = 88,
    HEADER_BYTES = 104,

    AUTOCLEAR_BITMAPS = 1 << 0,
    INCOMPATIBLE_EXTENDED_L2 = 1 << 4,
    MAX_BACKING_BYTES = 1023,
    MAX_L1_COUNT = 4 << 20,
    MAX_CHAIN = 256,

    /* That of the overlays that we make. */
    CLUSTER_BITS = 16,
    L2_COUNT = (1 << CLUSTER_BITS) / sizeof(uint64_t),

    /* A shared lock on a byte says "I do this", or "nobody else may". */
    LOCKS_START = 100,
    LOCKS_BYTES = 200,
    LOCK_WRITES = 101,
    LOCK_FORBIDS_WRITES = 201
};

/* A name that came from a header may be anything, and merely opening some devices has effects. */
static int open_image(const char *path)
{
    struct stat status;

    if (stat(path, &status) < 0) {
        return -1;
    }
    errno = ENOTBLK;
    return S_ISREG(status.st_mode) || S_ISBLK(status.st_mode)
               ? open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC)
               : -1;
}

static bool is_qcow2(const uint8_t header[static HEADER_BYTES])
{
    return memcmp(header, MAGIC, strlen(MAGIC)) == 0;
}

static uint64_t features(const uint8_t header[static HEADER_BYTES], size_t at)
{
    return load_be(header + AT_VERSION, 4) >= 3 ? load_be(header + at, 8) : 0;
}

static char *resolve_backing(const char *path, const char *name)
{
    g_autofree char *directory = g_path_get_dirname(path);
    bool has_protocol = name[strcspn(name, ":/")] == ':';

    if (g_str_has_prefix(name, "file:")) {
        name += strlen("file:");
    } else if (has_protocol) {
        return g_strdup(name);
    }
    return *name == '/' ? g_strdup(name) : g_build_filename(directory, name, NULL);
}

struct halite_layer_file *halite_layer_file_read(const char *path, struct halite_error *err)
{
    AUTO(halite_layer_file) *file = g_new0(struct halite_layer_file, 1);
    AUTO_CLOSE int fd = open_image(path);
    uint8_t header[HEADER_BYTES] = { 0 };
    char name[MAX_BACKING_BYTES + 1] = "";

    if (fd < 0 || pread(fd, header, sizeof(header), 0) < 0) {
        halite_error_set_errno(err, errno, "cannot read %s", path);
        return NULL;
    }
    if (!is_qcow2(header)) {
        return TAKE(file);
    }
    uint64_t name_offset = load_be(header + AT_BACKING_OFFSET, 8);
    size_t name_bytes = MIN(load_be(header + AT_BACKING_BYTES, 4), MAX_BACKING_BYTES);

    if (name_offset && name_offset < INT32_MAX &&
        pread(fd, name, name_bytes, (off_t)name_offset) < 0) {
        halite_error_set_errno(err, errno, "cannot read %s", path);
        return NULL;
    }
    file->is_qcow2 = true;
    file->backing = *name ? resolve_backing(path, name) : NULL;
    file->capacity_bytes = load_be(header + AT_CAPACITY, 8);
    file->snapshot_count = load_be(header + AT_SNAPSHOT_COUNT, 4);
    file->has_bitmaps = features(header, AT_AUTOCLEAR) & AUTOCLEAR_BITMAPS;
    return TAKE(file);
}

void halite_layer_file_free(struct halite_layer_file *file)
{
    if (file) {
        g_free(file->backing);
        g_free(file);
    }
}

GPtrArray *halite_layer_chain(const char *path)
{
    GPtrArray *chain = g_ptr_array_new_with_free_func(g_free);
    struct halite_error ignored;

    g_ptr_array_add(chain, g_strdup(path));
    /* The bound ends a chain that is its own backing file. */
    while (chain->len < MAX_CHAIN) {
        AUTO(halite_layer_file) *file =
            halite_layer_file_read(chain->pdata[chain->len - 1], &ignored);

        if (!file || !file->backing || *file->backing != '/') {
            break;
        }
        g_ptr_array_add(chain, g_steal_pointer(&file->backing));
    }
    return chain;
}

char *halite_layer_identity(const char *path)
{
    struct stat status;

    if (!path || stat(path, &status) < 0) {
        return NULL;
    }
    return S_ISBLK(status.st_mode)
               ? g_strdup_printf("%ju", (uintmax_t)status.st_rdev)
               : g_strdup_printf("%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
}

bool halite_layer_is_same(const char *a, const char *b)
{
    g_autofree char *first = halite_layer_identity(a), *second = halite_layer_identity(b);

    return a && b && (g_str_equal(a, b) || (first && g_strcmp0(first, second) == 0));
}

/* The top table of an image like our overlays, still big-endian; or NULL. */
static uint64_t *read_l1(int fd, size_t *count)
{
    uint8_t header[HEADER_BYTES];
    struct halite_error ignored;

    if (fd < 0 || !halite_read_at(fd, header, sizeof(header), 0, &ignored) || !is_qcow2(header) ||
        load_be(header + AT_CLUSTER_BITS, 4) != CLUSTER_BITS ||
        features(header, AT_INCOMPATIBLE) & INCOMPATIBLE_EXTENDED_L2 ||
        (*count = load_be(header + AT_L1_COUNT, 4)) > MAX_L1_COUNT) {
        return NULL;
    }
    g_autofree uint64_t *table = g_new(uint64_t, *count + 1);

    return halite_read_at(fd, table, *count * sizeof(*table), load_be(header + AT_L1_OFFSET, 8),
                          &ignored)
               ? g_steal_pointer(&table)
               : NULL;
}

bool halite_layer_has_data(const char *path)
{
    AUTO_CLOSE int fd = open_image(path);
    struct stat status;

    if (fd < 0 || fstat(fd, &status) < 0) {
        return errno != ENOENT;
    }
    size_t count = 0;
    g_autofree uint64_t *l1 = read_l1(fd, &count);

    for (size_t i = 0; l1 && i < count; i++) {
        if (l1[i]) {
            return true;
        }
    }
    return !l1 && status.st_size > 0;
}

uint64_t halite_layer_size_bytes(const char *path)
{
    struct stat status;

    return stat(path, &status) == 0 ? (uint64_t)status.st_blocks * 512 : 0;
}

static bool read_l2(int fd, uint64_t l1_entry, uint64_t table[static L2_COUNT])
{
    uint64_t offset = GUINT64_FROM_BE(l1_entry) & OFFSET_MASK;
    struct halite_error ignored;

    return offset && halite_read_at(fd, table, L2_COUNT * sizeof(*table), offset, &ignored);
}

uint64_t halite_layer_hidden_bytes(const char *path, const char *upper)
{
    AUTO_CLOSE int low_fd = open_image(path);
    AUTO_CLOSE int high_fd = open_image(upper);
    size_t low_count = 0, high_count = 0;
    g_autofree uint64_t *low = read_l1(low_fd, &low_count), *high = read_l1(high_fd, &high_count);
    g_autofree uint64_t *below = g_new(uint64_t, L2_COUNT), *above = g_new(uint64_t, L2_COUNT);
    uint64_t clusters = 0;

    for (size_t i = 0; low && high && i < MIN(low_count, high_count); i++) {
        if (!low[i] || !read_l2(high_fd, high[i], above) || !read_l2(low_fd, low[i], below)) {
            continue;
        }
        for (size_t j = 0; j < L2_COUNT; j++) {
            clusters += above[j] && GUINT64_FROM_BE(below[j]) & OFFSET_MASK;
        }
    }
    return clusters << CLUSTER_BITS;
}

bool halite_layer_sync(const char *path, struct halite_error *err)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);

    return fd < 0 ? halite_fail_errno(err, errno, "cannot open %s", path) : halite_sync(fd, err);
}

bool halite_layer_rename(const char *from, const char *to, struct halite_error *err)
{
    g_autofree char *directory = g_path_get_dirname(to);

    return rename(from, to) == 0 ? halite_layer_sync(directory, err)
                                 : halite_fail_errno(err, errno, "cannot replace %s", to);
}

static bool is_locked(int fd, off_t start, off_t bytes)
{
    struct flock lock = { .l_type = F_WRLCK, .l_start = start, .l_len = bytes };

    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

bool halite_layer_is_open(const char *path)
{
    AUTO_CLOSE int fd = open_image(path);

    return fd >= 0 && is_locked(fd, LOCKS_START, LOCKS_BYTES);
}

int halite_layer_guard(const char *path, struct halite_error *err)
{
    AUTO_CLOSE int fd = open_image(path);
    struct flock lock = { .l_type = F_RDLCK, .l_start = LOCK_FORBIDS_WRITES, .l_len = 1 };

    if (fd < 0 || fcntl(fd, F_OFD_SETLK, &lock) < 0) {
        halite_error_set_errno(err, errno, "cannot lock %s", path);
        return -1;
    }
    if (is_locked(fd, LOCK_WRITES, 1)) {
        halite_error_set(err, HALITE_IO, "something is writing to %s; try again afterwards", path);
        return -1;
    }
    return take_fd(&fd);
}
