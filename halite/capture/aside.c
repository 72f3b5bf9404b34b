/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/capture/aside.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "halite/base/util.h"
#include "halite/host/uffd.h"

struct halite_aside {
    const struct halite_ram *ram;
    int uffd;
    bool was_registered;
    struct halite_ram copy;
    struct halite_mapping *mappings;
    uint8_t *reserved; /* Holds the whole copy, laid out by page number. */
    size_t reserved_bytes;
    size_t tables_offset; /* From the copy to the room for shared RAM's page tables; or 0. */
    size_t registered_count;
    size_t moved_bytes; /* Of the last of those. The others have moved whole. */

    /* Where one of this process's VMAs ends. mremap() moves one at a time. */
    uintptr_t *boundaries;
    size_t boundary_count, boundary_capacity;
};
DEFINE_AUTO(halite_aside)

bool halite_aside_is_small(const struct halite_ram_block *block)
{
    return block->page_count < HALITE_HUGE_PAGES;
}

static bool read_boundaries(struct halite_aside *aside, struct halite_error *err)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    AUTO_FREE char *line = NULL;
    size_t line_capacity = 0;
    bool good = true;

    if (!maps) {
        return halite_fail_errno(err, errno,
                                 "cannot open /proc/self/maps, which a lazy save "
                                 "needs");
    }
    while (good && getline(&line, &line_capacity, maps) > 0) {
        const char *dash = strchr(line, '-');

        good = !dash || APPEND(aside->boundaries, aside->boundary_count, aside->boundary_capacity,
                               strtoull(dash + 1, NULL, 16), err);
    }
    fclose(maps);
    return good;
}

struct halite_aside *halite_aside_new(const struct halite_ram *ram, int uffd, bool is_registered,
                                      struct halite_error *err)
{
    const struct halite_machine *machine = ram->machine;
    AUTO(halite_aside) *aside = halite_alloc(1, sizeof(*aside), err);

    if (!aside ||
        !(aside->mappings = halite_alloc(machine->block_count, sizeof(*aside->mappings), err))) {
        return NULL;
    }
    aside->ram = ram;
    aside->uffd = uffd;
    aside->was_registered = is_registered;
    aside->copy = (struct halite_ram){ machine, aside->mappings };
    aside->reserved_bytes = machine->page_count * HALITE_PAGE_BYTES + HALITE_HUGE_BYTES;
    if (halite_ram_is_shared(ram)) {
        aside->tables_offset = DIV_UP(machine->page_count, HALITE_HUGE_PAGES) * HALITE_HUGE_BYTES;
        aside->reserved_bytes += aside->tables_offset + machine->block_count * HALITE_HUGE_BYTES;
    }

    /* Read-only, so that it is not charged as memory; and what is never moved reads as zero. */
    void *reserved = mmap(NULL, aside->reserved_bytes, PROT_READ,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    if (reserved == MAP_FAILED) {
        return halite_fail_errno_null(err, errno,
                                      "cannot reserve address space for a snapshot of guest "
                                      "RAM (check ulimit -v)");
    }
    aside->reserved = reserved;
    madvise(reserved, aside->reserved_bytes, MADV_DONTDUMP);

    /* Aligned as RAM is, so that huge pages move whole. */
    uint8_t *base = aside->reserved + -(uintptr_t)reserved % HALITE_HUGE_BYTES;

    for (size_t i = 0; i < machine->block_count; i++) {
        aside->mappings[i] = (struct halite_mapping){ .anonymous = true, .shared_fd = -1 };
        if (ram->mappings[i].shared_fd >= 0 && !halite_aside_is_small(&machine->blocks[i])) {
            aside->mappings[i] = ram->mappings[i];
        }
        aside->mappings[i].host = base + machine->blocks[i].first_page * HALITE_PAGE_BYTES;
    }
    return read_boundaries(aside, err) ? TAKE(aside) : NULL;
}

static size_t bytes_in_vma(const struct halite_aside *aside, const uint8_t *from, size_t bytes)
{
    for (size_t i = 0; i < aside->boundary_count; i++) {
        if (aside->boundaries[i] > (uintptr_t)from) {
            return MIN(bytes, aside->boundaries[i] - (uintptr_t)from);
        }
    }
    return bytes;
}

static bool move_tables(struct halite_aside *aside, uint8_t *from, uint8_t *to, size_t bytes,
                        struct halite_error *err)
{
    for (size_t done = 0, step; done < bytes; done += step) {
        step = bytes_in_vma(aside, from + done, bytes - done);
        if (mremap(from + done, step, step, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP,
                   to + done) == MAP_FAILED) {
            int cause = errno;

            /* A failed move may have unmapped its target, which is ours to unmap later. */
            (void)mmap(to + done, step, PROT_READ,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE, -1, 0);
            return halite_fail_errno(
                err, cause,
                "cannot take a snapshot of guest RAM (check vm.overcommit_memory and ulimit -v)");
        }
        aside->moved_bytes = done + step;
    }
    return true;
}

static bool move_block(struct halite_aside *aside, const struct halite_mapping *from, uint8_t *to,
                       size_t bytes, struct halite_error *err)
{
    /* Registering comes first: otherwise one stray read would map zeros where data belongs. */
    bool moved = (from->tmpl ? halite_uffd_register_minor : halite_uffd_register)(
                     aside->uffd, (uintptr_t)from->host, bytes, err) &&
                 move_tables(aside, from->host, to, bytes, err);

    /* Or each page that is unpacked into a hole could take 2 MiB. */
    if (aside->was_registered) {
        madvise(to, bytes, MADV_NOHUGEPAGE);
    }
    return moved;
}

static bool make_room(uint8_t *copy, size_t bytes, struct halite_error *err)
{
    return mprotect(copy, bytes, PROT_READ | PROT_WRITE) == 0 ||
           halite_fail_errno(err, errno,
                             "cannot allocate memory for a snapshot of guest RAM "
                             "(check vm.overcommit_memory)");
}

static bool copy_block(const uint8_t *from, uint8_t *to, size_t bytes, struct halite_error *err)
{
    return make_room(to, bytes, err) && memcpy(to, from, bytes);
}

/* QEMU does not align a file's mapping, and tables move whole only between like addresses. */
static uint8_t *tables_of(const struct halite_aside *aside, size_t block)
{
    return aside->mappings[block].host + aside->tables_offset + block * HALITE_HUGE_BYTES +
           (uintptr_t)aside->ram->mappings[block].host % HALITE_HUGE_BYTES;
}

/*
 * Moving small page tables away is many times quicker than emptying them, and quicker again before
 * registering, after which Linux moves them entry by entry. What is left to empty is hugetlb pages,
 * which are few, and whatever a stray read has mapped meanwhile.
 */
static bool unmap_block(struct halite_aside *aside, size_t block, size_t bytes,
                        struct halite_error *err)
{
    const struct halite_mapping *from = &aside->ram->mappings[block];
    uint8_t *copy = aside->mappings[block].host;

    if (!make_room(copy, bytes, err) ||
        (!from->hugetlb && !move_tables(aside, from->host, tables_of(aside, block), bytes, err)) ||
        !halite_uffd_register_minor(aside->uffd, (uintptr_t)from->host, bytes, err)) {
        return false;
    }
    madvise(copy, bytes, from->hugetlb ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    return madvise(from->host, bytes, MADV_DONTNEED) == 0 ||
           halite_fail_errno(err, errno,
                             "cannot unmap the guest's shared RAM to take a snapshot "
                             "of it");
}

bool halite_aside_move(struct halite_aside *aside, struct halite_error *err)
{
    for (size_t i = 0; i < aside->ram->machine->block_count; i++) {
        const struct halite_ram_block *block = &aside->ram->machine->blocks[i];
        uint8_t *from = aside->ram->mappings[i].host, *to = aside->mappings[i].host;
        size_t bytes = block->page_count * HALITE_PAGE_BYTES;

        aside->registered_count = i + 1;
        aside->moved_bytes = 0;
        if (aside->mappings[i].shared_fd >= 0) {
            if (!unmap_block(aside, i, bytes, err)) {
                return false;
            }
        } else if (halite_aside_is_small(block)
                       ? !copy_block(from, to, bytes, err)
                       : !move_block(aside, &aside->ram->mappings[i], to, bytes, err)) {
            return false;
        }
    }
    return true;
}

uint32_t halite_aside_moved_pages(const struct halite_aside *aside, size_t block)
{
    if (block + 1 < aside->registered_count) {
        return aside->ram->machine->blocks[block].page_count;
    }
    return block < aside->registered_count ? (uint32_t)(aside->moved_bytes / HALITE_PAGE_BYTES) : 0;
}

const struct halite_ram *halite_aside_copy(const struct halite_aside *aside)
{
    return &aside->copy;
}

uint8_t *halite_aside_original(const struct halite_aside *aside, uint32_t page)
{
    const struct halite_machine *machine = aside->ram->machine;
    const struct halite_ram_block *block = halite_machine_block_of(machine, page);

    return tables_of(aside, (size_t)(block - machine->blocks)) +
           (page - block->first_page) * HALITE_PAGE_BYTES;
}

void halite_aside_free(struct halite_aside *aside)
{
    if (!aside) {
        return;
    }
    for (size_t i = 0; !aside->was_registered && i < aside->registered_count; i++) {
        const struct halite_ram_block *block = &aside->ram->machine->blocks[i];

        if (!halite_aside_is_small(block)) {
            halite_uffd_unregister(aside->uffd, (uintptr_t)aside->ram->mappings[i].host,
                                   block->page_count * HALITE_PAGE_BYTES);
        }
    }
    if (aside->reserved) {
        munmap(aside->reserved, aside->reserved_bytes);
    }
    free(aside->mappings);
    free(aside->boundaries);
    free(aside);
}
