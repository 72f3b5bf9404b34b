/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/write/plan.h"

#include "halite/base/util.h"
#include "halite/guest/pagewalk.h"
#include "halite/write/similar.h"

/*
 * A memory block that follows a similar one waits for the end of a stretch this long. Quick codecs
 * find one long match far more surely than many short ones, but both sides must fall in one unit.
 */
#define STRETCH_PAGES 4u

/* A stretch of `sequence` with one origin and, in an address space, no large gap. */
struct span {
    struct halite_origin origin;
    struct halite_space space;
    size_t start, end;
    uint32_t cpu; /* Whose touches it is taken to get, once it has had one. */
    bool is_touched;
};

struct cursor {
    uint32_t place;              /* How many memory blocks it has passed. */
    uint32_t block;              /* The next in physical order. */
    struct halite_origin origin; /* Of the last. */
};

struct follower {
    uint32_t place; /* It comes once the cursor has reached this. */
    uint32_t block;
};

struct halite_plan {
    const struct halite_machine *machine;
    const struct halite_page_set *pages;
    uint32_t memory_block_pages;

    uint32_t *sequence; /* Memory blocks. Physical order follows them. */
    size_t length, capacity;
    struct span *spans;
    size_t span_count, span_capacity;

    uint32_t *positions; /* See position_of(). */
    uint64_t *cpu_loads; /* By vCPU: the length of its spans. */

    size_t kernel_length; /* Of the end of `sequence` that is the kernel's. */

    struct follower *followers; /* By place. */
    size_t follower_count, follower_capacity;

    struct cursor cursor;
    size_t next_follower;
};
DEFINE_AUTO(halite_plan)

/* A memory block's position in `sequence` plus 1, or 0; NULL for one that has no pages. */
static uint32_t *position_of(const struct halite_plan *plan, uint32_t block)
{
    uint32_t first = block * plan->memory_block_pages;
    uint32_t rank = halite_page_set_rank(plan->pages, first);

    return rank < halite_page_set_rank(plan->pages, first + plan->memory_block_pages)
               ? &plan->positions[rank]
               : NULL;
}

/* Moves *block on to the first memory block that has pages, if there is one. */
static bool find_block(const struct halite_plan *plan, uint32_t *block)
{
    uint32_t page = halite_page_set_next(plan->pages, *block * plan->memory_block_pages);

    if (page != HALITE_NO_PAGE) {
        *block = page / plan->memory_block_pages;
    }
    return page != HALITE_NO_PAGE;
}

static bool add_span(struct halite_plan *plan, enum halite_origin_kind kind,
                     struct halite_space space, struct halite_error *err)
{
    struct span span = {
        .origin = { kind, space.root }, .space = space, .start = plan->length, .end = plan->length
    };

    return APPEND(plan->spans, plan->span_count, plan->span_capacity, span, err);
}

static bool add_block(struct halite_plan *plan, uint32_t block, struct halite_error *err)
{
    if (!APPEND(plan->sequence, plan->length, plan->capacity, block, err)) {
        return false;
    }
    plan->spans[plan->span_count - 1].end = plan->length;
    return true;
}

static bool visit_space(void *opaque, struct halite_space space, struct halite_error *err)
{
    enum halite_origin_kind kind = space.is_kernel ? HALITE_ORIGIN_KERNEL : HALITE_ORIGIN_USER;

    return add_span(opaque, kind, space, err);
}

static bool visit_gap(void *opaque, struct halite_error *err)
{
    struct halite_plan *plan = opaque;
    const struct span *last = &plan->spans[plan->span_count - 1];

    return last->start == last->end || add_span(plan, last->origin.kind, last->space, err);
}

static bool visit_page(void *opaque, uint32_t page, struct halite_error *err)
{
    struct halite_plan *plan = opaque;
    uint32_t block = page / plan->memory_block_pages;
    uint32_t *position = position_of(plan, block);

    if (!position || *position) {
        return true;
    }
    *position = (uint32_t)plan->length + 1;
    plan->kernel_length += plan->spans[plan->span_count - 1].space.is_kernel;
    return add_block(plan, block, err);
}

static bool shuffle(struct halite_plan *plan, struct halite_error *err)
{
    unsigned short state[3] = { 1, 2, 3 };

    if (!add_span(plan, HALITE_ORIGIN_RANDOM, (struct halite_space){ 0 }, err)) {
        return false;
    }
    for (uint32_t block = 0; find_block(plan, &block); block++) {
        size_t last = plan->length, other = (size_t)nrand48(state) % (last + 1);

        if (!add_block(plan, block, err)) {
            return false;
        }
        plan->sequence[last] = plan->sequence[other];
        plan->sequence[other] = block;
    }
    return true;
}

struct halite_plan *halite_plan_new(const struct halite_machine *machine,
                                    const struct halite_memory *memory,
                                    const struct halite_page_set *pages, enum halite_order order,
                                    uint32_t memory_block_pages, struct halite_error *err)
{
    AUTO(halite_plan) *plan = halite_alloc(1, sizeof(*plan), err);
    struct halite_walk_visitor visitor = { visit_space, visit_page, plan, visit_gap };

    if (!plan) {
        return NULL;
    }
    plan->machine = machine;
    plan->memory_block_pages = memory_block_pages;
    plan->pages = pages;
    if (!(plan->positions = halite_alloc(halite_page_set_count(pages), sizeof(uint32_t), err)) ||
        !(plan->cpu_loads = halite_alloc(machine->cpu_count, sizeof(*plan->cpu_loads), err))) {
        return NULL;
    }
    bool good =
        order == HALITE_ORDER_PHYSICAL ||
        (order == HALITE_ORDER_RANDOM ? shuffle(plan, err)
                                      : halite_pagewalk(machine, memory, pages, &visitor, err));

    return good ? TAKE(plan) : NULL;
}

void halite_plan_free(struct halite_plan *plan)
{
    if (plan) {
        free(plan->sequence);
        free(plan->spans);
        free(plan->positions);
        free(plan->cpu_loads);
        free(plan->followers);
        free(plan);
    }
}

static struct span *span_of(const struct halite_plan *plan, uint32_t position)
{
    return &plan->spans[LOWER_BOUND(i, plan->span_count - 1, plan->spans[i].end < position)];
}

/* Goes through the order as it is without followers. */
static bool advance(const struct halite_plan *plan, struct cursor *cursor, uint32_t *block)
{
    if (cursor->place < plan->length) {
        /* Whatever the guest does needs the kernel, which the walk comes to last. */
        size_t at = (cursor->place + plan->length - plan->kernel_length) % plan->length;

        *block = plan->sequence[at];
        cursor->origin = span_of(plan, (uint32_t)at + 1)->origin;
    } else if (find_block(plan, &cursor->block)) {
        *block = cursor->block++;
        cursor->origin = (struct halite_origin){ .kind = HALITE_ORIGIN_PHYSICAL };
    } else {
        return false;
    }
    cursor->place++;
    return true;
}

static int by_place(const void *a, const void *b)
{
    const struct follower *left = a, *right = b;
    uint64_t x = (uint64_t)left->place << 32 | left->block;
    uint64_t y = (uint64_t)right->place << 32 | right->block;

    return (x > y) - (x < y);
}

/* The kernel's pages take no part, so that nothing lengthens what a restore needs first. */
bool halite_plan_group(struct halite_plan *plan, const uint32_t *signatures,
                       struct halite_error *err)
{
    AUTO_FREE struct halite_sightings *sightings =
        halite_sightings_new(halite_page_set_count(plan->pages), err);
    uint32_t size = plan->memory_block_pages, stretch = DIV_UP(STRETCH_PAGES, size);
    struct cursor cursor = { .place = (uint32_t)plan->kernel_length };

    if (!sightings) {
        return false;
    }
    for (uint32_t block; advance(plan, &cursor, &block);) {
        bool may_follow = cursor.origin.kind == HALITE_ORIGIN_PHYSICAL;
        uint32_t rank = halite_page_set_rank(plan->pages, block * size);
        uint32_t end = halite_page_set_rank(plan->pages, (block + 1) * size);
        uint32_t place = DIV_UP(cursor.place, stretch) * stretch;

        if (may_follow && plan->positions[rank]) {
            continue;
        }
        for (; rank < end; rank++) {
            uint32_t first = signatures[rank]
                                 ? halite_sightings_meet(sightings, signatures[rank], place)
                                 : place;

            place = may_follow ? MIN(place, first) : place;
        }
        if (place < cursor.place &&
            !APPEND(plan->followers, plan->follower_count, plan->follower_capacity,
                    ((struct follower){ place, block }), err)) {
            return false;
        }
    }
    if (plan->followers) {
        qsort(plan->followers, plan->follower_count, sizeof(*plan->followers), by_place);
    }
    return true;
}

bool halite_plan_next(struct halite_plan *plan, uint32_t *page, struct halite_origin *origin)
{
    uint32_t block;

    if (plan->next_follower < plan->follower_count &&
        plan->followers[plan->next_follower].place <= plan->cursor.place) {
        block = plan->followers[plan->next_follower++].block;
    } else if (!advance(plan, &plan->cursor, &block)) {
        return false;
    }
    *page = block * plan->memory_block_pages;
    *origin = plan->cursor.origin;
    return true;
}

static uint32_t least_loaded_cpu(const struct halite_plan *plan, struct halite_space space)
{
    uint32_t best = HALITE_UNKNOWN_CPU;

    for (uint32_t cpu = 0; cpu < plan->machine->cpu_count; cpu++) {
        if (halite_space_is_live(space, &plan->machine->cpus[cpu]) &&
            (best == HALITE_UNKNOWN_CPU || plan->cpu_loads[cpu] < plan->cpu_loads[best])) {
            best = cpu;
        }
    }
    return best;
}

uint32_t halite_plan_attribute(struct halite_plan *plan, struct halite_touch touch)
{
    const uint32_t *position = position_of(plan, touch.page / plan->memory_block_pages);
    bool is_known = touch.cpu < plan->machine->cpu_count;

    if (!position || !*position) {
        return is_known ? touch.cpu : HALITE_UNKNOWN_CPU;
    }
    struct span *span = span_of(plan, *position);

    if (!span->is_touched) {
        span->is_touched = true;
        span->cpu = is_known ? touch.cpu : least_loaded_cpu(plan, span->space);
        if (span->cpu != HALITE_UNKNOWN_CPU) {
            plan->cpu_loads[span->cpu] += span->end - span->start;
        }
    }
    return is_known ? touch.cpu : span->cpu;
}
