/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Small things that every module needs. Internal: its short names would collide in QEMU. */
#ifndef HALITE_UTIL_H
#define HALITE_UTIL_H

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#include "halite/base/error.h"

#define KIB UINT64_C(1024)
#define MIB (1024 * KIB)
#define GIB (1024 * MIB)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIV_UP(n, by) (((n) + (by)-1) / (by))
#define ARRAY_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Clean-up by scope. AUTO(x) declares a `struct x *` that x_free() releases; see DEFINE_AUTO. */
#define AUTO(type) __attribute__((cleanup(type##_auto))) struct type
#define AUTO_FREE __attribute__((cleanup(auto_free)))
#define AUTO_CLOSE __attribute__((cleanup(close_fd)))
#define TAKE(pointer) ((__typeof__(pointer))take_pointer(&(pointer)))

/* The last argument of a call whose failure needs no explanation. */
#define IGNORE_ERROR (&(struct halite_error){ 0 })

static inline void *take_pointer(void *slot)
{
    void *pointer = *(void **)slot;

    *(void **)slot = NULL;
    return pointer;
}

static inline void auto_free(void *slot)
{
    free(*(void **)slot);
}

static inline int take_fd(int *fd)
{
    int taken = *fd;

    *fd = -1;
    return taken;
}

static inline void close_fd(int *fd)
{
    if (*fd >= 0) {
        close(take_fd(fd));
    }
}

static inline void auto_unlock(pthread_mutex_t **mutex)
{
    pthread_mutex_unlock(*mutex);
}

/* Holds the mutex to the end of the scope. */
#define LOCK_GUARD(mutex)                                                                          \
    __attribute__((cleanup(auto_unlock), unused)) pthread_mutex_t *held_mutex =                    \
        (pthread_mutex_lock(mutex), (mutex))

/* A binary search for the first `index` of which `is_before` is false; `count` if there is none. */
#define LOWER_BOUND(index, count, is_before)                                                       \
    ({                                                                                             \
        size_t low_ = 0;                                                                           \
        for (size_t high_ = (count); low_ < high_;) {                                              \
            size_t index = (low_ + high_) / 2;                                                     \
            if (is_before) {                                                                       \
                low_ = index + 1;                                                                  \
            } else {                                                                               \
                high_ = index;                                                                     \
            }                                                                                      \
        }                                                                                          \
        low_;                                                                                      \
    })

static inline bool bit_test(const uint64_t *bits, uint64_t at)
{
    return bits[at / 64] >> (at % 64) & 1;
}

static inline void bit_set(uint64_t *bits, uint64_t at)
{
    bits[at / 64] |= UINT64_C(1) << (at % 64);
}

static inline void bit_clear(uint64_t *bits, uint64_t at)
{
    bits[at / 64] &= ~(UINT64_C(1) << (at % 64));
}

/* Zeroed memory, to be released with free(). Never NULL on success, even for a count of 0. */
void *halite_alloc(size_t count, size_t size, struct halite_error *err);
uint64_t *halite_bitmap_new(uint64_t bit_count, struct halite_error *err);

/*
 * Scratch pages, resident only once used. They bypass malloc(), which on freeing something this
 * large would start to hoard memory for the rest of the process's life.
 */
uint8_t *halite_alloc_pages(size_t count, struct halite_error *err);
void halite_free_pages(uint8_t *pages, size_t count);

/* Makes room for `count` elements in the array that `slot` points to. New ones are undefined. */
bool halite_grow(void *slot, size_t *capacity, size_t count, size_t size, struct halite_error *err);

#define APPEND(array, count, capacity, item, err)                                                  \
    (halite_grow(&(array), &(capacity), (count) + 1, sizeof(*(array)), err) &&                     \
     ((array)[(count)++] = (item), true))

/* The monotonic clock. */
uint64_t halite_now_us(void);

/* The processors that this thread may run on. */
unsigned halite_cpu_count(void);

/* Allows this process as many open files as its hard limit does. */
void halite_raise_fd_limit(void);

/* Starts a thread with all signals blocked. The name must be a constant. */
bool halite_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *opaque,
                         struct halite_error *err);

/* Gives the calling thread the lowest priority, if that is allowed. */
void halite_thread_demote(void);

/* A non-blocking eventfd, or -1; and its use as a doorbell. */
int halite_event_new(struct halite_error *err);
void halite_event_signal(int fd);
void halite_event_clear(int fd);

#endif
