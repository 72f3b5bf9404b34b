/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Pages are read with pread(), not through a mapping, which would grow the process to the size of
 * the guest and turn a read error into SIGBUS. To save system calls each thread has a window on
 * the file, which widens while the thread reads in order.
 */
#include "halite/convert/page-store.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>

#include "halite/base/io.h"
#include "halite/base/util.h"

enum {
    WINDOW_BYTES = 128 * 1024,
    /* A gap this small, of page headers or of pages that went elsewhere, is still in order. */
    NEAR_BYTES = 3 * HALITE_PAGE_BYTES,
};

struct halite_page_store {
    struct halite_memory memory;
    uint64_t serial; /* Tells this store's windows from those of an earlier one. */
    int fd;
    _Atomic uint64_t end; /* Of the last page. Publishes nothing. */
    uint64_t *offsets;    /* NULL if pages lie by number. */
    uint64_t *populated;
};
DEFINE_AUTO(halite_page_store)

static _Thread_local struct window {
    uint64_t serial;
    uint64_t start;
    size_t length;
    uint8_t bytes[WINDOW_BYTES];
} window;

static bool move_window(const struct halite_page_store *store, uint64_t offset,
                        struct halite_error *err)
{
    bool is_in_order = window.serial == store->serial && offset >= window.start &&
                       offset <= window.start + window.length + NEAR_BYTES;
    size_t wanted = is_in_order ? MIN(window.length * 2 + 64, WINDOW_BYTES) : HALITE_PAGE_BYTES;

    window.serial = 0;
    window.start = offset;
    window.length = MIN(wanted, store->end - offset);
    if (!halite_read_at(store->fd, window.bytes, window.length, offset, err)) {
        return false;
    }
    window.serial = store->serial;
    return true;
}

static const uint8_t *read_page(void *opaque, uint32_t page, uint8_t *scratch,
                                struct halite_error *err)
{
    const struct halite_page_store *store = opaque;
    uint64_t offset = store->offsets ? store->offsets[page] : page * HALITE_PAGE_BYTES;

    if (!bit_test(store->populated, page)) {
        return memset(scratch, 0, HALITE_PAGE_BYTES);
    }
    bool is_in_window = window.serial == store->serial && offset >= window.start &&
                        offset + HALITE_PAGE_BYTES <= window.start + window.length;

    if (!is_in_window && !move_window(store, offset, err)) {
        return NULL;
    }
    return memcpy(scratch, window.bytes + (offset - window.start), HALITE_PAGE_BYTES);
}

struct halite_page_store *halite_page_store_new(int fd, uint32_t page_count,
                                                enum halite_page_layout layout,
                                                struct halite_error *err)
{
    static _Atomic uint64_t last_serial;
    AUTO(halite_page_store) *store = halite_alloc(1, sizeof(*store), err);

    if (!store) {
        return NULL;
    }
    if ((store->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0) {
        halite_error_set_errno(err, errno, "cannot duplicate a file descriptor");
        return NULL;
    }
    if ((layout == HALITE_PAGES_SCATTERED &&
         !(store->offsets = halite_alloc(page_count, sizeof(uint64_t), err))) ||
        !(store->populated = halite_bitmap_new(page_count, err))) {
        return NULL;
    }
    store->serial = ++last_serial;
    store->memory = (struct halite_memory){
        .page = read_page,
        .populated = store->populated,
        .opaque = store,
    };
    return TAKE(store);
}

void halite_page_store_free(struct halite_page_store *store)
{
    if (store) {
        close_fd(&store->fd);
        free(store->offsets);
        free(store->populated);
        free(store);
    }
}

void halite_page_store_set(struct halite_page_store *store, uint32_t page, uint64_t offset)
{
    uint64_t *word = &store->populated[page / 64], bit = UINT64_C(1) << (page % 64);

    if (offset == HALITE_PAGE_IS_ZERO) {
        __atomic_fetch_and(word, ~bit, __ATOMIC_RELAXED);
        return;
    }
    uint64_t end = store->end, page_end = offset + HALITE_PAGE_BYTES;

    while (end < page_end && !atomic_compare_exchange_weak(&store->end, &end, page_end)) {
    }
    if (store->offsets) {
        store->offsets[page] = offset;
    }
    __atomic_fetch_or(word, bit, __ATOMIC_RELAXED);
}

const struct halite_memory *halite_page_store_memory(const struct halite_page_store *store)
{
    return &store->memory;
}
