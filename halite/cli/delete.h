/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What halite delete shares with halite prune. */
#ifndef HALITE_CLI_DELETE_H
#define HALITE_CLI_DELETE_H

#include "halite/ops/catalogue/delete.h"

#define DELETE_OPTIONS(request)                                                                    \
    { "dry-run", .help = "only say which checkpoints would be deleted",                            \
      .flag = &(request).dry_run },                                                                \
        KEY_FILE_OPTION(&(request).key_file)

/* `result` may be NULL. */
void print_deleted(json_object *result);

#endif
