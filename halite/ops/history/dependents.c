/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/dependents.h"

#include "halite/catalogue/overlays.h"
#include "halite/ops/history/saved.h"
#include "halite/virt/clone-metadata.h"
#include "halite/virt/inventory.h"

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
    return true;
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
