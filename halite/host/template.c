/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/template.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "halite/base/io.h"
#include "halite/base/util.h"
#include "halite/host/uffd.h"

#define SEALS (F_SEAL_FUTURE_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

DEFINE_AUTO(halite_template)

static size_t word_count(uint32_t page_count)
{
    return DIV_UP((size_t)page_count, 64);
}

static size_t tail_bytes(uint32_t page_count)
{
    return HALITE_PAGE_BYTES + 2 * word_count(page_count) * sizeof(uint64_t);
}

static off_t file_bytes(uint32_t page_count)
{
    return (off_t)(page_count * HALITE_PAGE_BYTES + tail_bytes(page_count));
}

static struct halite_template *map_tail(int fd, uint32_t page_count, int protection,
                                        struct halite_error *err)
{
    AUTO(halite_template) *tmpl = halite_alloc(1, sizeof(*tmpl), err);

    if (!tmpl) {
        return NULL;
    }
    tmpl->fd = -1;
    tmpl->page_count = page_count;
    uint8_t *tail = mmap(NULL, tail_bytes(page_count), protection, MAP_SHARED, fd,
                         (off_t)(page_count * HALITE_PAGE_BYTES));

    if (tail == MAP_FAILED) {
        return halite_fail_errno_null(err, errno, "cannot map the template");
    }
    tmpl->progress = tail;
    tmpl->data = (_Atomic uint64_t *)(tail + HALITE_PAGE_BYTES);
    tmpl->zero = tmpl->data + word_count(page_count);
    return TAKE(tmpl);
}

static bool map_and_seal(struct halite_template *tmpl, int fd, struct halite_error *err)
{
    void *pages =
        mmap(NULL, tmpl->page_count * HALITE_PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    char path[32];

    tmpl->pages = pages == MAP_FAILED ? NULL : pages;
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    return (tmpl->pages && fcntl(fd, F_ADD_SEALS, SEALS) == 0 &&
            (tmpl->fd = open(path, O_RDONLY | O_CLOEXEC)) >= 0) ||
           halite_fail_errno(err, errno, "cannot make the template");
}

struct halite_template *halite_template_create(uint32_t page_count, struct halite_error *err)
{
    AUTO_CLOSE int fd = memfd_create(HALITE_TEMPLATE_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING);

    if (fd < 0 || ftruncate(fd, file_bytes(page_count)) < 0) {
        return halite_fail_errno_null(err, errno, "cannot make the template");
    }
    AUTO(halite_template) *tmpl = map_tail(fd, page_count, PROT_READ | PROT_WRITE, err);

    return tmpl && map_and_seal(tmpl, fd, err) ? TAKE(tmpl) : NULL;
}

struct halite_template *halite_template_open(int fd, uint32_t page_count, struct halite_error *err)
{
    AUTO_CLOSE int own = fd;
    int seals = fcntl(own, F_GET_SEALS);
    struct stat status;

    if (seals < 0 || (seals & SEALS) != SEALS || fstat(own, &status) < 0 ||
        status.st_size != file_bytes(page_count)) {
        return halite_fail_null(err, HALITE_CORRUPT,
                                "the template is not a sealed file of the right size");
    }
    struct halite_template *tmpl = map_tail(own, page_count, PROT_READ, err);

    if (tmpl) {
        tmpl->fd = take_fd(&own);
    }
    return tmpl;
}

void halite_template_finish(struct halite_template *tmpl)
{
    if (tmpl->pages) {
        munmap(TAKE(tmpl->pages), tmpl->page_count * HALITE_PAGE_BYTES);
    }
}

void halite_template_free(struct halite_template *tmpl)
{
    if (!tmpl) {
        return;
    }
    halite_template_finish(tmpl);
    if (tmpl->progress) {
        munmap(tmpl->progress, tail_bytes(tmpl->page_count));
    }
    close_fd(&tmpl->fd);
    free(tmpl);
}

bool halite_template_has_data(const struct halite_template *tmpl, uint32_t page)
{
    return tmpl->data[page / 64] >> (page % 64) & 1;
}

bool halite_template_knows(const struct halite_template *tmpl, uint32_t page)
{
    return (tmpl->data[page / 64] | tmpl->zero[page / 64]) >> (page % 64) & 1;
}

void halite_template_fill(struct halite_template *tmpl, uint32_t first_page, uint32_t count,
                          const uint8_t *bytes)
{
    uint8_t *to = tmpl->pages + first_page * HALITE_PAGE_BYTES;

    if (bytes) {
        /* Only saves a fault for each page. */
        madvise(to, count * HALITE_PAGE_BYTES, MADV_POPULATE_WRITE);
    }
    for (uint32_t i = 0, page = first_page; i < count; i++, page++) {
        if (bytes && !halite_template_has_data(tmpl, page)) {
            memcpy(to + i * HALITE_PAGE_BYTES, bytes + i * HALITE_PAGE_BYTES, HALITE_PAGE_BYTES);
        }
        (bytes ? tmpl->data : tmpl->zero)[page / 64] |= UINT64_C(1) << (page % 64);
    }
}

bool halite_template_suits(const struct halite_ram_block *block)
{
    return block->page_count >= HALITE_HUGE_PAGES;
}

bool halite_template_covers(const struct halite_template *tmpl,
                            const struct halite_ram_block *block)
{
    return halite_template_suits(block) &&
           block->first_page + block->page_count <= tmpl->page_count;
}

bool halite_template_map(const struct halite_template *tmpl, uint32_t first_page, uint32_t count,
                         uint8_t *host, struct halite_error *err)
{
    if (mmap(host, count * HALITE_PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED,
             tmpl->fd, (off_t)(first_page * HALITE_PAGE_BYTES)) == MAP_FAILED) {
        return halite_fail_errno(err, errno, "cannot map the template");
    }
    /* Making a huge page would fill the template's holes, on behalf of all its clones. */
    madvise(host, count * HALITE_PAGE_BYTES, MADV_NOHUGEPAGE);
    return true;
}

static bool read_page(const struct halite_template *tmpl, uint32_t page, uint8_t *bytes,
                      struct halite_error *err)
{
    return halite_read_at(tmpl->fd, bytes, HALITE_PAGE_BYTES, page * HALITE_PAGE_BYTES, err);
}

bool halite_template_equals(const struct halite_template *tmpl, uint32_t page, const uint8_t *bytes)
{
    uint8_t own[HALITE_PAGE_BYTES];
    struct halite_error ignored; /* A copy is always right. */

    return page < tmpl->page_count && halite_template_has_data(tmpl, page) &&
           read_page(tmpl, page, own, &ignored) && memcmp(own, bytes, sizeof(own)) == 0;
}

bool halite_template_copy(const struct halite_template *tmpl, uint32_t first_page, uint32_t count,
                          int uffd, uint64_t address, struct halite_error *err)
{
    uint8_t bytes[HALITE_PAGE_BYTES];

    for (uint32_t i = 0; i < count; i++) {
        bool has_data = halite_template_has_data(tmpl, first_page + i);

        if ((has_data && !read_page(tmpl, first_page + i, bytes, err)) ||
            !halite_uffd_fill(uffd, address + i * HALITE_PAGE_BYTES, has_data ? bytes : NULL,
                              HALITE_PAGE_BYTES, err)) {
            return false;
        }
    }
    return true;
}

enum way {
    SHARE,
    ZERO,
    COPY,
};

static enum way way_for(const struct halite_template *tmpl, uint32_t page, const uint8_t *bytes)
{
    if (bytes ? halite_template_equals(tmpl, page, bytes) : halite_template_has_data(tmpl, page)) {
        return SHARE;
    }
    return !bytes || halite_page_is_zero(bytes) ? ZERO : COPY;
}

bool halite_template_give(const struct halite_template *tmpl, uint32_t first_page, uint32_t count,
                          const uint8_t *bytes, int uffd, uint64_t address,
                          struct halite_error *err)
{
    enum way next = count ? way_for(tmpl, first_page, bytes) : ZERO;

    for (uint32_t start = 0, end; start < count; start = end) {
        enum way way = next;

        for (end = start + 1; end < count; end++) {
            next = way_for(tmpl, first_page + end, bytes ? bytes + end * HALITE_PAGE_BYTES : NULL);
            if (next != way) {
                break;
            }
        }
        size_t offset = start * HALITE_PAGE_BYTES, length = (end - start) * HALITE_PAGE_BYTES;

        if (way == SHARE ? !halite_uffd_continue(uffd, address + offset, length, err)
                         : !halite_uffd_fill(uffd, address + offset,
                                             way == COPY ? bytes + offset : NULL, length, err)) {
            return false;
        }
    }
    return true;
}

void halite_template_discard(int uffd, uint8_t *host, size_t bytes)
{
    /* Registering comes first, so that no access meanwhile can map the template's page again. */
    bool is_zero = halite_uffd_register_minor(uffd, (uintptr_t)host, bytes, IGNORE_ERROR) &&
                   madvise(host, bytes, MADV_DONTNEED) == 0 &&
                   halite_uffd_fill(uffd, (uintptr_t)host, NULL, bytes, IGNORE_ERROR);

    halite_uffd_unregister(uffd, (uintptr_t)host, bytes);
    if (!is_zero) {
        /* As when the process may have no more mappings. The guest counts on the zeros. */
        memset(host, 0, bytes);
    }
}
