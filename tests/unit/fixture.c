/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "tests/unit/fixture.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "halite/guest/installer.h"
#include "halite/host/pagemap.h"
#include "halite/host/populated.h"
#include "halite/host/uffd.h"
#include "halite/read/load.h"
#include "restore-daemon/client/client.h"

struct halite_error err;

static size_t reserved_bytes(const struct guest *guest)
{
    return guest->machine->page_count * HALITE_PAGE_BYTES + HALITE_HUGE_BYTES;
}

struct guest *guest_new(unsigned seed, const uint32_t *sizes)
{
    struct guest *guest = calloc(1, sizeof(*guest));

    guest->random[1] = (unsigned short)seed;
    cr_assert_ok(guest->machine = halite_machine_new("test", &err));
    for (size_t i = 0; sizes[i]; i++) {
        char name[] = { 'r', 'a', 'm', (char)('0' + i), 0 };

        cr_assert_ok(
            halite_machine_add_block(guest->machine, name, sizes[i] * HALITE_PAGE_BYTES, &err));
    }
    for (int i = 0; i < 2; i++) {
        cr_assert_ok(halite_machine_add_cpu(guest->machine, (struct halite_cpu){ 0 }, &err));
    }
    cr_assert_ok(halite_blob_set(&guest->machine->state_head, "head", 4, &err));
    cr_assert_ok(halite_blob_set(&guest->machine->state_body, "body", 4, &err));

    guest->expected = calloc(guest->machine->page_count, HALITE_PAGE_BYTES);
    guest->reserved = mmap(NULL, reserved_bytes(guest), PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    cr_assert(guest->expected && guest->reserved != MAP_FAILED);
    for (size_t i = 0; sizes[i]; i++) {
        guest->mappings[i] = (struct halite_mapping){
            .host = guest->reserved + -(uintptr_t)guest->reserved % HALITE_HUGE_BYTES +
                    guest->machine->blocks[i].first_page * HALITE_PAGE_BYTES,
            .anonymous = true,
            .shared_fd = -1,
        };
    }
    /* Huge pages for half of the first block, which also makes that block two VMAs. */
    madvise(guest->mappings[0].host, sizes[0] / 2 / HALITE_HUGE_PAGES * HALITE_HUGE_BYTES,
            MADV_HUGEPAGE);
    guest->ram = (struct halite_ram){ guest->machine, guest->mappings };
    return guest;
}

void guest_free(struct guest *guest)
{
    munmap(guest->reserved, reserved_bytes(guest));
    close_fd(&guest->mappings[0].shared_fd);
    halite_machine_free(guest->machine);
    free(guest->expected);
    free(guest);
}

uint32_t guest_random(struct guest *guest, uint32_t limit)
{
    return (uint32_t)nrand48(guest->random) % limit;
}

uint32_t guest_random_page(struct guest *guest)
{
    uint32_t page;

    do {
        page = guest_random(guest, guest->machine->page_count);
    } while (!halite_machine_block_of(guest->machine, page));
    return page;
}

static void fill_page(struct guest *guest, uint32_t page, uint32_t kind)
{
    uint8_t *bytes = guest->expected + page * HALITE_PAGE_BYTES;
    uint64_t *words = (uint64_t *)bytes, state = guest_random(guest, INT32_MAX);

    switch (kind) {
    case 0: /* Touched, but zero. */
        break;
    case 1: /* More copies of one page than a chain holds. */
        memset(bytes, 0xaa, HALITE_PAGE_BYTES);
        break;
    case 2: /* A copy of an earlier page; or nearly, which no sample of it would show. */
        memmove(bytes, guest->expected + guest_random(guest, page + 1) * HALITE_PAGE_BYTES,
                HALITE_PAGE_BYTES);
        bytes[HALITE_PAGE_BYTES - 1] ^= (uint8_t)guest_random(guest, 2);
        break;
    default:
        for (size_t i = 0; i < HALITE_PAGE_BYTES / sizeof(*words) / (kind == 3 ? 1 : 8); i++) {
            words[i] = state = state * 6364136223846793005U + 1442695040888963407U;
        }
    }
    memcpy(halite_ram_address(&guest->ram, page), bytes, HALITE_PAGE_BYTES);
}

void guest_fill(struct guest *guest)
{
    enum {
        KINDS = 6,
        HOLE = KINDS - 1
    };
    uint32_t kind = 3;

    for (uint32_t page = 0; page < guest->machine->page_count; page++) {
        if (kind != HOLE && halite_machine_block_of(guest->machine, page)) {
            fill_page(guest, page, kind);
        }
        if (!guest_random(guest, 4)) {
            kind = guest_random(guest, KINDS);
        }
    }
}

void guest_share(struct guest *guest)
{
    struct halite_mapping *mapping = &guest->mappings[0];
    size_t bytes = guest->machine->blocks[0].page_count * HALITE_PAGE_BYTES;

    mapping->anonymous = false;
    mapping->shared_fd = memfd_create("ram", MFD_CLOEXEC);
    mapping->shared_offset = 3 * HALITE_PAGE_BYTES;
    cr_assert_eq(ftruncate(mapping->shared_fd, (off_t)(mapping->shared_offset + bytes)), 0);
    cr_assert(mmap(mapping->host, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                   mapping->shared_fd, (off_t)mapping->shared_offset) != MAP_FAILED);
}

void guest_empty(struct guest *guest)
{
    if (guest->mappings[0].shared_fd >= 0) {
        madvise(guest->mappings[0].host, guest->machine->blocks[0].page_count * HALITE_PAGE_BYTES,
                MADV_REMOVE);
    }
    cr_assert_eq(madvise(guest->reserved, reserved_bytes(guest), MADV_DONTNEED), 0);
}

bool guest_page_is_right(const struct guest *guest, uint32_t page)
{
    return memcmp(halite_ram_address(&guest->ram, page), guest->expected + page * HALITE_PAGE_BYTES,
                  HALITE_PAGE_BYTES) == 0;
}

void guest_assert_right(const struct guest *guest)
{
    for (uint32_t page = 0; page < guest->machine->page_count; page++) {
        if (halite_machine_block_of(guest->machine, page) && !guest_page_is_right(guest, page)) {
            cr_assert_fail("page %u is wrong", page);
        }
    }
}

int new_file(void)
{
    char path[] = "/var/tmp/halite-test-XXXXXX";
    int fd = mkostemp(path, O_CLOEXEC);

    cr_assert_geq(fd, 0);
    unlink(path);
    return fd;
}

static const uint8_t *get_page(void *opaque, uint32_t page, uint8_t *scratch,
                               struct halite_error *error)
{
    (void)error;
    return memcpy(scratch, halite_ram_address(&((struct guest *)opaque)->ram, page),
                  HALITE_PAGE_BYTES);
}

int guest_save(struct guest *guest, const struct halite_pack_options *options,
               const struct halite_trace *trace, uint64_t base)
{
    AUTO_FREE uint64_t *populated = halite_bitmap_new(guest->machine->page_count, &err);
    struct halite_memory memory = { .page = get_page, .populated = populated, .opaque = guest };
    int fd = new_file();

    halite_ram_find_populated(&guest->ram, populated);
    lseek(fd, (off_t)base, SEEK_SET);
    AUTO(halite_packer) *packer = halite_packer_new(
        fd, guest->machine, &memory, options ? options : &(struct halite_pack_options){ 0 }, &err);

    cr_assert_ok(packer && halite_packer_survey(packer, &err));
    cr_assert_ok(!trace || halite_packer_touch(packer, trace->touches, trace->count, &err));
    cr_assert_ok(halite_packer_finish(packer, &err));

    struct halite_pack_stats stats = halite_packer_stats(packer);

    cr_assert_eq(stats.done_pages, stats.total_pages);
    cr_assert_eq(base + stats.image_bytes, (uint64_t)lseek(fd, 0, SEEK_CUR));
    return fd;
}

bool guest_load(struct guest *guest, int fd, uint64_t base)
{
    struct halite_installer installer = halite_ram_installer(&guest->ram);
    struct halite_trace trace = { 0 };

    guest_empty(guest);
    lseek(fd, (off_t)base, SEEK_SET);
    AUTO(halite_source) *source = halite_source_from_input(halite_input_from_fd(&fd), &err);
    AUTO(halite_loader) *loader = halite_loader_open(source, &err);
    bool good = loader && halite_loader_run(loader, &installer, &trace, &err);

    halite_trace_clear(&trace);
    return good;
}

int need_uffd(void)
{
    int uffd = halite_client_new_uffd(&(struct halite_daemon){ 0 }, NULL, &err);

    if (uffd < 0) {
        cr_skip_test("needs userfaultfd: root, or access to " HALITE_UFFD_DEVICE);
    }
    return uffd;
}

struct halite_mover *need_mover(int uffd, bool merging)
{
    struct halite_mover *mover = halite_mover_new(uffd, &err);

    if (!mover || (merging && !halite_mover_merges(mover))) {
        halite_mover_free(mover);
        cr_skip_test("needs transparent huge pages, and Linux 6.8, or 6.16 to merge frames");
    }
    return mover;
}

bool frame_is_huge(const uint8_t *frame)
{
    AUTO_CLOSE int pagemap = halite_pagemap_open();

    return halite_pagemap_is_huge(pagemap, frame);
}

void need_huge_page(const uint8_t *frame)
{
    if (!frame_is_huge(frame)) {
        cr_skip_test("needs free huge pages");
    }
}
