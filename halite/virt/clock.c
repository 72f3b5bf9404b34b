/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The agent sets the time at once, but answers only after running hwclock, which can take a second.
 * So where a client waits, the agent is asked for the time first, which takes two exchanges and
 * brings in its memory. The one exchange that sets the time then needs less than a tenth as long,
 * and is given a quarter.
 */
#include "halite/virt/clock.h"

#include <stdatomic.h>

#include "halite/virt/agent.h"
#include "halite/virt/monitor.h"

enum {
    ANSWER_TIMEOUT_S = 10,
    TRIES = 3,
    TOLERANCE_US = 500 * 1000,
    LEAST_WAIT_US = 20 * 1000,
};

struct setting {
    virDomain *domain;
    GAsyncQueue *steps; /* Gets an item as each of the two calls returns. */
};

static atomic_uint busy_count;

static bool ask_time(virDomain *domain, bool *is_right, struct halite_error *err)
{
    int64_t before_us = g_get_real_time();
    g_autoptr(json_object) time = agent_call(domain, "guest-get-time", NULL, ANSWER_TIMEOUT_S, err);
    int64_t guest_us = json_object_get_int64(time) / 1000;

    *is_right = guest_us > before_us - TOLERANCE_US && guest_us < g_get_real_time() + TOLERANCE_US;
    return time;
}

static bool tell_time(virDomain *domain, struct halite_error *err)
{
    json_object *now = json_pair("time", json_object_new_int64(g_get_real_time() * 1000));
    g_autoptr(json_object) done = agent_call(domain, "guest-set-time", now, ANSWER_TIMEOUT_S, err);

    /* As virDomainSetTime() does, since timer ticks that the guest has missed would add to it. */
    if (done) {
        monitor_run(domain, "rtc-reset-reinjection", NULL, -1, IGNORE_ERROR);
    }
    return done;
}

/*
 * The clock is read back, for two reasons. While the agent's memory is still arriving, the time is
 * stale when it is set. And an agent that cannot run hwclock reports a failure after setting it.
 */
bool clock_set(virDomain *domain, struct halite_error *err)
{
    g_autoptr(xmlDoc) live = xml_of_domain(domain, 0, err);
    bool is_right = false;

    if (!live) {
        return false;
    }
    if (virt_state(domain) != VIR_DOMAIN_RUNNING) {
        return halite_fail(err, HALITE_INVALID, "the guest is paused");
    }
    if (!agent_is_connected(live)) {
        return halite_fail(err, HALITE_UNSUPPORTED, "no guest agent is running in it");
    }
    for (int i = 0; !is_right && i < TRIES; i++) {
        if (tell_time(domain, err)) {
            halite_error_set(err, HALITE_IO, "the guest agent took too long to set it");
        }
        ask_time(domain, &is_right, IGNORE_ERROR);
    }
    return is_right;
}

int64_t clock_measure_lag(virDomain *domain)
{
    int64_t before_us = g_get_real_time();
    g_autoptr(json_object) time =
        agent_call(domain, "guest-get-time", NULL, ANSWER_TIMEOUT_S, IGNORE_ERROR);

    return time ? (before_us + g_get_real_time()) / 2 - json_object_get_int64(time) / 1000
                : INT64_MIN;
}

bool clock_is_being_set(void)
{
    return busy_count;
}

static void *set_in_background(void *opaque)
{
    g_autofree struct setting *setting = opaque;
    g_autoptr(virDomain) domain = setting->domain;
    g_autoptr(GAsyncQueue) steps = setting->steps;
    struct halite_error err;
    bool is_right;

    xmlFreeDoc(agent_await(domain, &err));
    bool answers = ask_time(domain, &is_right, &err);

    g_async_queue_push(steps, steps);
    if (answers) {
        tell_time(domain, &err);
    }
    g_async_queue_push(steps, steps);
    /* Checking it would take the guest's time from the client. */
    g_usleep(G_USEC_PER_SEC);
    ask_time(domain, &is_right, &err);
    if (!is_right && !clock_set(domain, &err) && virt_state(domain) == VIR_DOMAIN_RUNNING) {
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
    g_thread_unref(g_thread_new("clock", set_in_background, g_memdup2(&setting, sizeof(setting))));
    if (waits && g_async_queue_timeout_pop(steps, ANSWER_TIMEOUT_S * G_USEC_PER_SEC)) {
        g_async_queue_timeout_pop(steps,
                                  MAX((g_get_monotonic_time() - began_us) / 4, LEAST_WAIT_US));
    }
}
