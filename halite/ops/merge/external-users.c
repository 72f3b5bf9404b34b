/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Nothing records where checkpoint files are, but each has an overlay on its frozen disks, for
 * virsh restore. Every overlay that can be found counts, whoever made it: those on Halite's record,
 * those in the directories of our layers, and those in libvirt's pools.
 */
#include "halite/ops/merge/external-users.h"

#include <errno.h>

#include "halite/catalogue/overlays.h"
#include "halite/ops/history/saved.h"
#include "halite/virt/inventory.h"

#define IMAGES "//disk | //backingStore | //mirror | //nvram[source]"

struct external_users {
    const struct history *history;
    GHashTable *reasons; /* By the identity of the layer. */
    GHashTable *seen;    /* The identities of our own layers, and of what has been looked into. */
};

/* Also keeps all that lies beneath it. */
G_GNUC_PRINTF(3, 4)
static void keep(struct external_users *users, const char *path, const char *format, ...)
{
    if (!path || external_users_reason(users, path)) {
        return;
    }
    g_autoptr(GPtrArray) chain = halite_chain_probe(path);
    va_list args;

    va_start(args, format);
    g_autofree char *reason = g_strdup_vprintf(format, args);
    va_end(args);

    FOR_EACH (struct halite_layer, layer, chain) {
        char *identity = halite_layer_identity(layer->path);

        if (identity && !g_hash_table_contains(users->reasons, identity)) {
            g_hash_table_insert(users->reasons, g_steal_pointer(&identity), g_strdup(reason));
        }
        g_free(identity);
    }
}

static void keep_element(struct external_users *users, xmlNode *element, const char *reason)
{
    virConnect *connection = users->history->connection;
    g_autofree char *path = disk_element_path(connection, element);

    keep(users, path, "%s", reason);
    /* We cannot read the headers of other formats ourselves. */
    if (xml_find(element, "(driver | format)/@type[. != 'qcow2' and . != 'raw']")) {
        g_autoptr(GPtrArray) chain = disk_element_chain(connection, element);

        FOR_EACH (struct halite_layer, layer, chain) {
            keep(users, layer->path, "%s", reason);
        }
    }
}

static void keep_all(struct external_users *users, void *from, const char *xpath,
                     const char *reason)
{
    XML_FOR_EACH (element, from, xpath) {
        keep_element(users, element, reason);
    }
}

static bool keep_described(void *users, const char *xml, const char *reason,
                           struct halite_error *err)
{
    g_autoptr(xmlDoc) doc = xml_parse(xml, err);

    keep_all(users, doc, IMAGES, reason);
    return doc;
}

static bool is_on(const struct history *h, xmlDoc *doc, const struct halite_claim *claim)
{
    g_autofree char *top = history_top(h, doc, claim->target);

    return !doc || halite_layer_is_same(top, claim->path);
}

/* Whether the domain has this layer on top, now and at its next boot. */
static bool is_in_place(const struct history *h, const struct halite_claim *claim)
{
    return claim && claim->target && h->domain && is_on(h, h->live, claim) &&
           is_on(h, h->defined, claim);
}

/* Those of the domain's disks that we cannot move to another chain. */
static void keep_own_disks(struct external_users *users, xmlDoc *doc)
{
    const struct history *h = users->history;
    bool is_saved = history_is_saved(h);

    XML_FOR_EACH (element, doc, DISKS_WITH_SOURCE) {
        g_autofree char *target = xml_text(element, "target/@dev");
        g_autofree char *top = disk_element_path(h->connection, element);
        const struct halite_claim *claim = halite_catalogue_claim_of(h->catalogue, top);
        g_autofree char *reason = NULL;

        if (is_saved) {
            reason = g_strdup("the domain has been saved with it, and has not run since");
        } else if (xml_find(element, "mirror")) {
            reason = g_strdup_printf("disk %s has a block job", target);
        } else if (!is_in_place(h, claim) || !g_str_equal(claim->target, target)) {
            reason = g_strdup_printf("the domain's disk %s uses %s", target, top ?: "it");
        } else {
            continue;
        }
        keep_all(users, element, ". | .//backingStore | mirror", reason);
    }
}

static void keep_pinned_claims(struct external_users *users)
{
    const struct halite_catalogue *catalogue = users->history->catalogue;

    FOR_EACH (const struct halite_claim, claim, catalogue->claims) {
        AUTO(halite_layer_file) *file = halite_layer_file_read(claim->path, IGNORE_ERROR);

        if (claim->target && !is_in_place(users->history, claim)) {
            keep(users, claim->path, "the domain's former disk %s has its latest data in %s",
                 claim->target, claim->path);
        } else if (!users->history->live && halite_layer_is_open(claim->path)) {
            /* As when the domain has migrated to a host that shares the storage. */
            keep(users, claim->path, "a QEMU has %s open", claim->path);
        } else if (file && (file->snapshot_count || file->has_bitmaps)) {
            keep(users, claim->path, "%s has %s", claim->path,
                 file->snapshot_count ? "internal snapshots" : "the bitmaps of a backup");
        }
    }
    FOR_EACH (const struct halite_hold, hold, catalogue->holds) {
        if (access(hold->file, F_OK) == 0 || errno != ENOENT) {
            keep(users, hold->layer, "%s needs it", hold->file);
        }
    }
}

static void keep_catalogue(struct external_users *users, const struct halite_catalogue *other)
{
    FOR_EACH (const struct halite_checkpoint, checkpoint, other->checkpoints) {
        FOR_EACH (struct halite_disk, disk, checkpoint->disks) {
            FOR_EACH (struct halite_layer, layer, disk->layers) {
                keep(users, layer->path, "%s@%s needs it", other->domain, checkpoint->name);
            }
        }
    }
    FOR_EACH (struct halite_claim, claim, other->claims) {
        keep(users, claim->path, "the catalogue of '%s' needs it", other->domain);
    }
}

static bool keep_other_catalogues(struct external_users *users, struct halite_error *err)
{
    const struct history *h = users->history;
    g_autoptr(GPtrArray) uuids = halite_catalogue_list(h->root, err);

    FOR_EACH (const char, uuid, uuids) {
        if (g_str_equal(uuid, h->catalogue->uuid)) {
            continue;
        }
        AUTO(halite_catalogue) *other = halite_catalogue_open(h->root, uuid, HALITE_PEEK, err);

        if (!other) {
            return false;
        }
        keep_catalogue(users, other);
    }
    return uuids;
}

static bool mark_seen(struct external_users *users, const char *path)
{
    char *identity = halite_layer_identity(path);

    return identity && g_hash_table_add(users->seen, identity);
}

static void keep_backing_of(struct external_users *users, const char *path, const char *whose)
{
    AUTO(halite_layer_file) *file =
        mark_seen(users, path) ? halite_layer_file_read(path, IGNORE_ERROR) : NULL;

    if (file && file->backing && *file->backing == '/') {
        keep(users, file->backing, "it is the backing file of %s, which %s", path, whose);
    }
}

/* Devices only where they are a pool's volumes: those of /dev may spin up, or wait for a medium. */
static void keep_backing_in(struct external_users *users, const char *directory, bool has_devices)
{
    g_autoptr(GDir) listing = mark_seen(users, directory) ? g_dir_open(directory, 0, NULL) : NULL;

    for (const char *name; listing && (name = g_dir_read_name(listing));) {
        g_autofree char *path = g_build_filename(directory, name, NULL);

        if (has_devices || g_file_test(path, G_FILE_TEST_IS_REGULAR)) {
            keep_backing_of(users, path, "may belong to a checkpoint file or to another guest");
        }
    }
}

/* By their directories, since libvirt lists only the volumes that it saw at its last refresh. */
static bool keep_pools(struct external_users *users, struct halite_error *err)
{
    g_autoptr(GPtrArray) pools = virt_list_pools(users->history->connection, err);

    FOR_EACH (xmlDoc, pool, pools) {
        g_autofree char *directory = xml_text(pool, "/pool/target/path");

        if (directory) {
            keep_backing_in(users, directory, xml_find(pool, "/pool[@type = 'logical']"));
        }
    }
    return pools;
}

static bool keep_overlays(struct external_users *users, struct halite_error *err)
{
    const GPtrArray *claims = users->history->catalogue->claims;
    g_autoptr(GPtrArray) recorded = halite_overlays_list(users->history->root, err);

    FOR_EACH (struct halite_claim, claim, claims) {
        mark_seen(users, claim->path);
    }
    FOR_EACH (const struct halite_overlay, overlay, recorded) {
        keep_backing_of(users, overlay->path, "belongs to a clone or to a checkpoint file");
        keep(
            users, overlay->backing,
            "it was the backing file of %s, whose file system is not mounted or is another host's; "
            "if that is gone for good, remove the file that names it from %s/overlays",
            overlay->path, users->history->root);
    }
    FOR_EACH (struct halite_claim, claim, claims) {
        g_autofree char *directory = g_path_get_dirname(claim->path);

        keep_backing_in(users, directory, false);
    }
    return recorded && (!users->history->connection || keep_pools(users, err));
}

struct external_users *external_users_find(const struct history *h, struct halite_error *err)
{
    AUTO(external_users) *users = g_new(struct external_users, 1);

    users->history = h;
    users->reasons = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    users->seen = string_set_new();
    /* The first reason is the one that is reported, so the more helpful come first. */
    if ((h->connection &&
         !virt_for_each_xml(h->connection, h->catalogue->uuid, keep_described, users, err)) ||
        !keep_other_catalogues(users, err)) {
        return NULL;
    }
    keep_pinned_claims(users);
    keep_own_disks(users, h->live);
    keep_own_disks(users, h->defined);
    return keep_overlays(users, err) ? TAKE(users) : NULL;
}

void external_users_free(struct external_users *external_users)
{
    if (external_users) {
        g_hash_table_unref(external_users->reasons);
        g_hash_table_unref(external_users->seen);
        g_free(external_users);
    }
}

const char *external_users_reason(const struct external_users *external_users, const char *path)
{
    g_autofree char *identity = halite_layer_identity(path);

    return identity ? g_hash_table_lookup(external_users->reasons, identity) : NULL;
}
