/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/engine/pool.h"

#include <errno.h>
#include <semaphore.h>

#include "halite/base/util.h"
#include "halite/host/idle-time.h"

#define MAX_THREADS 8u
/* One to work on and one to go on with. A demoted thread gets only one, since it may starve. */
#define RING_SLOTS 2u
#define STUCK_US UINT64_C(5000000)
#define DEMOTED_STUCK_US UINT64_C(60000000)

struct member {
    /* Constant while the thread runs. */
    struct halite_pool *pool;
    struct halite_placer placer;
    pthread_t thread;

    struct halite_loaded_block *ring[RING_SLOTS];
    sem_t has_work;          /* Publishes a slot to the thread. */
    atomic_uint finished;    /* Publishes its loaded block to the owner. */
    _Atomic uint64_t cpu_us; /* Publishes nothing. */

    /* The owner's. */
    unsigned added, reaped;
    uint64_t busy_since_us;
};

struct halite_pool {
    void (*demote)(void);
    int done_fd;
    atomic_bool stopping;
    unsigned count;
    struct member members[MAX_THREADS];
};
DEFINE_AUTO(halite_pool)

static void *run_member(void *opaque)
{
    struct member *self = opaque;

    if (self->pool->demote) {
        self->pool->demote();
    }
    while (TEMP_FAILURE_RETRY(sem_wait(&self->has_work)) == 0 && !self->pool->stopping) {
        struct halite_loaded_block *loaded = self->ring[self->finished % RING_SLOTS];

        halite_discards_block(self->placer.placement->discards);
        if (halite_loaded_block_place(loaded, &self->placer, &loaded->error)) {
            loaded->error.code = HALITE_OK;
        }
        halite_discards_unblock(self->placer.placement->discards);
        self->cpu_us = halite_thread_cpu_us();
        self->finished++;
        halite_event_signal(self->pool->done_fd);
    }
    return NULL;
}

struct halite_pool *halite_pool_new(struct halite_placement *placement, void (*demote)(void),
                                    int done_fd, struct halite_error *err)
{
    AUTO(halite_pool) *pool = halite_alloc(1, sizeof(*pool), err);
    unsigned cpus = halite_cpu_count();

    if (!pool) {
        return NULL;
    }
    pool->demote = demote;
    pool->done_fd = done_fd;
    for (; pool->count < MIN(cpus, MAX_THREADS); pool->count++) {
        struct member *member = &pool->members[pool->count];

        member->pool = pool;
        member->placer =
            (struct halite_placer){ .placement = placement, .unpacker = halite_unpacker_new(err) };
        sem_init(&member->has_work, 0, 0);
        if (!member->placer.unpacker ||
            !halite_thread_start(&member->thread, demote ? "halite-fill" : "halite-install",
                                 run_member, member, err)) {
            halite_unpacker_free(member->placer.unpacker);
            return NULL;
        }
    }
    return TAKE(pool);
}

void halite_pool_free(struct halite_pool *pool)
{
    if (!pool) {
        return;
    }
    pool->stopping = true;
    for (unsigned i = 0; i < pool->count; i++) {
        sem_post(&pool->members[i].has_work);
    }
    for (unsigned i = 0; i < pool->count; i++) {
        pthread_join(pool->members[i].thread, NULL);
        halite_unpacker_free(pool->members[i].placer.unpacker);
    }
    free(pool);
}

static unsigned load_of(const struct member *member)
{
    return member->added - member->reaped;
}

bool halite_pool_add(struct halite_pool *pool, struct halite_loaded_block *loaded, unsigned width)
{
    struct member *idlest = pool->members;

    for (unsigned i = 1; i < MIN(pool->count, width); i++) {
        if (load_of(&pool->members[i]) < load_of(idlest)) {
            idlest = &pool->members[i];
        }
    }
    if (load_of(idlest) == (pool->demote ? 1 : RING_SLOTS)) {
        return false;
    }
    if (!load_of(idlest)) {
        idlest->busy_since_us = halite_now_us();
    }
    idlest->ring[idlest->added++ % RING_SLOTS] = loaded;
    sem_post(&idlest->has_work);
    return true;
}

struct halite_loaded_block *halite_pool_reap(struct halite_pool *pool)
{
    for (unsigned i = 0; i < pool->count; i++) {
        struct member *member = &pool->members[i];

        if (member->reaped != member->finished) {
            member->busy_since_us = halite_now_us();
            return member->ring[member->reaped++ % RING_SLOTS];
        }
    }
    return NULL;
}

uint64_t halite_pool_cpu_us(const struct halite_pool *pool)
{
    uint64_t sum = 0;

    for (unsigned i = 0; i < pool->count; i++) {
        sum += pool->members[i].cpu_us;
    }
    return sum;
}

bool halite_pool_is_stuck(const struct halite_pool *pool)
{
    uint64_t now_us = halite_now_us(), limit_us = pool->demote ? DEMOTED_STUCK_US : STUCK_US;

    for (unsigned i = 0; i < pool->count; i++) {
        if (load_of(&pool->members[i]) && now_us - pool->members[i].busy_since_us > limit_us) {
            return true;
        }
    }
    return false;
}
