/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/write/layout.h"

#include "halite/base/util.h"

bool halite_layout_settle(struct halite_layout *layout, struct halite_error *err)
{
    if (!layout->has_codec) {
        layout->codec = HALITE_COMPRESS_AUTO;
        layout->has_codec = true;
    }
    uint64_t memory = layout->memory_block_bytes ? layout->memory_block_bytes : 8 * KIB;
    uint64_t locality = layout->locality_block_bytes ? layout->locality_block_bytes : 64 * KIB;
    unsigned max_level = halite_codec_max_level(layout->codec);

    if (layout->level > max_level) {
        return halite_fail(err, HALITE_INVALID, "codec %s has no level %u; its highest is %u",
                           halite_codec_name(layout->codec), layout->level, max_level);
    }
    if (memory < 4 * KIB || memory > 2 * MIB || memory & (memory - 1)) {
        return halite_fail(err, HALITE_INVALID,
                           "the memory block size must be a power of two from 4 KiB to 2 MiB");
    }
    if (locality < 4 * KIB || locality > 4 * MIB) {
        return halite_fail(err, HALITE_INVALID,
                           "the locality block size must be from 4 KiB to 4 MiB");
    }
    layout->memory_block_bytes = memory;
    layout->locality_block_bytes = locality;
    return true;
}
