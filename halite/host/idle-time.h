/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Paces background work so that it takes the processor time that nobody wants.
 *
 * A low priority cannot do that: libvirt's sandbox refuses setpriority(), a priority counts only
 * within a cgroup, and a thread that starves can hold a lock that the guest's faults need. So the
 * work runs at normal priority, on as many processors as the kernel says are idle, and gives way
 * when a vCPU has to wait. With none idle it gets a small share, so that it ends on any host.
 *
 * For one thread.
 */
#ifndef HALITE_IDLE_TIME_H
#define HALITE_IDLE_TIME_H

#include "halite/guest/trace.h"

#define HALITE_WATCHED_VCPUS 16

/* The scheduler's accounts. They only grow, unless processors or threads come and go. */
struct halite_cpu_accounts {
    uint64_t now_us;
    uint64_t spent_us;                        /* By the work. */
    uint64_t faulted_us;                      /* For which the guest has waited for pages. */
    uint64_t idle_us;                         /* On the processors that this thread may use, */
    unsigned cpu_count;                       /* which are so many. */
    uint64_t waited_us[HALITE_WATCHED_VCPUS]; /* By vCPUs that were ready to run. */
};

/* Its fields are private. A copy can go on in another thread. */
struct halite_idle_time {
    struct halite_cpu_threads vcpus;
    struct halite_cpu_accounts seen;
    uint64_t faulted_us;
    uint64_t due_us; /* When to look again. */
    unsigned cpus;
    uint64_t hold_us, hold_until_us; /* For how long `cpus` may not grow after a vCPU has waited. */
    bool is_step_due; /* One for each look, since the looks alone can use up the credit. */
    int64_t credit_us;
    uint64_t credited_us, debited_us; /* The time, and the work's, that `credit_us` is up to. */
};

/* The processor time of the calling thread. */
uint64_t halite_thread_cpu_us(void);

/* Borrows the threads, which may be none. `spent_us` is a clock of the work's processor time. */
void halite_idle_time_init(struct halite_idle_time *idle, struct halite_cpu_threads vcpus,
                           uint64_t spent_us);

/* For work that also answers faults: the sum of the guest's waits for them so far. */
void halite_idle_time_note_faults(struct halite_idle_time *idle, uint64_t faulted_us);

/* How many threads may work flat out. Call it every few milliseconds while there is work. */
unsigned halite_idle_time_cpus(struct halite_idle_time *idle, uint64_t spent_us);

/* If that said none: whether to take one short step all the same. */
bool halite_idle_time_take_step(struct halite_idle_time *idle);

/* The first two, for accounts that the caller supplies. */
void halite_idle_time_begin(struct halite_idle_time *idle, struct halite_cpu_threads vcpus,
                            const struct halite_cpu_accounts *accounts);
unsigned halite_idle_time_judge(struct halite_idle_time *idle,
                                const struct halite_cpu_accounts *accounts);

#endif
