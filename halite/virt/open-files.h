/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A running QEMU goes on with files that have been deleted or replaced since it opened them, as
 * virt-install deletes its cloud-init image. A restore has only their names.
 */
#ifndef HALITE_VIRT_OPEN_FILES_H
#define HALITE_VIRT_OPEN_FILES_H

#include "halite/virt/xml.h"

/* An image of a read-only disk that its name no longer leads to. */
struct lost_image {
    char *path;
    char *handle; /* Under /proc, where it can still be read. */
};

/* Returns struct lost_image. Fails, with the remedy, if anything else that a restore needs is lost.
 */
GPtrArray *open_files_find_lost(virDomain *domain, xmlDoc *live, struct halite_error *err);

/* Fails for those too. For a file that has no place to keep copies in. */
bool open_files_check(virDomain *domain, struct halite_error *err);

#endif
