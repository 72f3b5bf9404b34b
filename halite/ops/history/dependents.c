/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/dependents.h"

#include <errno.h>

#include "halite/catalogue/overlays.h"
#include "halite/ops/history/saved.h"
#include "halite/virt/clone-metadata.h"
#include "halite/virt/inventory.h"
#include "halite/virt/paths.h"
#include "halite/virt/save-file.h"

/* What we may not read is another user's, whose clones have no key to our templates. */
static bool may_hide_a_save(int os_errno)
{
    return os_errno && os_errno != ENOENT && os_errno != ENOTDIR && os_errno != EACCES;
}

static bool add_managed_saves(GPtrArray *files, bool is_session, GHashTable *skipped,
                              struct halite_error *err)
{
    g_autofree char *directory = path_of_managed_saves(is_session);
    g_autoptr(GDir) listing = g_dir_open(directory, 0, NULL);

    if (!listing && may_hide_a_save(errno)) {
        return halite_fail_errno(err, errno, "cannot read %s", directory);
    }
    for (const char *name; listing && (name = g_dir_read_name(listing));) {
        if (!g_str_has_suffix(name, MANAGED_SAVE_SUFFIX)) {
            continue;
        }
        g_autofree char *path = g_build_filename(directory, name, NULL);
        g_autofree char *domain = g_strndup(name, strlen(name) - strlen(MANAGED_SAVE_SUFFIX));

        if (skipped && g_hash_table_contains(skipped, domain)) {
            continue;
        }
        struct save_file *file = save_file_open_any(path, err);

        if (file) {
            g_ptr_array_add(files, file);
        } else if (may_hide_a_save(err->os_errno)) {
            return false;
        }
    }
    return true;
}

GPtrArray *dependents_list_managed_saves(GHashTable *skipped, struct halite_error *err)
{
    g_autoptr(GPtrArray) files = g_ptr_array_new_with_free_func((GDestroyNotify)save_file_free);

    return add_managed_saves(files, false, skipped, err) &&
                   add_managed_saves(files, true, skipped, err)
               ? g_steal_pointer(&files)
               : halite_fail_prefix_null(err, "cannot tell which clones are saved");
}

/* One may hold only what differs from the template. */
static bool check_managed_saves(const struct history *h, const struct halite_checkpoint *checkpoint,
                                struct halite_error *err)
{
    g_autoptr(GPtrArray) files = dependents_list_managed_saves(NULL, err);

    FOR_EACH (const struct save_file, file, files) {
        g_autofree char *id = xml_text(file->doc, CLONE_MARK "/@checkpoint");

        /* It loses its place in `clones` if it runs on another connection while more are made. */
        if (g_strcmp0(id, checkpoint->id) == 0 ||
            g_ptr_array_find_with_equal_func(checkpoint->clones, file->uuid, g_str_equal, NULL)) {
            return halite_fail(err, HALITE_INVALID,
                               "cannot delete %s@%s, which the saved clone '%s' needs; remove %s "
                               "if that guest is no longer wanted, or use 'halite delete --force', "
                               "and it goes with its last clone",
                               h->catalogue->domain, checkpoint->name, file->name, file->path);
        }
    }
    return files;
}

bool dependents_check_clones(const struct history *h, const struct halite_checkpoint *checkpoint,
                             struct halite_error *err)
{
    FOR_EACH (const char, uuid, checkpoint->clones) {
        bool is_gone;
        g_autoptr(virDomain) clone = virt_find(h->connection, uuid, &is_gone);

        if (!is_gone) {
            return halite_fail(err, HALITE_INVALID,
                               "cannot delete %s@%s, which has the clone '%s'; remove the clone "
                               "first, or use 'halite delete --force', and it goes with its last "
                               "clone",
                               h->catalogue->domain, checkpoint->name,
                               clone ? virDomainGetName(clone) : uuid);
        }
    }
    return !checkpoint->clones->len || check_managed_saves(h, checkpoint, err);
}

/* A checkpoint keeps a copy of a read-only disk that was deleted, and a restore may define that. */
bool dependents_check_definition(const struct history *h,
                                 const struct halite_checkpoint *checkpoint,
                                 struct halite_error *err)
{
    g_autofree char *directory = halite_checkpoint_path(h->catalogue, checkpoint, NULL);

    XML_FOR_EACH (file, h->defined, "//source/@file") {
        g_autofree char *path = xml_text(file, ".");

        if (g_str_has_prefix(path, directory)) {
            return halite_fail(
                err, HALITE_INVALID,
                "cannot delete %s@%s: it holds %s, which the domain's next boot needs; copy that "
                "elsewhere and name the copy with 'virsh edit', or detach the disk",
                h->catalogue->domain, checkpoint->name, path);
        }
    }
    return true;
}

static bool check_not_named(void *part, const char *xml, const char *reason,
                            struct halite_error *err)
{
    return !strstr(xml, part) || halite_fail(err, HALITE_INVALID, "%s", reason);
}

bool dependents_use_files(const struct history *h, const struct halite_checkpoint *checkpoint)
{
    /* XML escapes nothing in this part of their paths. */
    g_autofree char *part = g_strconcat("/", checkpoint->id, "/", NULL);

    return !virt_for_each_xml(h->connection, NULL, check_not_named, part, IGNORE_ERROR);
}

/* One whose file system is not mounted may be a saved guest's. */
static char *backing_if_saved(const struct halite_overlay *overlay)
{
    AUTO(halite_layer_file) *file = history_layer_is_saved(overlay->path)
                                        ? halite_layer_file_read(overlay->path, IGNORE_ERROR)
                                        : NULL;

    return g_strdup(file ? file->backing : overlay->backing);
}

bool dependents_have_saved_clone(const struct history *h,
                                 const struct halite_checkpoint *checkpoint)
{
    if (!checkpoint->clones->len) {
        return false;
    }
    g_autoptr(GPtrArray) overlays = halite_overlays_list(h->root, IGNORE_ERROR);

    FOR_EACH (const struct halite_overlay, overlay, overlays) {
        g_autofree char *backing = halite_catalogue_claim_of(h->catalogue, overlay->path)
                                       ? NULL
                                       : backing_if_saved(overlay);

        FOR_EACH (const struct halite_disk, disk, backing ? checkpoint->disks : NULL) {
            if (halite_layer_is_same(backing, halite_disk_top(disk)->path)) {
                return true;
            }
        }
    }
    return !overlays;
}

bool dependents_check_overlays(const struct history *h, const struct halite_checkpoint *checkpoint,
                               struct halite_error *err)
{
    if (!checkpoint->clones->len) {
        return true;
    }
    g_autoptr(GPtrArray) overlays = halite_overlays_list(h->root, err);

    FOR_EACH (const struct halite_overlay, overlay, overlays) {
        if (g_str_equal(overlay->template, checkpoint->id)) {
            return halite_fail(
                err, HALITE_INVALID,
                "the clone whose disk is %s may have a managed save that needs them; "
                "if that guest is no longer wanted, remove %s",
                overlay->path,
                overlay->backing ? "that disk on its host, or the file that names "
                                   "it in the catalogue's directory overlays"
                                 : "that disk");
        }
    }
    return overlays;
}

GPtrArray *dependents_list_clones(const struct history *h,
                                  const struct halite_checkpoint *checkpoint)
{
    GPtrArray *clones = g_ptr_array_new_with_free_func((GDestroyNotify)(void *)virDomainFree);

    FOR_EACH (const char, uuid, checkpoint->clones) {
        virDomain *clone = virt_find(h->connection, uuid, NULL);

        if (clone) {
            g_ptr_array_add(clones, clone);
        }
    }
    return clones;
}

char *dependents_find_template(virConnect *connection, xmlDoc *doc)
{
    g_autofree char *uuid = doc ? xml_text(doc, CLONE_MARK "/@domain") : NULL;
    g_autofree char *id = uuid ? xml_text(doc, CLONE_MARK "/@checkpoint") : NULL;
    g_autofree char *root = id ? halite_catalogue_root(virt_is_session(connection)) : NULL;
    AUTO(halite_catalogue) *catalogue =
        root ? halite_catalogue_open(root, uuid, HALITE_PEEK, IGNORE_ERROR) : NULL;
    const struct halite_checkpoint *checkpoint =
        catalogue ? halite_catalogue_find(catalogue, id) : NULL;

    if (checkpoint) {
        return g_strconcat(catalogue->domain, "@", checkpoint->name, NULL);
    }
    return doc ? xml_text(doc, CLONE_MARK "/@template") : NULL;
}
