/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What a user can ask of new clones. */
#ifndef HALITE_OPS_CLONE_OPTIONS_H
#define HALITE_OPS_CLONE_OPTIONS_H

#include "halite/ops/transfer/pull.h"

struct clone_options {
    const char *uri;
    const char *overlay_dir; /* Or NULL. */
    struct pull_options pull;
    bool ephemeral, is_private, paused, keep_clock, trust_disks, wait;
};

#endif
