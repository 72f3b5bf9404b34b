/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A made-up guest for tests: seeded memory, mapped as QEMU would map it, and images of it. */
#ifndef TESTS_FIXTURE_H
#define TESTS_FIXTURE_H

#include <criterion/criterion.h>

#include "halite/base/util.h"
#include "halite/host/mover.h"
#include "halite/read/reader.h"
#include "halite/write/pack.h"

#define MAX_TEST_BLOCKS 4

extern struct halite_error err;
#define cr_assert_ok(call) cr_assert(call, "%s: %s", #call, err.message)

struct guest {
    struct halite_machine *machine;
    struct halite_mapping mappings[MAX_TEST_BLOCKS];
    struct halite_ram ram;
    uint8_t *reserved;
    uint8_t *expected; /* What the RAM was made with, by page number. */
    unsigned short random[3];
};

/* `sizes` are the page counts of its RAM blocks, ending with 0. RAM starts out untouched. */
struct guest *guest_new(unsigned seed, const uint32_t *sizes);
void guest_free(struct guest *guest);
DEFINE_AUTO(guest)

uint32_t guest_random(struct guest *guest, uint32_t limit);
uint32_t guest_random_page(struct guest *guest);

/* Writes a mixture of zero, repeated, compressible and random pages, and leaves holes. */
void guest_fill(struct guest *guest);
/* Before that: puts the first RAM block in a memfd. */
void guest_share(struct guest *guest);
/* Makes all RAM untouched again. */
void guest_empty(struct guest *guest);
bool guest_page_is_right(const struct guest *guest, uint32_t page);
void guest_assert_right(const struct guest *guest);

/* Returns an unnamed file: `base` bytes of something else, then the image. */
int guest_save(struct guest *guest, const struct halite_pack_options *options,
               const struct halite_trace *trace, uint64_t base);
/* Loads front to back into the guest's RAM, which it empties first. */
bool guest_load(struct guest *guest, int fd, uint64_t base);

/* An unnamed file on a disk. */
int new_file(void);
/* A userfaultfd, or else the test is skipped. */
int need_uffd(void);
/* Likewise, a mover; and that a frame which was just written has got a huge page. */
struct halite_mover *need_mover(int uffd, bool merging);
void need_huge_page(const uint8_t *frame);

bool frame_is_huge(const uint8_t *frame);

#endif
