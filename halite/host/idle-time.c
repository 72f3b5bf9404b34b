/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/host/idle-time.h"

#include <ctype.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "halite/base/io.h"
#include "halite/base/util.h"

/* /proc/stat counts in steps of 10 ms. The first look comes early, since work waits for it. */
#define FIRST_LOOK_US 20000
#define LOOK_US 50000
/* How much of a processor has to be free for the work to take it. */
#define FREE_PERCENT 70
#define SPARE_PERCENT 20
/* A vCPU that waits for longer wants a processor, or shares a cgroup's quota with the work. */
#define WAITING_PERCENT 20
#define LONGEST_HOLD_US 2000000
/* Of a processor for each vCPU, however busy the host. */
#define FLOOR_PERCENT 3
#define MAX_CREDIT_US 10000
#define LONGEST_DEBT_US 5000000

uint64_t halite_thread_cpu_us(void)
{
    struct timespec spent;

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &spent);
    return (uint64_t)spent.tv_sec * 1000000 + (uint64_t)spent.tv_nsec / 1000;
}

/* The sum of the numbers from `first` to `last` in a line, counting from 0. */
static uint64_t add_fields(const char *line, unsigned first, unsigned last)
{
    uint64_t sum = 0;

    for (unsigned i = 0; i <= last; i++) {
        char *end;
        uint64_t value = strtoull(line, &end, 10);

        sum += i >= first ? value : 0;
        line = end;
    }
    return sum;
}

/* Where the kernel does not tell, all processors count as idle, and only the vCPUs hold us back. */
static void read_idle(struct halite_cpu_accounts *accounts)
{
    FILE *stat = fopen("/proc/stat", "re");
    cpu_set_t allowed;
    bool is_confined = sched_getaffinity(0, sizeof(allowed), &allowed) == 0;
    uint64_t ticks = 0;
    char line[256];

    while (stat && fgets(line, sizeof(line), stat) && strncmp(line, "cpu", 3) == 0) {
        uint64_t cpu = add_fields(line + 3, 0, 0);

        if (isdigit((unsigned char)line[3]) && (!is_confined || CPU_ISSET(cpu, &allowed))) {
            ticks += add_fields(line + 3, 4, 5); /* idle and iowait */
            accounts->cpu_count++;
        }
    }
    if (stat) {
        fclose(stat);
    }
    accounts->idle_us = ticks * (1000000 / (uint64_t)sysconf(_SC_CLK_TCK));
    if (!accounts->cpu_count) {
        accounts->cpu_count = halite_cpu_count();
        accounts->idle_us = accounts->now_us * accounts->cpu_count;
    }
}

static uint64_t read_waited_us(uint32_t thread_id)
{
    char path[64], line[96] = "";

    snprintf(path, sizeof(path), "/proc/self/task/%u/schedstat", thread_id);
    return halite_read_text(path, line, sizeof(line)) ? add_fields(line, 1, 1) / 1000 : 0;
}

static struct halite_cpu_accounts read_accounts(struct halite_cpu_threads vcpus, uint64_t spent_us)
{
    struct halite_cpu_accounts accounts = { .now_us = halite_now_us(), .spent_us = spent_us };
    size_t count = MIN(vcpus.count, HALITE_WATCHED_VCPUS);

    read_idle(&accounts);
    for (size_t i = 0; i < count; i++) {
        accounts.waited_us[i] = read_waited_us(vcpus.ids[i * vcpus.count / count]);
    }
    return accounts;
}

void halite_idle_time_begin(struct halite_idle_time *idle, struct halite_cpu_threads vcpus,
                            const struct halite_cpu_accounts *accounts)
{
    *idle = (struct halite_idle_time){
        .vcpus = vcpus,
        .seen = *accounts,
        .due_us = accounts->now_us + FIRST_LOOK_US,
        .credit_us = MAX_CREDIT_US,
        .credited_us = accounts->now_us,
        .debited_us = accounts->spent_us,
    };
}

void halite_idle_time_init(struct halite_idle_time *idle, struct halite_cpu_threads vcpus,
                           uint64_t spent_us)
{
    struct halite_cpu_accounts accounts = read_accounts(vcpus, spent_us);

    halite_idle_time_begin(idle, vcpus, &accounts);
}

static uint64_t growth(uint64_t before, uint64_t after)
{
    return after > before ? after - before : 0;
}

/* Work on idle processors is free. */
static void keep_books(struct halite_idle_time *idle, uint64_t now_us, uint64_t spent_us)
{
    int64_t percent = FLOOR_PERCENT * (int64_t)MIN(MAX(idle->vcpus.count, 1), idle->seen.cpu_count);
    int64_t earned_us = (int64_t)(now_us - idle->credited_us) * percent / 100;
    int64_t credit_us =
        idle->credit_us + earned_us - (idle->cpus ? 0 : (int64_t)(spent_us - idle->debited_us));

    idle->credit_us = MAX(MIN(credit_us, MAX_CREDIT_US), -LONGEST_DEBT_US * percent / 100);
    idle->credited_us = now_us;
    idle->debited_us = spent_us;
}

static bool has_vcpu_waited(const struct halite_cpu_accounts *before,
                            const struct halite_cpu_accounts *after)
{
    for (size_t i = 0; i < HALITE_WATCHED_VCPUS; i++) {
        if (100 * growth(before->waited_us[i], after->waited_us[i]) >
            WAITING_PERCENT * (after->now_us - before->now_us)) {
            return true;
        }
    }
    return false;
}

unsigned halite_idle_time_judge(struct halite_idle_time *idle,
                                const struct halite_cpu_accounts *accounts)
{
    const struct halite_cpu_accounts *seen = &idle->seen;
    uint64_t now_us = accounts->now_us, elapsed_us = MAX(now_us - seen->now_us, 1);
    uint64_t idle_us = growth(seen->idle_us, accounts->idle_us);
    uint64_t spent_us = growth(seen->spent_us, accounts->spent_us);
    /* The work may keep what it was given, and all that it took if there was still time to spare.
     */
    uint64_t kept_us = 100 * idle_us >= SPARE_PERCENT * elapsed_us
                           ? spent_us
                           : MIN(spent_us, idle->cpus * elapsed_us);
    /* A processor that a fault has freed is needed to answer it, and then by the vCPU again. */
    uint64_t faulted_us = MIN(growth(seen->faulted_us, accounts->faulted_us), elapsed_us);
    uint64_t percent = 100 * growth(faulted_us, idle_us + kept_us) / elapsed_us;
    unsigned cpus =
        percent < FREE_PERCENT ? 0 : (unsigned)MIN((percent + 50) / 100, accounts->cpu_count);

    keep_books(idle, now_us, accounts->spent_us);
    if (has_vcpu_waited(seen, accounts)) {
        /* Under a quota the processors look idle again at once, so try less and less often. */
        if (idle->cpus) {
            idle->hold_us = MIN(MAX(2 * idle->hold_us, LOOK_US), LONGEST_HOLD_US);
            idle->hold_until_us = now_us + idle->hold_us;
        }
        cpus = MIN(cpus, idle->cpus / 2);
    } else if (now_us < idle->hold_until_us) {
        cpus = MIN(cpus, idle->cpus);
    } else if (idle->cpus) {
        idle->hold_us -= MIN(idle->hold_us, elapsed_us);
    }
    idle->cpus = cpus;
    idle->is_step_due = true;
    idle->seen = *accounts;
    idle->due_us = now_us + LOOK_US;
    return cpus;
}

void halite_idle_time_note_faults(struct halite_idle_time *idle, uint64_t faulted_us)
{
    idle->faulted_us = faulted_us;
}

unsigned halite_idle_time_cpus(struct halite_idle_time *idle, uint64_t spent_us)
{
    uint64_t now_us = halite_now_us();

    if (now_us < idle->due_us) {
        keep_books(idle, now_us, spent_us);
        return idle->cpus;
    }
    struct halite_cpu_accounts accounts = read_accounts(idle->vcpus, spent_us);

    accounts.faulted_us = idle->faulted_us;
    return halite_idle_time_judge(idle, &accounts);
}

bool halite_idle_time_take_step(struct halite_idle_time *idle)
{
    bool may = idle->is_step_due || idle->credit_us > 0;

    idle->is_step_due = false;
    return may;
}
