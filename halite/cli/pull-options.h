/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The options of every command that pulls. */
#ifndef HALITE_CLI_PULL_OPTIONS_H
#define HALITE_CLI_PULL_OPTIONS_H

#include "halite/cli/command.h"
#include "halite/ops/transfer/pull.h"

/* Takes a pointer to a struct pull_options. */
/* clang-format off */
#define PULL_OPTIONS(to)                                                                           \
    { "disk-dir", "DIR", "where disks from URL go (default: in the catalogue)",                    \
      .text = &(to)->disk_dir },                                                                   \
    { "trust-definition", .help = "accept a domain from URL that uses host files or devices",      \
      .flag = &(to)->trust_definition },                                                           \
    KEY_FILE_OPTION(&(to)->key_file)
/* clang-format on */

#endif
