/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A memory file in the catalogue stands for its checkpoint. What its own header says of the disks
 * goes out of date as layers are merged, so commands that are given its path go by the record.
 */
#ifndef HALITE_OPS_HISTORY_RECORDED_H
#define HALITE_OPS_HISTORY_RECORDED_H

#include "halite/convert/libvirt-file.h"
#include "halite/ops/history/open.h"

/* UUID@NAME if the operand is such a file, in the catalogues that commands use; else a copy of it.
 */
char *recorded_resolve(const char *operand);

/*
 * Gives the header that was read from `path`, if that is such a file, the disks that are on record
 * now, with their stamps and digests. Its strings must be from malloc().
 */
bool recorded_update_header(const char *path, struct halite_libvirt_header *header,
                            struct halite_error *err);

#endif
