/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What an engine has done. Its layout is part of the daemon's protocol. */
#ifndef HALITE_STATS_H
#define HALITE_STATS_H

#include "halite/host/uffd.h"

struct halite_engine_stats {
    uint64_t read_bytes; /* Of blocks, each counted once. */
    uint64_t reads;
    uint64_t installed_blocks;
    uint64_t installed_pages;
    uint64_t demand_blocks;
    uint64_t lost_blocks;
    uint64_t zero_faults;
    struct halite_fault_stats faults;
};

#endif
