/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A private mapping of a template, whose first half is data and whose second is a hole. */
#include <linux/userfaultfd.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "halite/format/ticket.h"
#include "halite/host/pagemap.h"
#include "halite/host/template.h"
#include "halite/host/uffd.h"
#include "tests/unit/fixture.h"

enum {
    PAGES = HALITE_HUGE_PAGES,
    HOLE = PAGES / 2,
    SHARED = 's',
    OWN = 'o',
};

static struct {
    struct halite_template *tmpl;
    uint8_t *ram;
    int uffd;
    struct halite_error err;
} t;

static uint8_t *page_at(uint8_t *base, size_t page)
{
    return base + page * HALITE_PAGE_BYTES;
}

static void prepare(void)
{
    static uint8_t data[HOLE * HALITE_PAGE_BYTES];

    if ((t.uffd = halite_uffd_new(-1, &t.err)) < 0) {
        cr_skip_test("needs userfaultfd");
    }
    memset(data, SHARED, sizeof(data));
    t.tmpl = halite_template_create(PAGES, &t.err);
    t.ram = halite_alloc_pages(PAGES, &t.err);
    cr_assert(t.tmpl && t.ram, "%s", t.err.message);
    halite_template_fill(t.tmpl, 0, HOLE, data);
    halite_template_finish(t.tmpl);
    cr_assert(halite_template_map(t.tmpl, 0, PAGES, t.ram, &t.err), "%s", t.err.message);
}

static bool is_private(size_t page)
{
    const uint64_t is_file = UINT64_C(1) << 61;
    AUTO_CLOSE int pagemap = halite_pagemap_open();
    uint64_t entry;

    cr_assert(halite_pagemap_read(pagemap, page_at(t.ram, page), 1, &entry));
    return entry & HALITE_PAGEMAP_EXCLUSIVE && !(entry & is_file);
}

Test(tmpl, discarded_pages_are_zero_and_take_no_memory)
{
    prepare();
    *page_at(t.ram, 1) = OWN;
    cr_assert(is_private(1));
    halite_template_discard(t.uffd, page_at(t.ram, 1), 2 * HALITE_PAGE_BYTES);
    cr_assert(halite_page_is_zero(page_at(t.ram, 1)) && halite_page_is_zero(page_at(t.ram, 2)));
    cr_assert(!is_private(1) && !is_private(2));
    cr_assert(*page_at(t.ram, 0) == SHARED && *page_at(t.ram, 3) == SHARED);
}

Test(tmpl, discarding_gives_zeros_even_if_nothing_can_be_registered)
{
    prepare();
    halite_template_discard(-1, t.ram, HALITE_PAGE_BYTES);
    cr_assert(halite_page_is_zero(t.ram));
}

Test(tmpl, only_pages_that_differ_become_private)
{
    static uint8_t bytes[PAGES * HALITE_PAGE_BYTES];
    struct stat before, after;

    prepare();
    memset(bytes, SHARED, HOLE * HALITE_PAGE_BYTES);
    page_at(bytes, 2)[-1] = *page_at(bytes, HOLE + 1) = OWN;
    memset(page_at(bytes, 2), 0, HALITE_PAGE_BYTES);
    fstat(t.tmpl->fd, &before);
    cr_assert(halite_uffd_register_minor(t.uffd, (uintptr_t)t.ram, sizeof(bytes), &t.err) &&
                  halite_template_give(t.tmpl, 0, PAGES, bytes, t.uffd, (uintptr_t)t.ram, &t.err),
              "%s", t.err.message);
    halite_uffd_unregister(t.uffd, (uintptr_t)t.ram, sizeof(bytes));
    cr_assert_eq(memcmp(t.ram, bytes, sizeof(bytes)), 0);
    for (size_t page = 0; page < PAGES; page++) {
        cr_assert_eq(is_private(page), page == 1 || page == HOLE + 1, "page %zu", page);
    }
    *page_at(t.ram, HOLE) = OWN;
    fstat(t.tmpl->fd, &after);
    cr_assert_eq(after.st_blocks, before.st_blocks);
}

static void *write_first_page(void *opaque)
{
    *t.ram = OWN;
    return opaque;
}

/* As when it faults while another thread copies the page on write. */
Test(tmpl, a_thread_that_waits_for_a_page_that_is_there_is_woken)
{
    struct uffdio_continue quietly = { .mode = UFFDIO_CONTINUE_MODE_DONTWAKE };
    struct halite_fault fault;
    pthread_t writer;

    prepare();
    quietly.range = (struct uffdio_range){ (uintptr_t)t.ram, HALITE_PAGE_BYTES };
    cr_assert(halite_uffd_register_minor(t.uffd, (uintptr_t)t.ram, HALITE_PAGE_BYTES, &t.err) &&
              halite_thread_start(&writer, "writer", write_first_page, NULL, &t.err));
    cr_assert_eq(poll(&(struct pollfd){ t.uffd, POLLIN, 0 }, 1, -1), 1);
    cr_assert_eq(halite_uffd_read(t.uffd, &fault, 1, &t.err), 1);
    cr_assert_eq(ioctl(t.uffd, UFFDIO_CONTINUE, &quietly), 0);
    cr_assert(halite_template_give(t.tmpl, 0, 1, NULL, t.uffd, fault.address, &t.err));
    cr_assert_eq(pthread_timedjoin_np(writer, NULL, &(struct timespec){ time(NULL) + 20, 0 }), 0);
    cr_assert_eq(*t.ram, OWN);
}

Test(tmpl, a_file_that_could_change_is_refused)
{
    struct stat status;
    int fd = memfd_create("unsealed", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    prepare();
    cr_assert(fstat(t.tmpl->fd, &status) == 0 && ftruncate(fd, status.st_size) == 0);
    cr_assert_null(halite_template_open(fd, PAGES, &t.err));
    cr_assert_null(halite_template_open(dup(t.tmpl->fd), 2 * PAGES, &t.err));
}

Test(ticket, has_the_layout_of_version_1)
{
    uint8_t golden[] = "\x89HALTKT\n\1\0\0\0\1\0\0\0"
                       "0123456789abcdef"
                       "the template key";
    uint8_t raw[HALITE_TICKET_BYTES];
    struct halite_ticket ticket = { 0 };

    cr_assert(halite_ticket_decode(golden, HALITE_TICKET_MIN_BYTES, &ticket, &t.err));
    cr_assert(ticket.shares && !ticket.has_key);
    cr_assert_eq(halite_ticket_encode(&ticket, raw), HALITE_TICKET_MIN_BYTES);
    cr_assert_eq(memcmp(raw, golden, HALITE_TICKET_MIN_BYTES), 0);
    golden[12] = 3;
    cr_assert(halite_ticket_decode(golden, HALITE_TICKET_BYTES, &ticket, &t.err) && ticket.has_key);
    cr_assert_eq(halite_ticket_encode(&ticket, raw), HALITE_TICKET_BYTES);
    cr_assert_eq(memcmp(raw, golden, sizeof(raw)), 0);
    golden[HALITE_MAGIC_BYTES] = 2;
    cr_assert_not(halite_ticket_decode(golden, HALITE_TICKET_BYTES, &ticket, &t.err));
    cr_assert_eq(t.err.code, HALITE_UNSUPPORTED);
}
