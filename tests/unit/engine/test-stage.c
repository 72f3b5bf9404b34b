/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What the staging area costs. */
#include <stdio.h>

#include "halite/host/huge.h"
#include "restore-daemon/engine/stage.h"
#include "tests/unit/fixture.h"

enum {
    PAGES = 128 * HALITE_HUGE_PAGES
};

static uint64_t resident_pages(void)
{
    FILE *file = fopen("/proc/self/statm", "re");
    char text[128], *second;

    cr_assert(file && fgets(text, sizeof(text), file));
    fclose(file);
    strtoull(text, &second, 10);
    return strtoull(second, NULL, 10);
}

Test(stage, a_guest_that_touches_all_that_is_staged_is_not_held_twice)
{
    AUTO_CLOSE int uffd = need_uffd();
    AUTO(guest) *guest = guest_new(1, (uint32_t[]){ PAGES, 0 });
    uint64_t address = (uintptr_t)guest->mappings[0].host, before = resident_pages();
    static uint32_t bytes[HALITE_PAGE_BYTES / sizeof(uint32_t)];

    halite_mover_free(need_mover(uffd, false));
    cr_assert_ok(halite_uffd_register(uffd, address, PAGES * HALITE_PAGE_BYTES, &err));
    struct halite_stage *stage = halite_stage_new(
        guest->ram, (struct halite_uffd_ram){ guest->machine, &address, uffd }, &err);
    struct halite_installer cold = halite_stage_cold_installer(stage);

    cr_assert_ok(stage);
    for (uint32_t page = 0; page < PAGES; page++) {
        bytes[0] = page;
        cr_assert_ok(cold.put(cold.opaque, page, 1, (uint8_t *)bytes, &err));
    }
    for (uint32_t page = 0; page < PAGES; page += 16) {
        cr_assert_ok(halite_stage_serve(stage, page, 15, &err));
    }
    cr_assert_lt(resident_pages() - before,
                 PAGES + halite_frames_allowance(guest->machine) + PAGES / 16);
    for (uint32_t frame = 0; frame < PAGES / HALITE_HUGE_PAGES; frame++) {
        cr_assert_ok(halite_stage_settle(stage, frame, &err));
    }
    halite_stage_free(stage);
    close_fd(&uffd);
    for (uint32_t page = 0; page < PAGES; page++) {
        if (*(uint32_t *)halite_ram_address(&guest->ram, page) != page) {
            cr_assert_fail("page %u is wrong", page);
        }
    }
}
