/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/engine/packed.h"

#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>

#include "halite/base/util.h"
#include "halite/host/huge.h"
#include "halite/host/meminfo.h"

struct halite_packed {
    const struct halite_block_info *blocks;
    uint8_t *area;
    size_t area_bytes;
    uint8_t *record_counts; /* By page. Even bare headers would be too few to overflow one. */
    uint64_t page_count;    /* Of those that have a record. */
};
DEFINE_AUTO(halite_packed)

static uint64_t end_page_of(const struct halite_block_info *block)
{
    return DIV_UP(block->offset + block->bytes, HALITE_PAGE_BYTES);
}

struct halite_packed *halite_packed_new(const struct halite_image_info *info,
                                        struct halite_error *err)
{
    AUTO(halite_packed) *packed = halite_alloc(1, sizeof(*packed), err);
    uint64_t pages = info->block_count ? end_page_of(&info->blocks[info->block_count - 1]) : 1;

    if (!packed) {
        return NULL;
    }
    packed->blocks = info->blocks;
    packed->area_bytes = pages * HALITE_PAGE_BYTES;
    if (!(packed->area = halite_frames_map(packed->area_bytes, err)) ||
        !(packed->record_counts = halite_alloc(pages, 1, err))) {
        return NULL;
    }
    /* Or a single record would keep 2 MiB. */
    madvise(packed->area, packed->area_bytes, MADV_NOHUGEPAGE);
    return TAKE(packed);
}

void halite_packed_free(struct halite_packed *packed)
{
    if (packed) {
        halite_frames_unmap(packed->area, packed->area_bytes);
        free(packed->record_counts);
        free(packed);
    }
}

void halite_packed_put(struct halite_packed *packed, uint32_t block, const uint8_t *record)
{
    const struct halite_block_info *info = &packed->blocks[block];
    uint64_t first = info->offset / HALITE_PAGE_BYTES, end = end_page_of(info);

    for (uint64_t page = first; page < end; page++) {
        packed->page_count += !packed->record_counts[page]++;
    }
    /* This only spares the copy a fault for each page. */
    madvise(packed->area + first * HALITE_PAGE_BYTES, (end - first) * HALITE_PAGE_BYTES,
            MADV_POPULATE_WRITE);
    memcpy(packed->area + info->offset, record, info->bytes);
}

const uint8_t *halite_packed_record(const struct halite_packed *packed, uint32_t block)
{
    return packed->area + packed->blocks[block].offset;
}

void halite_packed_drop(struct halite_packed *packed, uint32_t block)
{
    const struct halite_block_info *info = &packed->blocks[block];
    uint64_t first = info->offset / HALITE_PAGE_BYTES, end = end_page_of(info);

    for (uint64_t page = first; page < end; page++) {
        packed->page_count -= !--packed->record_counts[page];
    }
    /* Only the two ends can have other records. */
    first += packed->record_counts[first] > 0;
    end -= packed->record_counts[end - 1] > 0;
    if (first < end) {
        madvise(packed->area + first * HALITE_PAGE_BYTES, (end - first) * HALITE_PAGE_BYTES,
                MADV_DONTNEED);
    }
}

uint64_t halite_packed_page_count(const struct halite_packed *packed)
{
    return packed->page_count;
}

bool halite_packed_has_room_to_unpack(uint64_t bytes, struct halite_error *err)
{
    uint64_t on_host = halite_meminfo_available_bytes();
    uint64_t in_cgroup = halite_meminfo_cgroup_available_bytes();

    return bytes <= MIN(on_host, in_cgroup) ||
           halite_fail(err, HALITE_IO,
                       "decompressing the guest's memory takes %" PRIu64 " MiB, and %s has %" PRIu64
                       " MiB available; %s and try again",
                       DIV_UP(bytes, MIB), in_cgroup < on_host ? "QEMU's cgroup" : "the host",
                       MIN(on_host, in_cgroup) / MIB,
                       in_cgroup < on_host ? "raise its limit" : "free some memory");
}
