/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/clone/separate.h"

#include "halite/job/lock.h"
#include "halite/ops/clone/clone.h"
#include "halite/ops/clone/start.h"
#include "halite/ops/history/clone-list.h"
#include "halite/virt/firmware.h"

/* Where the guest would write to what the original reads. */
#define SHARED_STORAGE WRITABLE_DISKS "[shareable] | /domain/devices/filesystem[not(readonly)]"

static bool check_isolated(const struct clone_template *t, struct halite_error *err)
{
    if (!xml_find(t->file->doc, SHARED_STORAGE)) {
        return true;
    }
    if (!t->firmware) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "%s can write to a shareable disk or a directory of the host, which "
                           "the original uses too; use a checkpoint taken with --disks-only",
                           t->label);
    }
    progress_note("the storage that it would share with the original is left off");
    xml_remove(t->file->doc, SHARED_STORAGE);
    return true;
}

/* If it were parked, the service would answer for the original's addresses. */
static void cut_links(xmlDoc *doc)
{
    xml_remove(doc, "/domain/metadata/park:policy");
    XML_FOR_EACH (nic, doc, "/domain/devices/interface") {
        xml_remove(nic, "link");
        xml_add(nic, "link", "state", "down", NULL);
    }
}

static bool was_running(const struct clone_template *t)
{
    return t->firmware ? t->history->checkpoint->was_running : t->file->header->was_running;
}

static bool boot(const struct clone_template *t, const struct identity *identity,
                 const struct restore_request *request, struct halite_error *err)
{
    g_autofree char *xml = xml_format(identity->definition);

    return firmware_import(t->connection, identity->definition, t->firmware, err) &&
           (!(was_running(t) || request->running || request->paused) ||
            virt_boot(t->connection, xml, request->paused) ||
            virt_fail(err, "cannot boot '%s'", identity->name));
}

static struct restore_result *describe(const struct clone_template *t,
                                       const struct identity *identity, virDomain *domain)
{
    struct restore_result *result = g_new(struct restore_result, 1);

    *result = (struct restore_result){
        .domain = virt_is_active(domain) && virDomainRef(domain) == 0 ? domain : NULL,
        .source = g_strdup(t->label),
        .notes = g_ptr_array_new_with_free_func(g_free),
        .report = virt_describe(domain),
    };
    json_add_text(result->report, t->history ? "name" : "file",
                  t->history ? t->history->checkpoint->name : t->label);
    json_add_null(result->report, "kept");
    json_object *list = json_add_array(result->report, "disks");

    FOR_EACH (const struct halite_disk, disk, identity->disks) {
        json_object *entry = json_append_object(list);

        json_add_text(entry, "target", disk->target);
        json_add_text(entry, "overlay", disk->live_overlay);
        lines_add(result->notes, "%s: the guest writes to %s.", disk->target, disk->live_overlay);
    }
    lines_add(result->notes, "It is a separate domain%s, and '%s' is as it was.",
              xml_find(identity->definition, "/domain/devices/interface")
                  ? " with its network links down"
                  : "",
              t->domain);
    if (!result->domain) {
        lines_add(result->notes, "It is shut off, as at the checkpoint; 'virsh start' boots it.");
    }
    return result;
}

static struct restore_result *start(const struct restore_request *request, const char *source,
                                    const char *name, struct clone_options options, bool *was_lazy,
                                    struct halite_error *err)
{
    g_autoptr(virConnect) connection =
        clone_check_name(name, err) ? virt_connect_local(request->uri, err) : NULL;

    /* Before a pull, which may take hours. */
    if (connection && virt_name_is_taken(connection, name)) {
        return halite_fail_null(err, HALITE_INVALID,
                                "a domain called '%s' exists; give --as another name", name);
    }
    AUTO(clone_template) *t = connection ? template_open(source, &options, err) : NULL;
    g_autoptr(GHashTable) taken = string_set_new();
    AUTO(identity) *identity = t && check_isolated(t, err)
                                   ? identity_new(t, name, request->overlay_dir, taken, err)
                                   : NULL;
    AUTO(domain_lock) *lock = identity ? domain_lock_take(identity->uuid, err) : NULL;
    g_autoptr(GPtrArray) uuids = g_ptr_array_new(), names = g_ptr_array_new();
    struct halite_error later;

    if (!lock) {
        return NULL;
    }
    *was_lazy = t->remote;
    g_ptr_array_add(uuids, identity->uuid);
    g_ptr_array_add(names, identity->name);
    cut_links(identity->machine);
    cut_links(identity->definition);
    options.paused = request->paused || (!request->running && !was_running(t));
    g_autoptr(virDomain) domain =
        template_start_fetcher(t, names, true, err) && template_pin(t, uuids, err)
            ? start_clone(connection, t, identity, &options, err)
            : NULL;

    if (domain && (!t->firmware || boot(t, identity, request, err))) {
        clone_list_forget(connection, identity->uuid);
        return describe(t, identity, domain);
    }
    if (!start_undo(connection, identity, &later)) {
        halite_error_advise(err, later.message);
    }
    return NULL;
}

struct restore_result *restore_separately(const struct restore_request *request, const char *source,
                                          const char *name, const struct pull_options *pull,
                                          struct halite_error *err)
{
    struct clone_options options = { .uri = request->uri,
                                     .overlay_dir = request->overlay_dir,
                                     .pull = *pull,
                                     .is_private = true,
                                     .trust_disks = request->trust_disks,
                                     .may_boot = true };
    bool was_lazy = false;

    return start(request, source, name, options, &was_lazy, err)
               ?: was_lazy && clone_tries_pulled(&options, err->message)
                  ? start(request, source, name, options, &was_lazy, err)
                  : NULL;
}
