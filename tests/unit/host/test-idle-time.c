/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The pace of background work, on hosts whose scheduler is simulated. */
#include "halite/host/idle-time.h"
#include "tests/unit/fixture.h"

#define STEP_US 1000
#define STEPS_A_LOOK 50

struct host {
    unsigned cpus;
    unsigned busy_vcpus, busy_others; /* Threads that always want a processor. */
    unsigned quota;                   /* Processors for the guest and the work together, or 0. */
};

static struct halite_idle_time idle;
static struct halite_cpu_accounts accounts;
static unsigned width;

static void begin(unsigned cpus)
{
    static const uint32_t ids[2];

    accounts = (struct halite_cpu_accounts){ .now_us = 1, .cpu_count = cpus };
    width = 0;
    halite_idle_time_begin(&idle, (struct halite_cpu_threads){ ids, 2 }, &accounts);
}

/* All threads that are ready get equal shares. Returns the work's, in percent of a processor. */
static uint64_t run(struct host host, unsigned seconds)
{
    uint64_t before_us = accounts.spent_us;

    for (unsigned step = 1; step <= seconds * 1000000 / STEP_US; step++) {
        /* The credit lasts for a few steps, and is brought up to date only at a look. */
        bool is_on_credit = !width && step % STEPS_A_LOOK > 40 && halite_idle_time_take_step(&idle);
        unsigned ours = width + is_on_credit, ready = ours + host.busy_vcpus + host.busy_others;
        uint64_t each_us = MIN(STEP_US, STEP_US * (host.quota ?: host.cpus) / MAX(ready, 1));

        accounts.now_us += STEP_US;
        accounts.spent_us += ours * each_us;
        accounts.idle_us += (uint64_t)host.cpus * STEP_US - ready * each_us;
        for (unsigned i = 0; i < host.busy_vcpus; i++) {
            accounts.waited_us[i] += STEP_US - each_us;
        }
        if (step % STEPS_A_LOOK == 0) {
            width = halite_idle_time_judge(&idle, &accounts);
        }
    }
    return (accounts.spent_us - before_us) / 10000 / seconds;
}

Test(idle_time, takes_the_processors_that_nobody_wants)
{
    for (unsigned busy = 0; busy < 4; busy++) {
        begin(4);
        cr_assert_geq(run((struct host){ 4, .busy_others = busy }, 2), 95 * (4 - busy));
        cr_assert_eq(width, 4 - busy);
    }
}

Test(idle_time, keeps_a_floor_of_three_percent_whoever_is_busy)
{
    for (unsigned vcpus = 0; vcpus <= 2; vcpus++) {
        begin(2);
        uint64_t percent = run((struct host){ 2, vcpus, .busy_others = 2 - vcpus }, 20);

        cr_assert(percent >= 5 && percent <= 6, "%u%% of one of two", (unsigned)percent);
    }
}

Test(idle_time, gives_way_and_comes_back)
{
    for (unsigned vcpus = 0; vcpus <= 2; vcpus += 2) {
        begin(2);
        run((struct host){ .cpus = 2 }, 1);
        cr_assert_lt(run((struct host){ 2, vcpus, .busy_others = 2 - vcpus }, 1), 20);
        cr_assert_gt(run((struct host){ .cpus = 2 }, 1), 180);
    }
}

Test(idle_time, leaves_a_quota_to_the_guest_though_the_host_is_idle)
{
    struct host host = { .cpus = 8, .busy_vcpus = 2, .quota = 2 };

    begin(host.cpus);
    run(host, 10);
    cr_assert_lt(run(host, 20), 20);
}

Test(idle_time, work_that_cannot_wait_does_not_make_the_host_look_busy)
{
    begin(2);
    accounts.now_us += 50000;
    accounts.spent_us += 65000;
    accounts.idle_us += 20000;
    cr_assert_eq(halite_idle_time_judge(&idle, &accounts), 2);
}

Test(idle_time, goes_on_though_its_looks_use_up_the_floor)
{
    begin(2);
    for (int look = 0; look < 100; look++) {
        accounts.now_us += 50000;
        accounts.spent_us += 20000;
        cr_assert_eq(halite_idle_time_judge(&idle, &accounts), 0);
        cr_assert(halite_idle_time_take_step(&idle));
        cr_assert(!halite_idle_time_take_step(&idle));
    }
}

Test(idle_time, accounts_that_go_back_count_as_nothing)
{
    begin(2);
    run((struct host){ 2, .busy_vcpus = 2 }, 1);
    accounts.idle_us = 1000000;
    halite_idle_time_judge(&idle, &accounts);
    accounts =
        (struct halite_cpu_accounts){ accounts.now_us + 50000, accounts.spent_us, .cpu_count = 1 };
    cr_assert_eq(halite_idle_time_judge(&idle, &accounts), 0);
}

Test(idle_time, does_not_count_the_time_of_faults_as_free)
{
    for (unsigned stalled = 1; stalled <= 2; stalled++) {
        begin(2);
        accounts.now_us += 50000;
        accounts.spent_us += 30000;
        accounts.idle_us += stalled * 50000 - 30000;
        accounts.faulted_us += stalled * 50000;
        cr_assert_eq(halite_idle_time_judge(&idle, &accounts), stalled - 1);
    }
}
