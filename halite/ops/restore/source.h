/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What a guest is started from, whether its checkpoint is in the catalogue or in a file. */
#ifndef HALITE_OPS_RESTORE_SOURCE_H
#define HALITE_OPS_RESTORE_SOURCE_H

#include "halite/disk/check.h"
#include "halite/ops/history/history.h"
#include "halite/virt/save-file.h"

struct restore_source {
    /*
     * In its XML each frozen disk lies beneath an overlay, whose name tells only the directory for
     * the guest's. Without memory it has no header, and the XML is that of the definition.
     */
    struct save_file *file;
    GPtrArray *disks;   /* The frozen ones, which have been checked. */
    xmlDoc *definition; /* NULL unless the catalogue has one. */
    char *firmware;     /* From firmware_export(), if there is no memory. */
};

/* Fills in a source of zeros from h->checkpoint. */
bool restore_source_from_catalogue(struct restore_source *source, const struct history *h,
                                   enum disk_check how, struct halite_error *err);
void restore_source_clear(struct restore_source *source);

/* The part of that which clones need too: checks and adds the disks, and edits the XML. */
bool restore_source_add_disks(const struct history *h, struct save_file *file, GPtrArray *disks,
                              enum disk_check how, struct halite_error *err);

#endif
