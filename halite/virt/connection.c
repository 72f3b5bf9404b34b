/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/connection.h"

#include <errno.h>
#include <libvirt/virterror.h>
#include <limits.h>
#include <string.h>

#include "halite/virt/events.h"

void virt_error_set(struct halite_error *err, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    g_autofree char *context = g_strdup_vprintf(format, args);
    va_end(args);
    /* libvirt quotes QEMU's output, whose warnings could crowd the cause out of the message. */
    g_autoptr(GRegex) warning = g_regex_new("(\\S+Z )?\\S+: warning: .*\n", G_REGEX_RAW, 0, NULL);
    g_autofree char *cause =
        g_regex_replace_literal(warning, virGetLastErrorMessage(), -1, 0, "", 0, NULL);

    g_strdelimit(g_strstrip(cause), "\n", ' ');
    halite_error_set(err, HALITE_IO, "%s: %s", context, cause);
}

static void ignore_error(G_GNUC_UNUSED void *opaque, G_GNUC_UNUSED virError *error)
{
}

static const char *connection_remedy(const virError *error)
{
    bool system = error && error->code == VIR_ERR_SYSTEM_ERROR;

    if (system && (error->int1 == ENOENT || error->int1 == ECONNREFUSED)) {
        return "start it with 'systemctl start libvirtd'";
    }
    if ((system && error->int1 == EACCES) || (error && (error->code == VIR_ERR_AUTH_FAILED ||
                                                        error->code == VIR_ERR_AUTH_UNAVAILABLE))) {
        return "use sudo, or join the libvirt group";
    }
    return "check --connect and LIBVIRT_DEFAULT_URI";
}

virConnect *virt_connect(const char *uri, struct halite_error *err)
{
    virt_events_start();
    virSetErrorFunc(NULL, ignore_error);
    g_autoptr(virConnect) connection = virConnectOpenAuth(uri, virConnectAuthPtrDefault, 0);

    if (!connection) {
        return halite_fail_null(err, HALITE_IO, "cannot connect to libvirt: %s; %s",
                                virGetLastErrorMessage(), connection_remedy(virGetLastError()));
    }
    if (g_strcmp0(virConnectGetType(connection), "QEMU") != 0) {
        return halite_fail_null(err, HALITE_UNSUPPORTED,
                                "that connection is not to libvirt's QEMU driver; "
                                "try --connect qemu:///system");
    }
    return g_steal_pointer(&connection);
}

bool virt_is_local(virConnect *connection)
{
    g_autofree char *uri = virConnectGetURI(connection);

    return uri && strstr(uri, ":///");
}

bool virt_require_local(virConnect *connection, struct halite_error *err)
{
    return virt_is_local(connection) ||
           halite_fail(err, HALITE_UNSUPPORTED,
                       "this command works on the host's files; run it on the domain's host");
}

virConnect *virt_connect_local(const char *uri, struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect(uri, err);

    return connection && virt_require_local(connection, err) ? g_steal_pointer(&connection) : NULL;
}

bool virt_is_session(virConnect *connection)
{
    g_autofree char *uri = virConnectGetURI(connection);

    return uri && strstr(uri, "/session");
}

unsigned long virt_version(virConnect *connection)
{
    unsigned long version = 0;

    virConnectGetLibVersion(connection, &version);
    return version;
}

virDomain *virt_lookup(virConnect *connection, const char *name, struct halite_error *err)
{
    virDomain *domain = NULL;
    guint64 id;

    if (g_ascii_string_to_unsigned(name, 10, 0, INT_MAX, &id, NULL)) {
        domain = virDomainLookupByID(connection, (int)id);
    }
    if (!domain && g_uuid_string_is_valid(name)) {
        domain = virDomainLookupByUUIDString(connection, name);
    }
    if (domain || (domain = virDomainLookupByName(connection, name))) {
        return domain;
    }
    if (virGetLastErrorCode() != VIR_ERR_NO_DOMAIN) {
        return virt_fail_null(err, "cannot look up '%s'", name);
    }
    g_autofree char *uri = virConnectGetURI(connection);

    return halite_fail_null(
        err, HALITE_INVALID, "there is no domain '%s' at %s; %s", name, uri ?: "this connection",
        strchr(name, '@')                       ? "give the domain's name alone"
        : g_file_test(name, G_FILE_TEST_IS_DIR) ? "for the directory of that name, put ./ before it"
                                                : "see 'virsh list --all', or use --connect");
}

virDomain *virt_open_domain(const char *uri, const char *name, struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect(uri, err);

    return connection ? virt_lookup(connection, name, err) : NULL;
}

virDomain *virt_find(virConnect *connection, const char *uuid, bool *is_gone)
{
    virDomain *domain = connection ? virDomainLookupByUUIDString(connection, uuid) : NULL;

    if (is_gone) {
        *is_gone = connection && !domain && virGetLastErrorCode() == VIR_ERR_NO_DOMAIN;
    }
    return domain;
}

bool virt_name_is_taken(virConnect *connection, const char *name)
{
    g_autoptr(virDomain) domain = virDomainLookupByName(connection, name);

    return domain;
}

struct virt_uuid virt_uuid(virDomain *domain)
{
    struct virt_uuid uuid = { "" };

    virDomainGetUUIDString(domain, uuid.text);
    return uuid;
}

json_object *virt_describe(virDomain *domain)
{
    json_object *object = json_object_new_object();

    json_add_text(object, "domain", virDomainGetName(domain));
    json_add_text(object, "uuid", virt_uuid(domain).text);
    return object;
}
