/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The agent sets the time at once, but answers only after running hwclock, which can take a second.
 * So it is asked for the time first, which takes two exchanges and brings in its memory. The one
 * exchange that sets the time is given half as long.
 */
#include "halite/virt/clock.h"

#include <stdatomic.h>

#include "halite/virt/agent.h"

enum {
    SILENT_US = 3 * G_USEC_PER_SEC,
    LEAST_WAIT_US = 20 * 1000,
    RESPONSE_TIMEOUT_S = 10
};

struct setting {
    virDomain *domain;
    GAsyncQueue *steps; /* Gets an item as each of the two calls returns. */
};

static atomic_uint busy_count;

bool clock_is_being_set(void)
{
    return busy_count;
}

static void *set(void *opaque)
{
    g_autofree struct setting *setting = opaque;
    g_autoptr(virDomain) domain = setting->domain;
    g_autoptr(GAsyncQueue) steps = setting->steps;
    struct halite_error err;
    long long seconds;
    unsigned nanoseconds;

    xmlFreeDoc(agent_await(domain, &err));
    virDomainAgentSetResponseTimeout(domain, RESPONSE_TIMEOUT_S, 0);
    bool answers = virDomainGetTime(domain, &seconds, &nanoseconds, 0) == 0;
    int64_t now_us = g_get_real_time();

    g_async_queue_push(steps, steps);
    if (answers) {
        virDomainSetTime(domain, now_us / G_USEC_PER_SEC, now_us % G_USEC_PER_SEC * 1000, 0);
    }
    g_async_queue_push(steps, steps);
    /* Checking it would take the guest's time from the client. */
    g_usleep(G_USEC_PER_SEC);
    bool is_right = agent_has_right_clock(domain);

    virDomainAgentSetResponseTimeout(domain, VIR_DOMAIN_AGENT_RESPONSE_TIMEOUT_BLOCK, 0);
    if (!is_right && !agent_set_clock(domain, &err) && virt_state(domain) == VIR_DOMAIN_RUNNING) {
        progress_note("the clock of '%s' is behind: %s", virDomainGetName(domain), err.message);
    }
    busy_count--;
    return NULL;
}

void clock_set_promptly(virDomain *domain, bool waits)
{
    g_autoptr(GAsyncQueue) steps = g_async_queue_new();
    struct setting setting = { domain, g_async_queue_ref(steps) };
    int64_t began_us = g_get_monotonic_time();

    busy_count++;
    virDomainRef(domain);
    g_thread_unref(g_thread_new("clock", set, g_memdup2(&setting, sizeof(setting))));
    if (waits && g_async_queue_timeout_pop(steps, SILENT_US)) {
        g_async_queue_timeout_pop(steps,
                                  MAX((g_get_monotonic_time() - began_us) / 2, LEAST_WAIT_US));
    }
}
