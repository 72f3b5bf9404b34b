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

#include "halite/base/glib.h"
#include "halite/base/io.h"

enum {
    WINDOW_BYTES = 128 * 1024,
    /* A gap this small, of page headers or of pages that went elsewhere, is still in order. */
    NEAR_BYTES = 3 * HALITE_PAGE_BYTES,
};

/* Consecutive pages at even distances in the file. */
struct run {
    uint64_t offset;
    uint32_t first_page;
    uint16_t page_count, stride;
};

struct halite_page_store {
    struct halite_memory memory;
    uint64_t serial; /* Tells this store's windows from those of an earlier one. */
    int fd;
    enum halite_page_layout layout;

    /* Under lock until it is sealed, and then constant. */
    pthread_mutex_t lock;
    uint64_t end; /* Of the last page. */
    struct halite_page_set *pages;
    struct run *runs; /* For scattered pages, until it is sealed: in the order they were set. */
    size_t run_count, run_capacity;
    uint64_t *offsets; /* And afterwards, by rank. */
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

    if (!halite_page_set_has(store->pages, page)) {
        return memset(scratch, 0, HALITE_PAGE_BYTES);
    }
    uint64_t offset = store->offsets ? store->offsets[halite_page_set_rank(store->pages, page)]
                                     : page * HALITE_PAGE_BYTES;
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
    AUTO(halite_page_store) *store = g_new0(struct halite_page_store, 1);

    pthread_mutex_init(&store->lock, NULL);
    store->layout = layout;
    if ((store->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0) {
        return halite_fail_errno_null(err, errno, "cannot duplicate a file descriptor");
    }
    if (!(store->pages = halite_page_set_new(page_count, err))) {
        return NULL;
    }
    store->serial = ++last_serial;
    store->memory = (struct halite_memory){
        .page = read_page,
        .populated_set = store->pages,
        .opaque = store,
    };
    return TAKE(store);
}

void halite_page_store_free(struct halite_page_store *store)
{
    if (store) {
        close_fd(&store->fd);
        free(store->offsets);
        free(store->runs);
        halite_page_set_free(store->pages);
        pthread_mutex_destroy(&store->lock);
        free(store);
    }
}

static bool extend_run(struct run *run, uint32_t page, uint64_t offset)
{
    uint64_t distance = offset - run->offset;

    if (page != run->first_page + run->page_count || run->page_count == UINT16_MAX ||
        (run->page_count == 1 ? distance > UINT16_MAX
                              : distance != (uint64_t)run->page_count * run->stride)) {
        return false;
    }
    run->stride = (uint16_t)(distance / run->page_count++);
    return true;
}

bool halite_page_store_set(struct halite_page_store *store, uint32_t page, uint64_t offset,
                           struct halite_error *err)
{
    LOCK_GUARD(&store->lock);
    if (offset == HALITE_PAGE_IS_ZERO) {
        halite_page_set_remove(store->pages, page);
        return true;
    }
    if (store->layout == HALITE_PAGES_SCATTERED &&
        !(store->run_count && extend_run(&store->runs[store->run_count - 1], page, offset)) &&
        !APPEND(store->runs, store->run_count, store->run_capacity,
                ((struct run){ offset, page, 1, 0 }), err)) {
        return false;
    }
    store->end = MAX(store->end, offset + HALITE_PAGE_BYTES);
    return halite_page_set_add(store->pages, page, err);
}

bool halite_page_store_seal(struct halite_page_store *store, struct halite_error *err)
{
    AUTO_FREE struct run *runs = TAKE(store->runs);

    halite_page_set_seal(store->pages);
    if (runs && !(store->offsets = halite_alloc(halite_page_set_count(store->pages),
                                                sizeof(*store->offsets), err))) {
        return false;
    }
    for (size_t i = 0; runs && i < store->run_count; i++) {
        for (uint32_t j = 0; j < runs[i].page_count; j++) {
            if (halite_page_set_has(store->pages, runs[i].first_page + j)) {
                store->offsets[halite_page_set_rank(store->pages, runs[i].first_page + j)] =
                    runs[i].offset + (uint64_t)j * runs[i].stride;
            }
        }
    }
    return true;
}

const struct halite_memory *halite_page_store_memory(const struct halite_page_store *store)
{
    return &store->memory;
}
