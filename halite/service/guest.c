/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/service/guest.h"

#include "halite/ops/park/nics.h"
#include "halite/ops/park/record.h"
#include "halite/virt/definition.h"

void guest_disconnect(struct guest *g)
{
    g_clear_pointer(&g->domain, virDomainFree);
}

virConnect *guest_connection(const struct guest *g)
{
    return g->domain ? virDomainGetConnect(g->domain) : NULL;
}

/* Each guest has a connection of its own, since libvirt takes only five calls at a time on one. */
bool guest_connect(struct guest *g, struct halite_error *err)
{
    virDomain *domain = virt_find(guest_connection(g), g->uuid, &g->is_gone);

    if (!domain && !g->is_gone) {
        guest_disconnect(g);
        g_autoptr(virConnect) connection = virt_connect(g->uri, err);

        if (!connection) {
            return false;
        }
        domain = virt_find(connection, g->uuid, &g->is_gone);
    }
    if (!domain) {
        return virt_fail(err, "cannot look up the domain");
    }
    guest_disconnect(g);
    g->domain = domain;
    json_add_text(g->record, "name", virDomainGetName(domain));
    return true;
}

const char *guest_name(const struct guest *g)
{
    return *json_text(g->record, "name") ? json_text(g->record, "name") : g->uuid;
}

void guest_commit(struct guest *g)
{
    struct halite_error err;

    if (!park_record_write(g->uuid, g->record, &err)) {
        progress_note("%s: %s", guest_name(g), err.message);
    }
}

void guest_report(struct guest *g, const char *key, const char *text)
{
    if (json_is(g->record, key, text ?: "")) {
        return;
    }
    if (text) {
        progress_note("%s: %s: %s", guest_name(g), key, text);
        json_add_text(g->record, key, text);
    } else {
        json_object_object_del(g->record, key);
    }
    guest_commit(g);
}

json_object *guest_watch(struct guest *g, xmlDoc *live, enum stand_in_mode mode,
                         struct halite_error *err)
{
    g_autoptr(json_object) nics = park_nics_describe(g->domain, live, err);
    /* The old ones go last, so that no packet passes unseen. */
    G_GNUC_UNUSED g_autoptr(GPtrArray) old = g_steal_pointer(&g->ports);

    g_clear_pointer(&g->watched_taps, g_free);
    park_nics_apply_policy(nics, &g->policy);
    g->ports = ports_new(nics);
    return nics && ports_capture(g->ports, live, mode, err) ? g_steal_pointer(&nics) : NULL;
}

static bool set_default(xmlDoc *doc, const char *name, const char *value)
{
    g_autofree char *chosen = definition_get_property(doc, name);

    if (!chosen) {
        definition_set_property(doc, name, value);
    }
    return !chosen;
}

/*
 * libvirt removes the managed save as the guest starts, so a QEMU that exited over a damaged block
 * would lose the guest. And what an idle guest does not touch stays packed, for its next save to
 * copy. Both are in the save's XML, so they apply whoever starts it, and to every later parking.
 */
void guest_set_up_restore(struct guest *g)
{
    struct halite_error err;
    g_autoptr(xmlDoc) saved = xml_of_managed_save(g->domain, &err);
    bool has_changed = saved && set_default(saved, "error-policy", "wait");

    has_changed |= saved && g->policy.after_s && set_default(saved, "unpack", "on-demand");
    if (!saved || (has_changed && !xml_define_managed_save(g->domain, saved, &err))) {
        progress_note("%s: %s", guest_name(g), err.message);
    }
}
