/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/media.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "halite/base/output.h"
#include "halite/virt/open-files.h"
#include "halite/virt/save-file.h"

#define STEM "medium-"
#define MEDIA DISKS_WITH_SOURCE "[readonly]"

static bool copy(const char *from, const char *to, struct halite_error *err)
{
    AUTO_CLOSE int fd = open(from, O_RDONLY | O_CLOEXEC);
    struct stat status;

    if (fd < 0 || fstat(fd, &status) < 0) {
        return halite_fail_errno(err, errno, "cannot read %s", from);
    }
    AUTO(halite_output) *output = halite_output_open(to, err);

    if (!output || !file_append(halite_output_fd(output), to, fd, 0, err)) {
        return false;
    }
    /* Where libvirt does not change owners, QEMU can open the copy if it could open the image. */
    if (fchown(halite_output_fd(output), status.st_uid, status.st_gid) == 0) {
        fchmod(halite_output_fd(output), status.st_mode & (S_IRUSR | S_IRGRP | S_IROTH));
    }
    return halite_output_commit(output, err);
}

static bool is_copy(const struct history *h, const char *path)
{
    g_autofree char *name = g_path_get_basename(path);

    return g_str_has_prefix(path, h->root) && g_str_has_prefix(name, STEM);
}

/* The same for an image and all its copies, so that checkpoints can share one. */
static char *name_copy(const struct history *h, const char *path, const char *handle)
{
    struct stat status;

    if (is_copy(h, path)) {
        return g_path_get_basename(path);
    }
    return stat(handle, &status) < 0
               ? g_strdup(STEM)
               : g_strdup_printf(STEM "%jx-%jx-%jx.%lx", (uintmax_t)status.st_ino,
                                 (uintmax_t)status.st_size, (uintmax_t)status.st_mtim.tv_sec,
                                 status.st_mtim.tv_nsec);
}

static bool link_earlier(const struct halite_catalogue *catalogue, const char *name, const char *to)
{
    for (guint i = catalogue->checkpoints->len; i > 0; i--) {
        g_autofree char *from =
            halite_checkpoint_path(catalogue, catalogue->checkpoints->pdata[i - 1], name);

        if (link(from, to) == 0) {
            return true;
        }
    }
    return false;
}

static bool keep(const struct history *h, const struct halite_checkpoint *checkpoint,
                 const struct lost_image *image, GHashTable *copies, struct halite_error *err)
{
    if (g_hash_table_contains(copies, image->path)) {
        return true;
    }
    g_autofree char *name = name_copy(h, image->path, image->handle);
    g_autofree char *directory = halite_checkpoint_path(h->catalogue, checkpoint, NULL);
    char *path = halite_checkpoint_path(h->catalogue, checkpoint, name);

    g_hash_table_insert(copies, g_strdup(image->path), path);
    if (!halite_checkpoint_make_directory(h->catalogue, checkpoint, err)) {
        return false;
    }
    if (link_earlier(h->catalogue, name, path) ||
        (is_copy(h, image->path) && link(image->path, path) == 0)) {
        return halite_layer_sync(directory, err);
    }
    if (!copy(image->handle, path, err)) {
        return halite_fail_prefix(err, "cannot keep a copy of %s, which has been deleted",
                                  image->path);
    }
    progress_note(
        "%s has been deleted or replaced since the guest opened it, so the checkpoint keeps "
        "a copy",
        image->path);
    return true;
}

GHashTable *media_keep(const struct history *h, const struct halite_checkpoint *checkpoint,
                       struct halite_error *err)
{
    g_autoptr(GPtrArray) lost = open_files_find_lost(h->domain, h->live, err);
    g_autoptr(GHashTable) copies = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);

    if (!lost) {
        return NULL;
    }
    FOR_EACH (const struct lost_image, image, lost) {
        if (!keep(h, checkpoint, image, copies, err)) {
            return NULL;
        }
    }
    XML_FOR_EACH (source, h->live, MEDIA "//source/@file") {
        g_autofree char *path = xml_text(source, ".");

        if (is_copy(h, path) &&
            !keep(h, checkpoint, &(struct lost_image){ path, path }, copies, err)) {
            return NULL;
        }
    }
    return g_steal_pointer(&copies);
}

/* The headers of the copies name the old files, so the whole chain is listed. */
static void redirect_disk(const struct history *h, GHashTable *copies, xmlNode *element)
{
    g_autofree char *target = xml_text(element, "target/@dev");
    g_autofree char *saved = disk_element_path(h->connection, element);
    g_autofree char *live = history_top(h, h->live, target);
    AUTO(halite_disk) *disk = halite_disk_new(target, 0);
    bool has_copy = false;

    /* The medium may have been changed meanwhile. */
    if (live && g_strcmp0(saved, live) == 0) {
        history_read_chain(h, disk_element(h->live, target), disk);
    }
    FOR_EACH (struct halite_layer, layer, disk->layers) {
        const char *path = g_hash_table_lookup(copies, layer->path);

        if (path) {
            g_free(layer->path);
            layer->path = g_strdup(path);
            has_copy = true;
        }
    }
    if (has_copy) {
        disk_element_set_chain(element, disk->layers);
    }
}

void media_redirect(const struct history *h, GHashTable *copies, xmlDoc *machine)
{
    XML_FOR_EACH (element, g_hash_table_size(copies) ? machine : NULL, MEDIA) {
        redirect_disk(h, copies, element);
    }
}
