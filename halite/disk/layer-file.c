/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The format is in QEMU's docs/interop/qcow2.rst, and the locks in its block/file-posix.c. */
#include "halite/disk/layer-file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "halite/base/io.h"
#include "halite/convert/qemu-stream.h"

#define MAGIC "QFI\xfb"
#define OFFSET_MASK UINT64_C(0x00fffffffffffe00)
#define EXTENSION_DATA_FILE UINT32_C(0x44415441)
#define EXTENSION_BACKING_FORMAT UINT32_C(0xe2792aca)
#define EXTENSION_FEATURE_NAMES UINT32_C(0x6803f857)
#define EXTENSION_SOCKET UINT32_C(0x48414c54)
#define STUB_BIT 63 /* Of the incompatible features. */
#define READS_AS_ZEROS UINT64_C(1)
#define COMPRESSED (UINT64_C(1) << 62)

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
    AT_HEADER_BYTES = 100,
    AT_COMPRESSION = 104,
    HEADER_BYTES = 112,

    AUTOCLEAR_BITMAPS = 1 << 0,
    INCOMPATIBLE_DATA_FILE = 1 << 2,
    INCOMPATIBLE_COMPRESSION = 1 << 3,
    INCOMPATIBLE_EXTENDED_L2 = 1 << 4,
    COMPRESSION_ZSTD = 1,
    MIN_CLUSTER_BITS = 9,
    MAX_CLUSTER_BITS = 21,
    SUBCLUSTER_COUNT = 32,
    MAX_BACKING_BYTES = 1023,
    FEATURE_NAME_BYTES = 46,
    MAX_L1_COUNT = 4 << 20,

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

/* 0 if QEMU would not accept it. */
static uint32_t cluster_bytes_of(const uint8_t header[static HEADER_BYTES])
{
    uint64_t bits = load_be(header + AT_CLUSTER_BITS, 4);

    return bits >= MIN_CLUSTER_BITS && bits <= MAX_CLUSTER_BITS ? UINT32_C(1) << bits : 0;
}

/* Extensions follow the header, within its cluster: a type, a length, and data padded to 8. */
static char *read_extension(int fd, const uint8_t header[static HEADER_BYTES], uint32_t type)
{
    /* The header of version 2 ends where the features would be. */
    uint64_t at = load_be(header + AT_VERSION, 4) >= 3 ? load_be(header + AT_HEADER_BYTES, 4)
                                                       : AT_INCOMPATIBLE;
    uint8_t head[8];

    while (at < cluster_bytes_of(header) &&
           halite_read_at(fd, head, sizeof(head), at, IGNORE_ERROR) && load_be(head, 4)) {
        uint64_t bytes = load_be(head + 4, 4);
        char name[PATH_MAX] = "";

        at += sizeof(head);
        if (load_be(head, 4) == type && bytes < sizeof(name) &&
            halite_read_at(fd, name, bytes, at, IGNORE_ERROR)) {
            return g_strdup(name);
        }
        at += DIV_UP(bytes, 8) * 8;
    }
    return NULL;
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
        return halite_fail_errno_null(err, errno, "cannot read %s", path);
    }
    if (!is_qcow2(header)) {
        return TAKE(file);
    }
    uint64_t name_offset = load_be(header + AT_BACKING_OFFSET, 8);
    size_t name_bytes = MIN(load_be(header + AT_BACKING_BYTES, 4), MAX_BACKING_BYTES);

    if (name_offset && name_offset < INT32_MAX &&
        pread(fd, name, name_bytes, (off_t)name_offset) < 0) {
        return halite_fail_errno_null(err, errno, "cannot read %s", path);
    }
    file->is_qcow2 = true;
    file->backing = *name ? resolve_backing(path, name) : NULL;
    file->backing_format = *name ? read_extension(fd, header, EXTENSION_BACKING_FORMAT) : NULL;
    file->capacity_bytes = load_be(header + AT_CAPACITY, 8);
    file->snapshot_count = load_be(header + AT_SNAPSHOT_COUNT, 4);
    file->has_bitmaps = features(header, AT_AUTOCLEAR) & AUTOCLEAR_BITMAPS;
    file->cluster_bytes = cluster_bytes_of(header);
    uint64_t incompatible = features(header, AT_INCOMPATIBLE);

    file->has_extended_l2 = incompatible & INCOMPATIBLE_EXTENDED_L2;
    file->uses_zstd =
        incompatible & INCOMPATIBLE_COMPRESSION && header[AT_COMPRESSION] == COMPRESSION_ZSTD;
    file->data_file = incompatible & INCOMPATIBLE_DATA_FILE
                          ? read_extension(fd, header, EXTENSION_DATA_FILE) ?: g_strdup("")
                          : NULL;
    file->socket = incompatible >> STUB_BIT & 1
                       ? read_extension(fd, header, EXTENSION_SOCKET) ?: g_strdup("/")
                       : NULL;
    return TAKE(file);
}

void halite_layer_file_free(struct halite_layer_file *file)
{
    if (file) {
        g_free(file->backing);
        g_free(file->backing_format);
        g_free(file->data_file);
        g_free(file->socket);
        g_free(file);
    }
}

char *halite_layer_data_file(const char *path, const char *format)
{
    AUTO(halite_layer_file) *file = path && g_str_equal(format ?: "qcow2", "qcow2")
                                        ? halite_layer_file_read(path, IGNORE_ERROR)
                                        : NULL;

    return file && file->data_file && *file->data_file == '/' ? g_steal_pointer(&file->data_file)
                                                              : NULL;
}

static void add_extension(GByteArray *header, uint32_t type, const void *bytes, size_t length)
{
    uint8_t head[8], padding[8] = { 0 };

    store_be(head, type, 4);
    store_be(head + 4, length, 4);
    g_byte_array_append(header, head, sizeof(head));
    g_byte_array_append(header, bytes, length);
    g_byte_array_append(header, padding, -length % sizeof(padding));
}

bool halite_layer_make_stub(int fd, const char *base, const char *socket, const char *feature_name,
                            struct halite_error *err)
{
    g_autoptr(GByteArray) header = g_byte_array_set_size(g_byte_array_new(), HEADER_BYTES);
    char feature[2 + FEATURE_NAME_BYTES] = { 0, STUB_BIT };

    if (strlen(base) > MAX_BACKING_BYTES) {
        return halite_fail_errno(err, ENAMETOOLONG, "cannot use %s", base);
    }
    if (!halite_read_at(fd, header->data, header->len, 0, err)) {
        return false;
    }
    g_strlcpy(feature + 2, feature_name, FEATURE_NAME_BYTES);
    store_be(header->data + AT_HEADER_BYTES, header->len, 4);
    store_be(header->data + AT_INCOMPATIBLE, UINT64_C(1) << STUB_BIT, 8);
    add_extension(header, EXTENSION_BACKING_FORMAT, "raw", strlen("raw"));
    add_extension(header, EXTENSION_FEATURE_NAMES, feature, sizeof(feature));
    add_extension(header, EXTENSION_SOCKET, socket, strlen(socket));
    add_extension(header, 0, "", 0);
    store_be(header->data + AT_BACKING_OFFSET, header->len, 8);
    store_be(header->data + AT_BACKING_BYTES, strlen(base), 4);
    g_byte_array_append(header, (const guint8 *)base, strlen(base));
    return halite_write_at(fd, header->data, header->len, 0, err);
}

/* The bit is alone in the first byte of its field. */
bool halite_layer_clear_stub(int fd)
{
    return pwrite(fd, "", 1, AT_INCOMPATIBLE) == 1;
}

bool halite_layer_is_device(const char *path)
{
    struct stat status;

    return stat(path, &status) == 0 && S_ISBLK(status.st_mode);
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

char *halite_layer_key(const char *path)
{
    return halite_layer_identity(path) ?: g_strdup(path);
}

bool halite_layer_is_same(const char *a, const char *b)
{
    g_autofree char *first = halite_layer_identity(a), *second = halite_layer_identity(b);

    return a && b && (g_str_equal(a, b) || (first && g_strcmp0(first, second) == 0));
}

/* The tables of a qcow2 image, still big-endian. */
struct tables {
    int fd;
    uint64_t capacity_bytes, cluster_bytes;
    uint64_t span_bytes;  /* Of the disk, that one L2 table maps. */
    unsigned entry_words; /* 2 with extended L2 entries. */
    uint64_t *l1, *l2;
    size_t l1_count;
    uint64_t l2_offset; /* Of the one that has been read. */
};

static void tables_free(struct tables *tables)
{
    if (tables) {
        close_fd(&tables->fd);
        g_free(tables->l1);
        g_free(tables->l2);
        g_free(tables);
    }
}
DEFINE_AUTO(tables)

/* NULL unless it is qcow2, and can be read. */
static struct tables *tables_open(const char *path)
{
    AUTO(tables) *t = g_new0(struct tables, 1);
    uint8_t header[HEADER_BYTES];

    t->fd = open_image(path);
    if (t->fd < 0 || !halite_read_at(t->fd, header, sizeof(header), 0, IGNORE_ERROR) ||
        !is_qcow2(header) || !(t->cluster_bytes = cluster_bytes_of(header)) ||
        (t->l1_count = load_be(header + AT_L1_COUNT, 4)) > MAX_L1_COUNT) {
        return NULL;
    }
    t->capacity_bytes = load_be(header + AT_CAPACITY, 8);
    t->entry_words = features(header, AT_INCOMPATIBLE) & INCOMPATIBLE_EXTENDED_L2 ? 2 : 1;
    t->span_bytes = t->cluster_bytes / sizeof(*t->l2) / t->entry_words * t->cluster_bytes;
    t->l1 = g_new(uint64_t, t->l1_count + 1);
    return halite_read_at(t->fd, t->l1, t->l1_count * sizeof(*t->l1),
                          load_be(header + AT_L1_OFFSET, 8), IGNORE_ERROR)
               ? TAKE(t)
               : NULL;
}

bool halite_layer_has_data(const char *path)
{
    AUTO(tables) *tables = tables_open(path);
    struct stat status;

    if (!tables) {
        return stat(path, &status) < 0 ? errno != ENOENT
                                       : !S_ISREG(status.st_mode) || status.st_size > 0;
    }
    for (size_t i = 0; i < tables->l1_count; i++) {
        if (tables->l1[i]) {
            return true;
        }
    }
    return false;
}

static void add_range(GArray *ranges, uint64_t start, uint64_t end)
{
    struct halite_disk_range range = { start, end };

    g_array_append_val(ranges, range);
}

/* NULL if no table maps this offset of the disk. */
static const uint64_t *find_entry(struct tables *t, uint64_t at)
{
    uint64_t offset = GUINT64_FROM_BE(t->l1[at / t->span_bytes]) & OFFSET_MASK;

    if (offset && offset != t->l2_offset) {
        t->l2 = t->l2 ?: g_malloc(t->cluster_bytes);
        t->l2_offset =
            halite_read_at(t->fd, t->l2, t->cluster_bytes, offset, IGNORE_ERROR) ? offset : 0;
    }
    return offset && t->l2_offset ? t->l2 + at % t->span_bytes / t->cluster_bytes * t->entry_words
                                  : NULL;
}

/*
 * Whether an L2 table maps anything but holes of the file `fd`. With preallocation=metadata, which
 * is how virt-install makes disks, all tables are full from the start.
 */
static bool maps_data(const struct tables *t, const uint64_t *table, int fd)
{
    uint64_t hole_start = 0, hole_end = 0;

    for (size_t i = 0; i < t->cluster_bytes / sizeof(*table); i += t->entry_words) {
        uint64_t descriptor = GUINT64_FROM_BE(table[i]), offset = descriptor & OFFSET_MASK;

        if (descriptor & COMPRESSED) {
            return true;
        }
        if ((offset >= hole_start && offset + t->cluster_bytes <= hole_end) ||
            !(descriptor & ~READS_AS_ZEROS)) {
            continue;
        }
        off_t data = lseek(fd, (off_t)offset, SEEK_DATA);

        hole_start = offset;
        hole_end = data >= 0 ? (uint64_t)data : errno == ENXIO ? UINT64_MAX : 0;
        if (offset + t->cluster_bytes > hole_end) {
            return true;
        }
    }
    return false;
}

static uint64_t add_qcow2_ranges(const char *path, bool is_for_data, GArray *ranges)
{
    AUTO(tables) *t = tables_open(path);
    AUTO(halite_layer_file) *file = t ? halite_layer_file_read(path, IGNORE_ERROR) : NULL;
    AUTO_CLOSE int fd = file ? open_image(file->data_file ?: path) : -1;

    for (size_t i = 0; t && i < t->l1_count; i++) {
        const uint64_t *table = is_for_data ? find_entry(t, i * t->span_bytes) : NULL;

        if (t->l1[i] && (!table || maps_data(t, table, fd))) {
            add_range(ranges, i * t->span_bytes, (i + 1) * t->span_bytes);
        }
    }
    return t ? t->capacity_bytes : 0;
}

static uint64_t add_raw_ranges(const char *path, GArray *ranges)
{
    AUTO_CLOSE int fd = open_image(path);
    off_t start, end = 0;

    while ((start = lseek(fd, end, SEEK_DATA)) >= 0) {
        /* Small holes are not worth a range, and a system call, each. */
        if ((end = lseek(fd, start, SEEK_HOLE)) < 0) {
            return 0;
        }
        end = MAX(end, start + (off_t)GIB);
        add_range(ranges, start, end);
    }
    return errno == ENXIO && (end = lseek(fd, 0, SEEK_END)) > 0 ? end : 0;
}

uint64_t halite_layer_add_ranges(const struct halite_layer *layer, bool is_for_data, GArray *ranges)
{
    uint64_t bytes = g_str_equal(layer->format, "qcow2")
                         ? add_qcow2_ranges(layer->path, is_for_data, ranges)
                     : g_str_equal(layer->format, "raw") ? add_raw_ranges(layer->path, ranges)
                                                         : 0;

    if (!bytes) {
        add_range(ranges, 0, UINT64_MAX);
    }
    return bytes;
}

uint64_t halite_layer_size_bytes(const char *path)
{
    struct stat status;

    return stat(path, &status) == 0 ? (uint64_t)status.st_blocks * 512 : 0;
}

/* What an image has from an offset of the disk on, as far as `end`. */
struct extent {
    bool takes_space, hides_backing;
    uint64_t end;
};

static struct extent find_extent(struct tables *t, uint64_t at)
{
    const uint64_t *entry = find_entry(t, at);
    uint64_t unit_bytes = entry ? t->cluster_bytes : t->span_bytes;
    uint64_t descriptor = entry ? GUINT64_FROM_BE(entry[0]) : 0;
    struct extent extent = { descriptor & OFFSET_MASK, descriptor, 0 };

    /* The second word has a bit for each subcluster that is stored, then for each that is zeros. */
    if (entry && t->entry_words == 2 && !(descriptor & COMPRESSED)) {
        uint64_t bits = GUINT64_FROM_BE(entry[1]);

        unit_bytes /= bits ? SUBCLUSTER_COUNT : 1;
        bits >>= at % t->cluster_bytes / unit_bytes;
        extent.takes_space = bits & 1;
        extent.hides_backing = (bits | bits >> SUBCLUSTER_COUNT) & 1;
    }
    extent.end = at - at % unit_bytes + unit_bytes;
    return extent;
}

uint64_t halite_layer_hidden_bytes(const char *path, const char *upper)
{
    AUTO(tables) *low = tables_open(path), *high = tables_open(upper);
    uint64_t end =
        low && high ? MIN(low->l1_count * low->span_bytes, high->l1_count * high->span_bytes) : 0;
    uint64_t bytes = 0;

    for (uint64_t at = 0, next; at < end; at = next) {
        struct extent above = find_extent(high, at);

        next = above.end;
        if (above.hides_backing) {
            struct extent below = find_extent(low, at);

            next = below.takes_space ? MIN(next, below.end) : below.end;
            bytes += below.takes_space ? next - at : 0;
        }
    }
    return bytes;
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
        return halite_fail_errno_fd(err, errno, "cannot lock %s", path);
    }
    if (is_locked(fd, LOCK_WRITES, 1)) {
        return halite_fail_fd(
            err, HALITE_IO,
            "another process has %s open for writing; try again when it has finished", path);
    }
    return take_fd(&fd);
}
