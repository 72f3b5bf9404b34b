/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Connections and domains, with errors that say what to do. */
#ifndef HALITE_VIRT_CONNECTION_H
#define HALITE_VIRT_CONNECTION_H

#include <libvirt/libvirt.h>

#include "halite/job/progress.h"
#include "halite/text/json.h"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(virConnect, virConnectClose)
G_DEFINE_AUTOPTR_CLEANUP_FUNC(virDomain, virDomainFree)

/* Sets the error to the message, followed by libvirt's last one. */
void virt_error_set(struct halite_error *err, const char *format, ...) HALITE_PRINTF(2);
#define virt_fail(...) (virt_error_set(__VA_ARGS__), halite_false())
#define virt_fail_null(...) (virt_error_set(__VA_ARGS__), (void *)0)

/* A NULL URI leaves the choice to libvirt, which honours LIBVIRT_DEFAULT_URI. */
virConnect *virt_connect(const char *uri, struct halite_error *err);

/* Whether libvirt sees the same files as we do. */
bool virt_is_local(virConnect *connection);
bool virt_require_local(virConnect *connection, struct halite_error *err);
virConnect *virt_connect_local(const char *uri, struct halite_error *err);

/* Whether it is one user's libvirt, qemu:///session. */
bool virt_is_session(virConnect *connection);

/* libvirt's version, in its own way of numbering. */
#define VERSION(major, minor) ((major)*1000000UL + (minor)*1000UL)
unsigned long virt_version(virConnect *connection);

/* Finds a domain by id, UUID or name, as virsh does. */
virDomain *virt_lookup(virConnect *connection, const char *name, struct halite_error *err);

/* Connects and looks up. The domain keeps the connection open. */
virDomain *virt_open_domain(const char *uri, const char *name, struct halite_error *err);

/* `is_gone`, which may be NULL, tells a domain that is no more from a libvirt that is silent. */
virDomain *virt_find(virConnect *connection, const char *uuid, bool *is_gone);
bool virt_name_is_taken(virConnect *connection, const char *name);

/* Returned by value, so that virt_uuid(domain).text can be an argument. */
struct virt_uuid {
    char text[VIR_UUID_STRING_BUFLEN];
};
struct virt_uuid virt_uuid(virDomain *domain);

/* The start of a command's JSON: an object with "domain", the name, and "uuid". */
json_object *virt_describe(virDomain *domain);

#endif
