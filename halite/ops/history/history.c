/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/history.h"

#include <errno.h>

#include "halite/catalogue/overlays.h"
#include "halite/disk/stub.h"

enum {
    MAX_DESCRIPTION_BYTES = 4096
};

bool history_refresh(struct history *h, struct halite_error *err)
{
    bool is_gone;

    g_clear_pointer(&h->domain, virDomainFree);
    g_clear_pointer(&h->live, xmlFreeDoc);
    g_clear_pointer(&h->defined, xmlFreeDoc);
    if (!h->connection) {
        return true;
    }
    if (!(h->domain = virt_find(h->connection, h->catalogue->uuid, &is_gone))) {
        return is_gone || virt_fail(err, "cannot look up the domain");
    }
    g_autoptr(xmlDoc) doc = xml_of_domain(h->domain, 0, err);
    int is_persistent = doc ? virt_is_persistent(h->domain) : 0;

    if (!doc || is_persistent < 0) {
        return doc && virt_fail(err, "cannot tell whether the domain is persistent");
    }
    g_free(h->catalogue->domain);
    h->catalogue->domain = g_strdup(virDomainGetName(h->domain));
    if (!xml_find(doc, "/domain/@id")) {
        h->defined = g_steal_pointer(&doc);
        return true;
    }
    h->live = g_steal_pointer(&doc);
    return !is_persistent || (h->defined = xml_of_domain(h->domain, VIR_DOMAIN_XML_INACTIVE, err));
}

xmlDoc *history_machine(const struct history *h)
{
    return h->live ?: h->defined;
}

void history_give_name(const struct history *h, xmlDoc *doc)
{
    xmlNode *node = xml_find(doc, "/domain/name");

    if (node) {
        xml_set_text(node, h->catalogue->domain);
    }
}

char *history_top(const struct history *h, xmlDoc *doc, const char *target)
{
    xmlNode *element = doc ? disk_element(doc, target) : NULL;

    return element ? disk_element_path(h->connection, element) : NULL;
}

guint history_read_chain(const struct history *h, xmlNode *element, struct halite_disk *disk)
{
    g_autoptr(GPtrArray) chain = disk_element_chain(h->connection, element);
    guint left_out = 0;

    for (guint i = 0, next; i < chain->len; i = next) {
        const struct halite_layer *layer = chain->pdata[i];

        if (!layer->path || layer->path[0] != '/') {
            break;
        }
        if (disk) {
            halite_disk_add_layer(disk, layer->path, layer->format ?: "raw", NULL);
        }
        next = halite_catalogue_claim_of(h->catalogue, layer->path)
                   ? halite_chain_find_backing(chain, i)
                   : i + 1;
        left_out += next - i - 1;
    }
    return left_out;
}

GPtrArray *history_read_disks(const struct history *h, xmlDoc *doc, const char *xpath)
{
    GPtrArray *disks = halite_disks_new();

    XML_FOR_EACH (element, doc, xpath) {
        g_autofree char *target = xml_text(element, "target/@dev");

        g_ptr_array_add(disks, halite_disk_new(target, 0));
        history_read_chain(h, element, disks->pdata[disks->len - 1]);
    }
    return disks;
}

char *history_unused_name(const struct history *h, const char *stem)
{
    char *name = g_strdup(stem);

    for (unsigned number = 2; halite_catalogue_named(h->catalogue, name); number++) {
        g_free(name);
        name = g_strdup_printf("%s-%u", stem, number);
    }
    return name;
}

/* In UTC, so that names neither repeat nor fall out of order when the clocks go back. */
char *history_name_from_time(const struct history *h, const char *prefix, uint64_t time_us,
                             const char *suffix)
{
    g_autoptr(GDateTime) time = g_date_time_new_from_unix_utc((gint64)(time_us / G_USEC_PER_SEC));
    g_autofree char *date = g_date_time_format(time, "%FT%H-%M-%SZ");
    g_autofree char *stem = g_strconcat(prefix, date, suffix, NULL);

    return history_unused_name(h, stem);
}

bool history_can_replace(const struct history *h, const char *name)
{
    const struct halite_checkpoint *checkpoint = halite_catalogue_named(h->catalogue, name);

    return checkpoint && !checkpoint->is_deleted;
}

bool history_check_name(const struct history *h, const char *name, const char *option,
                        struct halite_error *err)
{
    return !history_can_replace(h, name)
               ? halite_catalogue_check_name(h->catalogue, name, err)
               : halite_fail(err, HALITE_INVALID,
                             "there is a checkpoint '%s' already; choose another name, or use "
                             "%s to replace it",
                             name, option);
}

struct halite_checkpoint *history_new_checkpoint(const struct history *h, const char *name,
                                                 const char *description, uint64_t created_us,
                                                 struct halite_error *err)
{
    g_autofree char *chosen = g_strdup(name) ?: history_name_from_time(h, "", created_us, "");

    if (!halite_catalogue_check_name(h->catalogue, chosen, err)) {
        return NULL;
    }
    if (description &&
        (strlen(description) > MAX_DESCRIPTION_BYTES || !g_utf8_validate(description, -1, NULL))) {
        return halite_fail_null(err, HALITE_INVALID,
                                "a description must be at most %d bytes of UTF-8",
                                MAX_DESCRIPTION_BYTES);
    }
    struct halite_checkpoint *checkpoint = halite_checkpoint_new(chosen);

    checkpoint->description = g_strdup(description);
    checkpoint->created_us = created_us;
    return checkpoint;
}

bool history_store_definition(const struct history *h, const struct halite_checkpoint *checkpoint,
                              struct halite_error *err)
{
    g_autofree char *xml = h->defined ? xml_format(h->defined) : NULL;

    return !xml ||
           halite_checkpoint_write(h->catalogue, checkpoint, HALITE_DEFINITION_FILE, xml, err);
}

void history_stamp_layers(const struct halite_checkpoint *checkpoint)
{
    FOR_EACH (const struct halite_disk, disk, checkpoint->disks) {
        halite_chain_stamp(disk->layers);
    }
}

bool overlay_record(virConnect *connection, const char *path, const char *backing,
                    struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));

    return halite_overlay_record(root, path, backing, NULL, err) || err->os_errno == EACCES;
}

/* The length of the chain if it has no such layer. */
static guint find_layer(const GPtrArray *chain, const char *path)
{
    guint at = 0;

    while (at < chain->len && !halite_layer_is_same(halite_chain_path(chain, at), path)) {
        at++;
    }
    return at;
}

bool history_define_disk(struct history *h, const char *target, xmlNode *model, const char *top,
                         struct halite_error *err)
{
    AUTO(halite_disk) *disk = halite_disk_new(target, 0);
    g_autoptr(xmlDoc) doc = xmlCopyDoc(h->defined, 1);

    history_read_chain(h, model, disk);
    guint at = find_layer(disk->layers, top);

    if (at == disk->layers->len) {
        /* A new layer, which says itself what it lies on. */
        g_autoptr(GPtrArray) beneath = halite_chain_probe(top);

        at = find_layer(disk->layers, halite_chain_path(beneath, 1));
        if (at == disk->layers->len) {
            return halite_fail(
                err, HALITE_IO,
                "cannot define the domain on %s: its backing file is not in the chain of disk %s",
                top, target);
        }
        halite_disk_add_layer(disk, top, "qcow2", NULL);
        g_ptr_array_insert(disk->layers, (gint)at,
                           g_ptr_array_steal_index(disk->layers, disk->layers->len - 1));
    }
    g_ptr_array_remove_range(disk->layers, 0, at);
    disk_element_set_chain(disk_element(doc, target), disk->layers);
    return xml_define(h->connection, doc, err) && history_refresh(h, err);
}
