/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/park/saved-image.h"

#include <stdio.h>
#include <sys/stat.h>

#include "halite/catalogue/image-file.h"
#include "halite/read/verify.h"
#include "halite/virt/save-file.h"

#define QEMU_BYTES (64 * MIB)

char *saved_image_stamp(const char *path)
{
    struct stat status;

    return stat(path, &status) < 0
               ? NULL
               : g_strdup_printf("%ju:%jd:%jd.%09ld", (uintmax_t)status.st_ino,
                                 (intmax_t)status.st_size, (intmax_t)status.st_ctim.tv_sec,
                                 status.st_ctim.tv_nsec);
}

/* `info` is NULL for what is not read in place. */
static struct saved_image_needs find_needs(xmlDoc *doc, const struct halite_image_info *info)
{
    struct saved_image_needs needs = { .memory_bytes = QEMU_BYTES };
    g_autofree char *kib = xml_text(doc, "/domain/memory");

    if (xml_find(doc, "/domain/memoryBacking/hugepages")) {
        return needs;
    }
    if (!info || xml_find(doc, "/domain/memoryBacking/*[self::locked or "
                               "self::allocation[@mode = 'immediate']]")) {
        needs.memory_bytes += g_ascii_strtoull(kib ?: "0", NULL, 10) * KIB;
        return needs;
    }
    for (uint32_t i = 0; i < info->block_count; i++) {
        *(i < info->own_block_count ? &needs.memory_bytes : &needs.template_bytes) +=
            (uint64_t)halite_block_info_pages(&info->blocks[i]) * HALITE_PAGE_BYTES;
    }
    return needs;
}

/*
 * A file that libvirt has compressed, a stock stream, and a clone's image that refers to its
 * template are loaded in full before the guest runs. Damage fails the start, and the file stays.
 */
bool saved_image_check(const char *path, const char *stamp, struct saved_image_needs *needs,
                       struct halite_error *err)
{
    g_autofree char *now = saved_image_stamp(path);
    AUTO(save_file) *file = save_file_open(path, err);

    if (!file) {
        return false;
    }
    bool is_plain =
        file->header->format == HALITE_LIBVIRT_RAW || file->header->format == HALITE_LIBVIRT_SPARSE;
    AUTO(image_file) *image = is_plain ? image_file_open_index(path, err) : NULL;
    const struct halite_image_info *info = image ? halite_reader_info(image->reader) : NULL;

    if (needs) {
        *needs = find_needs(file->doc, info);
    }
    if (!info) {
        return !is_plain || err->code == HALITE_FOREIGN;
    }
    return g_strcmp0(now, stamp) == 0 || info->ancestor_count ||
           halite_verify(image->reader, NULL, err) || halite_fail_prefix(err, "%s", path);
}

char *saved_image_kept_path(const char *path)
{
    return g_strconcat(path, ".parked", NULL);
}

void saved_image_let_go(const char *path)
{
    g_autofree char *kept = saved_image_kept_path(path);

    if (*path) {
        unlink(kept);
    }
}

/* Not every file system has links, and the guest is to wake all the same. */
void saved_image_keep(const char *path)
{
    g_autofree char *kept = saved_image_kept_path(path);
    struct stat first, second;

    if (stat(path, &first) == 0 && (stat(kept, &second) < 0 || second.st_ino != first.st_ino)) {
        unlink(kept);
        G_GNUC_UNUSED int status = link(path, kept);
    }
}

char *saved_image_set_aside(const char *path)
{
    g_autofree char *kept = saved_image_kept_path(path);
    g_autofree char *aside =
        g_strdup_printf("%s.lost-%" G_GINT64_FORMAT, path, g_get_real_time() / G_USEC_PER_SEC);

    return rename(kept, aside) == 0 ? g_steal_pointer(&aside) : NULL;
}
