/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/domain/enable.h"

#include "halite/virt/definition.h"
#include "halite/virt/disks.h"
#include "halite/virt/emulator.h"
#include "halite/virt/suitability.h"

static xmlDoc *read_definition(virDomain *domain, struct halite_error *err)
{
    if (virt_is_persistent(domain) == 0) {
        return halite_fail_null(err, HALITE_INVALID,
                                "'%s' is transient and has no definition to edit; give it one with "
                                "'virsh define'",
                                virDomainGetName(domain));
    }
    return xml_of_domain(domain, VIR_DOMAIN_XML_INACTIVE, err);
}

static struct enable_result describe(virDomain *domain, xmlDoc *doc, bool has_changed)
{
    json_object *object = virt_describe(domain);
    g_autofree char *emulator = xml_text(doc, "/domain/devices/emulator");

    json_add_flag(object, "enabled", definition_has_halite(doc));
    json_add_text(object, "emulator", emulator);
    return (struct enable_result){ object, has_changed, virt_is_active(domain),
                                   virt_has_managed_save(domain) == 1 };
}

static char *choose_emulator(virConnect *connection, const char *given, struct halite_error *err)
{
    g_autofree char *path = given ? g_canonicalize_filename(given, NULL) : emulator_find(err);

    if (!path || (virt_is_local(connection) && !emulator_check_is_ours(path, err))) {
        return NULL;
    }
    return g_steal_pointer(&path);
}

static bool has_command_line(virConnect *connection, xmlDoc *doc, struct halite_error *err)
{
    g_autofree char *line = emulator_command_line(connection, doc, err);

    if (!line) {
        halite_error_advise(err, "change it with 'virsh edit'");
    }
    return line;
}

static void note_limits(virConnect *connection, xmlDoc *doc)
{
    struct halite_error err;

    if (!check_savable(connection, doc, &err)) {
        progress_note("saves and checkpoints will fail: %s", err.message);
        return;
    }
    if (!disks_check_freezable(connection, doc, &err)) {
        progress_note("checkpoints will fail: %s", err.message);
    }
    if (!check_lazy(doc, &err)) {
        progress_note("saves and restores will not be lazy: %s", err.message);
    } else if (!check_lazy_saves(doc, &err)) {
        progress_note("checkpoints will not be lazy, though restores will: %s", err.message);
    }
}

bool domain_enable(const char *uri, const char *name, const struct enable_request *request,
                   struct enable_result *result, struct halite_error *err)
{
    g_autoptr(virDomain) domain = virt_open_domain(uri, name, err);
    g_autoptr(xmlDoc) doc = domain ? read_definition(domain, err) : NULL;
    virConnect *connection = doc ? virDomainGetConnect(domain) : NULL;
    g_autofree char *emulator = doc ? choose_emulator(connection, request->emulator, err) : NULL;

    if (!emulator) {
        return false;
    }
    bool had_command_line = has_command_line(connection, doc, err);

    definition_add_halite(doc, emulator);
    definition_set_property(doc, "codec", request->codec);
    definition_set_property(doc, "restore", request->restore);
    definition_set_property(doc, "unpack", request->unpack);
    if (!emulator_check_runs(connection, doc, err) ||
        (had_command_line && !has_command_line(connection, doc, err)) ||
        !xml_define(connection, doc, err)) {
        return false;
    }
    note_limits(connection, doc);
    *result = describe(domain, doc, true);
    return true;
}

bool domain_disable(const char *uri, const char *name, struct enable_result *result,
                    struct halite_error *err)
{
    g_autoptr(virDomain) domain = virt_open_domain(uri, name, err);
    g_autoptr(xmlDoc) doc = domain ? read_definition(domain, err) : NULL;

    if (!doc) {
        return false;
    }
    g_autofree char *before = xml_format(doc);

    definition_remove_halite(doc);
    g_autofree char *after = xml_format(doc);
    bool was_enabled = !g_str_equal(before, after);

    if (was_enabled && !xml_define(virDomainGetConnect(domain), doc, err)) {
        return false;
    }
    *result = describe(domain, doc, was_enabled);
    return true;
}
