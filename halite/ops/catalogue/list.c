/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/catalogue/list.h"

#include "halite/catalogue/memory.h"
#include "halite/ops/history/dependents.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/report.h"
#include "halite/ops/merge/external-users.h"
#include "halite/ops/merge/merge.h"
#include "halite/ops/transfer/inventory.h"
#include "halite/virt/clone-metadata.h"
#include "halite/virt/inventory.h"

/* About what is freed when its checkpoint goes. `users` may be NULL. */
static uint64_t freed_by_layer(const struct node *node, const struct external_users *users)
{
    if (!node->is_claimed || node->target || node->top_count > 1 || node->overlays->len > 1 ||
        (users && external_users_reason(users, node->layer.path))) {
        return 0;
    }
    const struct node *overlay = node->overlays->len ? node->overlays->pdata[0] : NULL;

    if (!overlay) {
        return node->is_original ? 0 : halite_layer_size_bytes(node->layer.path);
    }
    /* The first disk takes in the layer above only when that is the guest's; a pulled one never. */
    return (node->is_original ? !overlay->target : !node->backing)
               ? 0
               : halite_layer_hidden_bytes(node->layer.path, overlay->layer.path);
}

static void add_disks(json_object *entry, const struct halite_checkpoint *checkpoint,
                      bool is_remote)
{
    json_object *list = json_add_array(entry, "disks");

    FOR_EACH (const struct halite_disk, disk, checkpoint->disks) {
        g_autoptr(GPtrArray) paths = g_ptr_array_new();
        json_object *object = json_append_object(list);

        FOR_EACH (struct halite_layer, layer, disk->layers) {
            g_ptr_array_add(paths, layer->path);
        }
        json_add_text(object, "target", disk->target);
        if (is_remote) {
            json_add_number(object, "capacity_bytes", disk->capacity_bytes);
        } else {
            json_add_texts(object, "layers", paths);
        }
    }
    json_add_texts(entry, "left_out", checkpoint->left_out);
}

static const char *state_of(virDomain *domain)
{
    switch (virt_state(domain)) {
    case VIR_DOMAIN_NOSTATE:
        return "unknown";
    case VIR_DOMAIN_SHUTOFF:
        return "shut off";
    case VIR_DOMAIN_PAUSED:
        return "paused";
    default:
        return "running";
    }
}

static void add_clone(json_object *list, virDomain *clone)
{
    json_object *entry = json_append_object(list);

    json_add_text(entry, "name", virDomainGetName(clone));
    json_add_text(entry, "uuid", virt_uuid(clone).text);
    json_add_text(entry, "state", state_of(clone));
    json_add_flag(entry, "ephemeral", virt_is_persistent(clone) == 0);
}

static void add_clones(json_object *list, const struct history *h,
                       const struct halite_checkpoint *checkpoint)
{
    g_autoptr(GPtrArray) clones = dependents_list_clones(h, checkpoint);

    FOR_EACH (virDomain, clone, clones) {
        add_clone(list, clone);
    }
}

static void add_checkpoints(json_object *list, const struct history *h)
{
    const struct halite_catalogue *catalogue = h->catalogue;
    AUTO(graph) *graph = history_graph(h);
    AUTO(external_users) *users =
        catalogue->claims->len ? external_users_find(h, IGNORE_ERROR) : NULL;
    AUTO(memory_files) *memory = memory_files_new(catalogue);

    FOR_EACH (const struct halite_checkpoint, checkpoint, catalogue->checkpoints) {
        g_autofree char *file =
            checkpoint->memory ? halite_memory_path(catalogue, checkpoint->memory) : NULL;
        uint64_t size_bytes = file ? halite_layer_size_bytes(file) : 0;
        uint64_t frees_bytes = memory_freed_bytes(memory, checkpoint);
        json_object *entry = json_append_object(list);

        FOR_EACH (struct halite_disk, disk, checkpoint->disks) {
            const char *top = halite_disk_top(disk)->path;
            const struct halite_claim *claim = halite_catalogue_claim_of(catalogue, top);

            size_bytes += claim && !claim->is_original ? halite_layer_size_bytes(top) : 0;
            frees_bytes += freed_by_layer(graph_find(graph, top), users);
        }
        report_checkpoint(entry, catalogue, checkpoint);
        json_add_number(entry, "size_bytes", size_bytes);
        json_add_number(entry, "frees_bytes", frees_bytes);
        json_add_text(entry, "file", file);
        add_disks(entry, checkpoint, false);
        json_add_flag(entry, "deleted", checkpoint->is_deleted);
        add_clones(json_add_array(entry, "clones"), h, checkpoint);
    }
}

static const char *domain_state(const struct history *h)
{
    return h->domain ? state_of(h->domain) : h->connection ? "undefined" : "unknown";
}

static void add_domain(json_object *domains, const struct history *h)
{
    const struct halite_checkpoint *current =
        halite_catalogue_find(h->catalogue, h->catalogue->current);
    g_autofree char *template = dependents_find_template(h->connection, history_machine(h));
    json_object *object = report_start(h);

    json_add_text(object, "state", domain_state(h));
    json_add_text(object, "template", template);
    json_add_text(object, "current", current ? current->name : NULL);
    json_add_number(object, "size_bytes", halite_catalogue_size_bytes(h->catalogue));
    add_checkpoints(json_add_array(object, "checkpoints"), h);
    json_object_array_add(domains, object);
}

static bool list_domain(const struct list_request *request, struct listing *listing,
                        struct halite_error *err)
{
    AUTO(history) *h = history_open_domain(request->uri, request->operand, HALITE_PEEK, err);

    if (h) {
        add_domain(json_add_array(listing->json, "domains"), h);
    }
    return h;
}

static int compare_names(const void *a, const void *b)
{
    return strverscmp(virDomainGetName(*(virDomain *const *)a),
                      virDomainGetName(*(virDomain *const *)b));
}

/* The list of clones of a checkpoint file, which is added if it is new. */
static json_object *clones_of(json_object *listing, const char *path)
{
    JSON_FOR_EACH (file, listing, "files") {
        if (json_is(file, "name", path)) {
            return json_object_object_get(file, "clones");
        }
    }
    json_object *file = json_append_object(json_object_object_get(listing, "files"));

    json_add_text(file, "name", path);
    return json_add_array(file, "clones");
}

/* No catalogue has these, so only their own metadata tells. */
static bool add_clones_of_files(json_object *listing, virConnect *connection,
                                struct halite_error *err)
{
    g_autoptr(GPtrArray) domains = virt_list_domains(connection, err);

    if (!domains) {
        return false;
    }
    json_add_array(listing, "files");
    g_ptr_array_sort(domains, compare_names);
    FOR_EACH (virDomain, domain, domains) {
        struct halite_error ignored; /* It has just gone. */
        g_autoptr(xmlDoc) doc = xml_of_domain(domain, 0, &ignored);
        g_autofree char *path = doc ? xml_text(doc, CLONE_MARK "[not(@domain)]/@template") : NULL;

        if (path) {
            add_clone(clones_of(listing, path), domain);
        }
    }
    return true;
}

static bool list_host(const struct list_request *request, struct listing *listing,
                      struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect_local(request->uri, err);

    if (!connection) {
        return false;
    }
    listing->place = halite_catalogue_root(virt_is_session(connection));
    g_autoptr(GPtrArray) uuids = halite_catalogue_list(listing->place, err);
    json_object *domains = json_add_array(listing->json, "domains");

    FOR_EACH (char, uuid, uuids) {
        AUTO(history) *h = history_open_uuid(connection, uuid, "", HALITE_PEEK, err);

        if (!h) {
            progress_note("%s", err->message);
            listing->unread_count++;
        } else if (h->catalogue->checkpoints->len) {
            add_domain(domains, h);
        }
    }
    return uuids && add_clones_of_files(listing->json, connection, err);
}

/* The list of checkpoints of the manifest's domain, which is added if it is new. */
static json_object *checkpoints_of(json_object *listing, const struct halite_manifest *manifest)
{
    JSON_FOR_EACH (domain, listing, "domains") {
        if (json_is(domain, "uuid", manifest->uuid) &&
            json_is(domain, "domain", manifest->domain)) {
            return json_object_object_get(domain, "checkpoints");
        }
    }
    json_object *domain = json_append_object(json_object_object_get(listing, "domains"));

    json_add_text(domain, "domain", manifest->domain);
    json_add_text(domain, "uuid", manifest->uuid);
    return json_add_array(domain, "checkpoints");
}

static bool list_remote(const struct list_request *request, struct listing *listing,
                        struct halite_error *err)
{
    AUTO(location) *location = location_open(request->operand, request->key_file, false, err);
    g_autoptr(GPtrArray) names = !location ? NULL
                                 : location->full_name
                                     ? location_choose(location, location->full_name, err)
                                     : location_list(location, err);
    g_autoptr(GPtrArray) earlier = g_ptr_array_new();

    if (!names) {
        return false;
    }
    g_autoptr(GPtrArray) manifests = halite_references_read(&location->transfer, names, true);

    listing->place = g_strdup(location->plain->url);
    listing->unread_count = names->len - manifests->len;
    json_add_text(listing->json, "url", listing->place);
    json_add_array(listing->json, "domains");
    FOR_EACH (struct halite_manifest, manifest, manifests) {
        const struct halite_part *memory = halite_manifest_find(manifest, HALITE_PART_MEMORY, NULL);
        json_object *entry = json_append_object(checkpoints_of(listing->json, manifest));

        inventory_describe(manifest);
        report_checkpoint(entry, &(struct halite_catalogue){ .checkpoints = earlier },
                          manifest->checkpoint);
        if (manifest->host) {
            json_add_text(entry, "host", manifest->host);
        }
        json_add_number(entry, "memory_bytes", memory ? memory->object.bytes : 0);
        add_disks(entry, manifest->checkpoint, true);
        g_ptr_array_add(earlier, manifest->checkpoint);
    }
    inventory_describe_holds(location, json_add_array(listing->json, "holds"));
    return true;
}

struct listing *list_checkpoints(const struct list_request *request, struct halite_error *err)
{
    AUTO(listing) *listing = g_new0(struct listing, 1);

    listing->json = json_object_new_object();
    /* No domain has a slash in its name. */
    bool is_listed = !request->operand               ? list_host(request, listing, err)
                     : strchr(request->operand, '/') ? list_remote(request, listing, err)
                                                     : list_domain(request, listing, err);

    return is_listed ? TAKE(listing) : NULL;
}

void listing_free(struct listing *listing)
{
    if (listing) {
        json_object_put(listing->json);
        g_free(listing->place);
        g_free(listing);
    }
}
