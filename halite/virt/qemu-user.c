/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/qemu-user.h"

#include <grp.h>
#include <pwd.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>

struct qemu_user qemu_user_of(virConnect *connection, xmlDoc *doc)
{
    bool has_own = xml_find(doc, "/domain/seclabel[@model = 'dac'][@type = 'static']");
    g_autoptr(xmlDoc) host = !has_own && virt_is_local(connection) ? xml_of_host(connection) : NULL;
    g_autofree char *label = host ? xml_text(host, "//secmodel[model = 'dac']/baselabel") : NULL;
    const char *colon = label ? strchr(label, ':') : NULL;

    /* The label is "+UID:+GID". */
    return colon ? (struct qemu_user){ strtoul(label, NULL, 10), strtoul(colon + 1, NULL, 10) }
                 : (struct qemu_user){ 0 };
}

/* Whether a user may search this directory or run this file. In doubt, as with an ACL, yes. */
static bool may_execute(const char *path, const struct passwd *user, gid_t group)
{
    gid_t groups[256];
    int count = G_N_ELEMENTS(groups) - 1;
    struct stat status;

    if (stat(path, &status) < 0 || getxattr(path, "system.posix_acl_access", NULL, 0) > 0 ||
        getgrouplist(user->pw_name, user->pw_gid, groups, &count) < 0) {
        return true;
    }
    if (status.st_uid == user->pw_uid) {
        return status.st_mode & S_IXUSR;
    }
    groups[count++] = group;
    for (int i = 0; i < count; i++) {
        if (groups[i] == status.st_gid) {
            return status.st_mode & S_IXGRP;
        }
    }
    return status.st_mode & S_IXOTH;
}

bool qemu_user_check_reach(struct qemu_user user, const char *path, struct halite_error *err)
{
    const struct passwd *entry = user.uid ? getpwuid(user.uid) : NULL;
    g_autofree char *part = entry ? realpath(path, NULL) : NULL;

    for (; part && *part; *strrchr(part, '/') = '\0') {
        if (!may_execute(part, entry, user.gid)) {
            return halite_fail(err, HALITE_INVALID, "%s is closed to QEMU's user, %s", part,
                               entry->pw_name);
        }
    }
    return true;
}
