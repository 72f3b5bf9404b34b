/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A file's name is a hash, so any XML that has that text in it is taken to need the file. */
#include "halite/ops/transfer/pulled-media.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/file.h>

#include "halite/catalogue/image-file.h"
#include "halite/ops/merge/external-users.h"
#include "halite/virt/inventory.h"

#define MEDIA_DIRECTORY "media"
#define OUR_NAME "^[0-9a-f]{64}(-[0-9]+\\.qcow2)?\\z"

char *pulled_media_path(const struct history *h, const struct halite_part *part)
{
    g_autofree char *hash = halite_hash_format(part->object.hash);

    if (part->kind == HALITE_PART_FILE) {
        return g_build_filename(h->root, MEDIA_DIRECTORY, hash, NULL);
    }
    return g_strdup_printf("%s/" MEDIA_DIRECTORY "/%s-%" PRIu64 ".qcow2", h->root, hash,
                           part->digest.disk_bytes);
}

static bool has_file(const char *path, const struct halite_object *wanted)
{
    g_autoptr(GMappedFile) file = g_mapped_file_new(path, false, NULL);
    struct halite_object found = { .bytes = file ? g_mapped_file_get_length(file) : 0 };

    halite_hash(found.bytes ? g_mapped_file_get_contents(file) : "", found.bytes, found.hash);
    return file && halite_object_equal(&found, wanted);
}

bool pulled_media_have(const struct history *h, const struct halite_part *part)
{
    g_autofree char *path = pulled_media_path(h, part);
    struct halite_layer layer = { .path = path, .format = "qcow2" };
    g_autoptr(GPtrArray) layers = g_ptr_array_new();

    if (part->kind == HALITE_PART_FILE) {
        return has_file(path, &part->object);
    }
    g_ptr_array_add(layers, &layer);
    g_autofree char *wanted = halite_digest_format(&part->digest);
    g_autofree char *found =
        access(path, F_OK) == 0 ? halite_digest_of(layers, 0, NULL, IGNORE_ERROR) : NULL;

    return g_strcmp0(found, wanted) == 0;
}

static int lock_directory(const struct history *h, int how)
{
    g_autofree char *path = g_build_filename(h->root, MEDIA_DIRECTORY, NULL);
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    return fd >= 0 && flock(fd, how) == 0 ? take_fd(&fd) : -1;
}

int pulled_media_hold(const struct history *h)
{
    return lock_directory(h, LOCK_SH);
}

/* Takes out of the names those that `xml` has, and frees that. Returns whether there was any. */
static bool keep_named(GPtrArray *names, char *xml)
{
    g_autofree char *owned = xml;

    for (guint i = names->len; owned && i-- > 0;) {
        if (strstr(owned, names->pdata[i])) {
            g_ptr_array_remove_index_fast(names, i);
        }
    }
    return owned;
}

static bool keep_for_domain(void *names, const char *xml, G_GNUC_UNUSED const char *reason,
                            G_GNUC_UNUSED struct halite_error *err)
{
    return keep_named(names, g_strdup(xml));
}

static bool keep_for_checkpoint(GPtrArray *names, const struct halite_catalogue *catalogue,
                                const struct halite_checkpoint *checkpoint)
{
    struct halite_error err;

    if (!keep_named(names,
                    halite_checkpoint_read(catalogue, checkpoint, HALITE_DEFINITION_FILE, &err)) &&
        err.os_errno != ENOENT) {
        return false;
    }
    g_autofree char *path =
        checkpoint->memory ? halite_memory_path(catalogue, checkpoint->memory) : NULL;
    AUTO(image_file) *image = path ? image_file_open_index(path, &err) : NULL;

    return !path || (image && image->file->libvirt &&
                     keep_named(names, g_strdup(image->file->libvirt->xml)));
}

/* Layers that outlast their checkpoints may be a saved guest's, whose file we cannot see. */
static bool keep_for_catalogue(GPtrArray *names, const struct history *h, const char *uuid)
{
    AUTO(halite_catalogue) *catalogue =
        halite_catalogue_open(h->root, uuid, HALITE_PEEK, IGNORE_ERROR);
    g_autoptr(virDomain) domain = virt_find(h->connection, uuid, NULL);
    bool is_sure = catalogue && (domain || catalogue->checkpoints->len || !catalogue->claims->len);

    for (guint i = 0; is_sure && names->len && i < catalogue->checkpoints->len; i++) {
        is_sure = keep_for_checkpoint(names, catalogue, catalogue->checkpoints->pdata[i]);
    }
    return is_sure;
}

void pulled_media_tidy(const struct history *h)
{
    bool is_gone = h->connection && !h->domain && !h->catalogue->checkpoints->len;
    AUTO_CLOSE int lock = is_gone ? lock_directory(h, LOCK_EX | LOCK_NB) : -1;
    g_autofree char *directory = g_build_filename(h->root, MEDIA_DIRECTORY, NULL);
    g_autoptr(GDir) listing = lock < 0 ? NULL : g_dir_open(directory, 0, NULL);
    g_autoptr(GPtrArray) names = g_ptr_array_new_with_free_func(g_free);

    for (const char *name; listing && (name = g_dir_read_name(listing));) {
        if (g_regex_match_simple(OUR_NAME, name, G_REGEX_RAW, 0)) {
            g_ptr_array_add(names, g_strdup(name));
        }
    }
    g_autoptr(GPtrArray) uuids = names->len ? halite_catalogue_list(h->root, IGNORE_ERROR) : NULL;
    AUTO(external_users) *external_users = uuids ? external_users_find(h, IGNORE_ERROR) : NULL;
    bool is_sure = external_users;

    for (guint i = 0; is_sure && i < uuids->len; i++) {
        is_sure = keep_for_catalogue(names, h, uuids->pdata[i]);
    }
    is_sure =
        is_sure && virt_for_each_xml(h->connection, NULL, keep_for_domain, names, IGNORE_ERROR);
    for (guint i = 0; is_sure && i < names->len; i++) {
        g_autofree char *path = g_build_filename(directory, names->pdata[i], NULL);

        if (!external_users_reason(external_users, path)) {
            unlink(path);
        }
    }
}
