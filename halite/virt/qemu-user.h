/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What the user that a domain's QEMU runs as can reach. */
#ifndef HALITE_VIRT_QEMU_USER_H
#define HALITE_VIRT_QEMU_USER_H

#include "halite/virt/xml.h"

/* All zero for root, and where it is not known. */
struct qemu_user {
    uid_t uid;
    gid_t gid;
};

struct qemu_user qemu_user_of(virConnect *connection, xmlDoc *doc);

/* Fails if the user may not enter this directory or run this program. In doubt, it passes. */
bool qemu_user_check_reach(struct qemu_user user, const char *path, struct halite_error *err);

#endif
