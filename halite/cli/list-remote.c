/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/list-remote.h"

#include "halite/cli/cli.h"
#include "halite/ops/history/report.h"
#include "halite/ops/transfer/inventory.h"
#include "halite/text/sizes.h"

static uint64_t memory_bytes(const struct halite_manifest *manifest)
{
    const struct halite_part *part = halite_manifest_find(manifest, HALITE_PART_MEMORY, NULL);

    return part ? part->object.bytes : 0;
}

static void add_checkpoint(json_object *list, const struct halite_catalogue *known,
                           const struct halite_manifest *manifest)
{
    const struct halite_checkpoint *checkpoint = manifest->checkpoint;
    json_object *entry = json_append_object(list);

    report_checkpoint(entry, known, checkpoint);
    if (manifest->host) {
        json_add_text(entry, "host", manifest->host);
    }
    json_add_number(entry, "memory_bytes", memory_bytes(manifest));
    json_object *disks = json_add_array(entry, "disks");

    for (guint i = 0; i < checkpoint->disks->len; i++) {
        const struct halite_disk *disk = checkpoint->disks->pdata[i];
        json_object *object = json_append_object(disks);

        json_add_text(object, "target", disk->target);
        json_add_number(object, "capacity_bytes", disk->capacity_bytes);
    }
    json_add_texts(entry, "left_out", checkpoint->left_out);
}

static void print_json(const char *url, const GPtrArray *manifests)
{
    g_autoptr(json_object) root = json_object_new_object();
    g_autoptr(GHashTable) lists = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    g_autoptr(GPtrArray) checkpoints = g_ptr_array_new();
    struct halite_catalogue known = { .checkpoints = checkpoints };

    json_add_text(root, "url", url);
    json_object *domains = json_add_array(root, "domains");

    for (guint i = 0; i < manifests->len; i++) {
        const struct halite_manifest *manifest = manifests->pdata[i];
        g_autofree char *key = g_strconcat(manifest->uuid, manifest->domain, NULL);
        json_object *list = g_hash_table_lookup(lists, key);

        if (!list) {
            json_object *domain = json_append_object(domains);

            json_add_text(domain, "domain", manifest->domain);
            json_add_text(domain, "uuid", manifest->uuid);
            list = json_add_array(domain, "checkpoints");
            g_hash_table_insert(lists, g_steal_pointer(&key), list);
        }
        add_checkpoint(list, &known, manifest);
        g_ptr_array_add(checkpoints, manifest->checkpoint);
    }
    json_print(root);
}

static void print_table(const GPtrArray *manifests)
{
    int width = (int)strlen("CHECKPOINT");

    for (guint i = 0; i < manifests->len; i++) {
        g_autofree char *full_name = halite_manifest_full_name(manifests->pdata[i]);

        width = MAX(width, (int)g_utf8_strlen(full_name, -1));
    }
    say("%-*s  %-19s  %-8s  %10s  DESCRIPTION", width, "CHECKPOINT", "DATE", "STATE", "MEMORY");
    for (guint i = 0; i < manifests->len; i++) {
        const struct halite_manifest *manifest = manifests->pdata[i];
        const struct halite_checkpoint *checkpoint = manifest->checkpoint;
        g_autofree char *full_name = halite_manifest_full_name(manifest),
                        *date = report_date(checkpoint);
        g_autofree char *line = g_strdup_printf(
            "%s%*s  %-19s  %-8s  %10s  %s", full_name, width - (int)g_utf8_strlen(full_name, -1),
            "", date, report_state(checkpoint), format_size(memory_bytes(manifest)).text,
            checkpoint->description ?: "");

        say("%s", g_strchomp(line));
    }
}

bool inventory_list(const struct domain_request *request, struct halite_error *err)
{
    AUTO(remote_listing) *listing = remote_list(request->operands[0], request->key_file, err);

    if (!listing) {
        return false;
    }
    if (request->json) {
        print_json(listing->url, listing->manifests);
    } else if (listing->manifests->len || listing->unread_count) {
        print_table(listing->manifests);
    } else {
        say("There are no checkpoints in %s.", listing->url);
    }
    return !listing->unread_count || halite_fail(err, HALITE_IO, "the list is incomplete");
}
