/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/huge.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "halite/base/io.h"
#include "halite/base/util.h"

#define MIN_ALLOWANCE_PAGES ((uint32_t)(64 * MIB / HALITE_PAGE_BYTES))
#define RAM_PER_ALLOWANCE 32u

bool halite_huge_pages_are_allowed(void)
{
    char text[64];

    return halite_read_text("/sys/kernel/mm/transparent_hugepage/enabled", text, sizeof(text)) &&
           !strstr(text, "[never]") && prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) != 1;
}

uint8_t *halite_frames_map(size_t bytes, struct halite_error *err)
{
    uint8_t *mapped = mmap(NULL, bytes + HALITE_HUGE_BYTES, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    if (mapped == MAP_FAILED) {
        return halite_fail_errno_null(err, errno, "cannot reserve addresses for huge pages");
    }
    size_t slack = -(uintptr_t)mapped % HALITE_HUGE_BYTES;
    uint8_t *frames = mapped + slack;

    if (slack) {
        munmap(mapped, slack);
    }
    munmap(frames + bytes, HALITE_HUGE_BYTES - slack);
    madvise(frames, bytes, MADV_HUGEPAGE);
    madvise(frames, bytes, MADV_DONTFORK);
    madvise(frames, bytes, MADV_DONTDUMP);
    return frames;
}

void halite_frames_unmap(uint8_t *frames, size_t bytes)
{
    if (frames) {
        munmap(frames, bytes);
    }
}

uint32_t halite_frames_allowance(const struct halite_machine *machine)
{
    return MAX(MIN_ALLOWANCE_PAGES, machine->page_count / RAM_PER_ALLOWANCE);
}

void halite_frame_drop_part(uint8_t *pages, size_t bytes)
{
    /* This is what splits it. Otherwise none of it is freed until the host runs short. */
    madvise(pages, bytes, MADV_COLD);
    madvise(pages, bytes, MADV_DONTNEED);
}
