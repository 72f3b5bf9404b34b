/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/clock.h"

#include <libvirt/virterror.h>

#define AGENT "/domain/devices/channel/target[@name = 'org.qemu.guest_agent.0']"

enum {
    AGENT_TIMEOUT_S = 10,
    TRIES = 3,
    TOLERANCE_US = 500 * 1000
};

bool clock_has_agent(xmlDoc *doc)
{
    return xml_find(doc, AGENT);
}

static bool is_right(virDomain *domain)
{
    int64_t before_us = g_get_real_time();
    long long seconds;
    unsigned nanoseconds;

    if (virDomainGetTime(domain, &seconds, &nanoseconds, 0) < 0) {
        return false;
    }
    double guest_us = (double)seconds * G_USEC_PER_SEC + nanoseconds / 1000.0;

    return guest_us > (double)(before_us - TOLERANCE_US) &&
           guest_us < (double)(g_get_real_time() + TOLERANCE_US);
}

/*
 * The clock is read back, for two reasons. While the agent's memory is still arriving, the time is
 * stale when it is set. And an agent that cannot run hwclock reports a failure after setting it.
 */
static bool set_and_check(virDomain *domain, struct halite_error *err)
{
    int64_t now_us = g_get_real_time();

    if (virDomainSetTime(domain, now_us / G_USEC_PER_SEC, now_us % G_USEC_PER_SEC * 1000, 0) == 0) {
        halite_error_set(err, HALITE_IO, "the guest agent took too long to set it");
    } else {
        bool is_silent = virGetLastErrorCode() == VIR_ERR_AGENT_UNRESPONSIVE;

        virt_error_set(err, "the guest agent did not set it");
        if (is_silent) {
            return false;
        }
    }
    return is_right(domain);
}

bool clock_set(virDomain *domain, struct halite_error *err)
{
    g_autoptr(xmlDoc) live = xml_of_domain(domain, 0, err);
    bool is_set = false;

    if (!live) {
        return false;
    }
    if (virt_state(domain) != VIR_DOMAIN_RUNNING) {
        return halite_fail(err, HALITE_INVALID, "the guest is paused");
    }
    if (!xml_find(live, AGENT "[@state = 'connected']")) {
        return halite_fail(err, HALITE_UNSUPPORTED, "no guest agent is running in it");
    }
    /* A domain starts with no limit, which a guest could use to hold us for ever. */
    virDomainAgentSetResponseTimeout(domain, AGENT_TIMEOUT_S, 0);
    for (int i = 0; !is_set && i < TRIES; i++) {
        is_set = set_and_check(domain, err);
    }
    virDomainAgentSetResponseTimeout(domain, VIR_DOMAIN_AGENT_RESPONSE_TIMEOUT_BLOCK, 0);
    return is_set;
}
