/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/disk/overlay.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "halite/base/io.h"
#include "halite/disk/layer-file.h"
#include "halite/disk/nbd.h"
#include "halite/disk/qemu-img.h"
#include "halite/job/interrupt.h"

enum {
    RANDOM_LETTERS = 6
};

struct overlay_maker {
    GMutex lock;        /* Held while qemu-img runs, so that the others wait for its result. */
    GHashTable *blanks; /* By target: the GBytes of an empty overlay, which never change. */
};

/* web.qcow2, and any overlay on it, give web.halite-XXXXXX.qcow2. */
char *disk_overlay_name(const char *path, const char *directory)
{
    static const char letters[] = G_CSET_A_2_Z G_CSET_a_2_z G_CSET_DIGITS;
    g_autofree char *stem = g_path_get_basename(path);
    char *end = strstr(stem, OVERLAY_MARK), random[RANDOM_LETTERS + 1] = "";
    struct stat status;

    if (end || (end = strrchr(stem, '.'))) {
        *end = '\0';
    }
    for (;;) {
        for (int i = 0; i < RANDOM_LETTERS; i++) {
            random[i] = letters[g_random_int_range(0, sizeof(letters) - 1)];
        }
        g_autofree char *name = g_strdup_printf("%s" OVERLAY_MARK "%s.qcow2", stem, random);
        g_autofree char *overlay = g_build_filename(directory, name, NULL);

        if (lstat(overlay, &status) < 0) {
            return g_steal_pointer(&overlay);
        }
    }
}

bool disk_has_overlay_name(const char *path)
{
    g_autofree char *name = g_path_get_basename(path);

    return g_pattern_match_simple("*" OVERLAY_MARK "??????.qcow2", name);
}

void disks_name_overlays(GPtrArray *disks, const char *chosen, const char *for_devices)
{
    FOR_EACH (struct halite_disk, disk, disks) {
        g_autofree char *directory = chosen ? g_canonicalize_filename(chosen, NULL)
                                     : halite_layer_is_device(halite_disk_top(disk)->path)
                                         ? g_strdup(for_devices)
                                         : g_path_get_dirname(halite_disk_top(disk)->path);

        disk->live_overlay = disk_overlay_name(halite_disk_top(disk)->path, directory);
    }
}

static bool format_overlay(const struct halite_disk *disk, const char *path,
                           struct halite_error *err)
{
    const struct halite_layer *top = halite_disk_top(disk);
    AUTO(halite_layer_file) *file =
        g_str_equal(top->format, "qcow2") ? halite_layer_file_read(top->path, IGNORE_ERROR) : NULL;
    /* Whoever chose these for a disk chose them for what the guest writes to it. */
    g_autofree char *options =
        file && file->cluster_bytes
            ? g_strdup_printf(",cluster_size=%" PRIu32 "%s%s", file->cluster_bytes,
                              file->has_extended_l2 ? ",extended_l2=on" : "",
                              file->uses_zstd ? ",compression_type=zstd" : "")
            : NULL;

    return qemu_img_create(path, disk->capacity_bytes, top, options ?: "", err) ||
           halite_fail_prefix(err, "cannot make an overlay");
}

/* An empty overlay does not depend on its own path. */
static bool format_or_copy(struct overlay_maker *maker, const struct halite_disk *disk,
                           const char *path, int fd, struct halite_error *err)
{
    g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&maker->lock);
    GBytes *blank = g_hash_table_lookup(maker->blanks, disk->target);
    char *bytes;
    size_t length;

    if (blank) {
        g_clear_pointer(&locker, g_mutex_locker_free);
        return halite_write_all(fd, g_bytes_get_data(blank, NULL), g_bytes_get_size(blank), err) ||
               halite_fail_prefix(err, "cannot make the overlay %s", path);
    }
    if (!format_overlay(disk, path, err)) {
        return false;
    }
    g_autofree char *own = g_strdup_printf("/proc/self/fd/%d", fd);

    if (g_file_get_contents(own, &bytes, &length, NULL)) {
        g_hash_table_insert(maker->blanks, g_strdup(disk->target), g_bytes_new_take(bytes, length));
    }
    return true;
}

/* Where libvirt does not change owners, QEMU can open the overlay if it could open the disk. */
static void copy_ownership(const struct halite_disk *disk, int fd)
{
    struct stat status;

    if (stat(halite_disk_top(disk)->path, &status) == 0 &&
        fchown(fd, status.st_uid, status.st_gid) == 0) {
        fchmod(fd, 0600 | (status.st_mode & S_IWGRP ? 0060 : 0));
    }
}

/* `maker` may be NULL. */
static bool make_overlay(struct overlay_maker *maker, const struct halite_disk *disk,
                         const char *path, struct halite_error *err)
{
    g_autofree char *directory = g_path_get_dirname(path);
    AUTO_CLOSE int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    AUTO_CLOSE int directory_fd = fd < 0 ? -1 : open(directory, O_RDONLY | O_CLOEXEC);

    if (fd < 0) {
        return halite_fail(
            err, HALITE_IO, "cannot make an overlay for disk %s in %s: %s; use %s--overlay-dir",
            disk->target, directory, g_strerror(errno), errno == EACCES ? "sudo, or " : "");
    }
    if (!(maker ? format_or_copy(maker, disk, path, fd, err) : format_overlay(disk, path, err)) ||
        !halite_sync(fd, err) || (directory_fd >= 0 && !halite_sync(directory_fd, err))) {
        unlink(path);
        return false;
    }
    copy_ownership(disk, fd);
    return true;
}

bool disk_make_overlay(const struct halite_disk *disk, const char *path, struct halite_error *err)
{
    return make_overlay(NULL, disk, path, err);
}

bool disks_make_overlays(const GPtrArray *disks, struct halite_error *err)
{
    return overlay_maker_run(NULL, disks, err);
}

struct overlay_maker *overlay_maker_new(void)
{
    struct overlay_maker *maker = g_new(struct overlay_maker, 1);

    g_mutex_init(&maker->lock);
    maker->blanks =
        g_hash_table_new_full(g_str_hash, g_str_equal, g_free, (GDestroyNotify)g_bytes_unref);
    return maker;
}

void overlay_maker_free(struct overlay_maker *maker)
{
    if (maker) {
        g_hash_table_unref(maker->blanks);
        g_mutex_clear(&maker->lock);
        g_free(maker);
    }
}

bool overlay_maker_run(struct overlay_maker *maker, const GPtrArray *disks,
                       struct halite_error *err)
{
    FOR_EACH (const struct halite_disk, disk, disks) {
        if (!make_overlay(maker, disk, disk->live_overlay, err)) {
            return false;
        }
    }
    return true;
}

static struct halite_nbd *open_target(const GPtrArray *layers, unsigned depth, const char *path,
                                      struct halite_error *err)
{
    struct halite_layer top = { .path = (char *)path, .format = "qcow2" };
    g_autoptr(GPtrArray) chain = g_ptr_array_new();

    g_ptr_array_add(chain, &top);
    for (guint i = depth; i < layers->len; i++) {
        g_ptr_array_add(chain, layers->pdata[i]);
    }
    return halite_nbd_open(chain, 0, true, err);
}

bool halite_disk_copy_top(const GPtrArray *layers, unsigned depth, const char *path,
                          struct halite_error *err)
{
    AUTO(halite_nbd) *from = halite_nbd_open(layers, 0, false, err);
    AUTO_FREE uint64_t *map = from ? halite_nbd_map_top(from, depth, err) : NULL;
    AUTO(halite_nbd) *to = map ? open_target(layers, depth, path, err) : NULL;

    if (!to) {
        return false;
    }
    uint64_t count = DIV_UP(halite_nbd_bytes(from), HALITE_DISK_BLOCK_BYTES);
    g_autofree uint8_t *buffer = g_malloc(HALITE_DISK_BLOCK_BYTES);

    /* One by one, so that a block of zeros takes no room. */
    for (uint64_t word = 0; word < DIV_UP(count, 64); word++) {
        if (map[word] && !interrupt_check(err)) {
            return false;
        }
        for (uint64_t bits = map[word]; bits; bits &= bits - 1) {
            uint64_t offset = (word * 64 + __builtin_ctzll(bits)) * HALITE_DISK_BLOCK_BYTES;

            if (!halite_nbd_read(from, buffer, HALITE_DISK_BLOCK_BYTES, offset, err) ||
                !halite_nbd_write(to, buffer, HALITE_DISK_BLOCK_BYTES, offset, err)) {
                return false;
            }
        }
    }
    return halite_nbd_flush(to, err);
}
