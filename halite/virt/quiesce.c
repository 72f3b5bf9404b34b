/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/quiesce.h"

#include "halite/job/interrupt.h"
#include "halite/virt/agent.h"

enum {
    ANSWER_TIMEOUT_S = 15,
    /* A guest may have much to flush. Without a limit it could hold the command for ever. */
    FREEZE_TIMEOUT_S = 300,
    /* A thaw is tried until both of these are past. */
    THAW_TRIES = 3,
    THAW_PATIENCE_S = 120,
    THAW_PAUSE_MS = 1000
};

bool quiesce_check(virDomain *domain, xmlDoc *live, struct halite_error *err)
{
    if (virt_state(domain) != VIR_DOMAIN_RUNNING) {
        return halite_fail(err, HALITE_UNSUPPORTED, "the guest is paused");
    }
    if (!agent_is_connected(live)) {
        return halite_fail(err, HALITE_UNSUPPORTED, "qemu-guest-agent is not running in the guest");
    }
    g_autoptr(json_object) status =
        agent_call(domain, "guest-fsfreeze-status", NULL, ANSWER_TIMEOUT_S, err);

    if (!status) {
        return false;
    }
    return g_str_equal(json_object_get_string(status), "thawed") ||
           halite_fail(err, HALITE_UNSUPPORTED,
                       "another program has frozen them, which 'virsh domfsthaw' undoes");
}

/* The agent may still be at its freeze, and libvirtd may be restarting. So each try connects. */
static bool insist_on_thaw(const char *uri, const char *uuid)
{
    int64_t deadline_us = g_get_monotonic_time() + THAW_PATIENCE_S * G_USEC_PER_SEC;
    unsigned tries = 0;

    do {
        g_autoptr(virDomain) domain = virt_open_domain(uri, uuid, IGNORE_ERROR);

        if (domain && (virt_has_stopped(domain) || quiesce_thaw(domain, IGNORE_ERROR))) {
            return true;
        }
    } while ((++tries < THAW_TRIES || g_get_monotonic_time() < deadline_us) &&
             interrupt_wait(-1, THAW_PAUSE_MS, IGNORE_ERROR));
    return false;
}

bool quiesce_and_snapshot(virDomain *domain, xmlDoc *live, const GPtrArray *disks,
                          bool *may_be_frozen, struct halite_error *err)
{
    g_autofree char *uri = virConnectGetURI(virDomainGetConnect(domain));

    /* libvirt makes this call to the agent itself. The domain's lock keeps us to one at a time. */
    virDomainAgentSetResponseTimeout(domain, FREEZE_TIMEOUT_S, 0);
    bool is_taken = disks_freeze(domain, live, disks, true, err);

    virDomainAgentSetResponseTimeout(domain, VIR_DOMAIN_AGENT_RESPONSE_TIMEOUT_BLOCK, 0);
    *may_be_frozen = !is_taken && !insist_on_thaw(uri, virt_uuid(domain).text);
    if (*may_be_frozen) {
        halite_error_prefix(err, "the guest's file systems may still be frozen, until 'virsh "
                                 "domfsthaw' works");
    }
    return is_taken;
}

bool quiesce_thaw(virDomain *domain, struct halite_error *err)
{
    g_autoptr(json_object) count =
        agent_call(domain, "guest-fsfreeze-thaw", NULL, FREEZE_TIMEOUT_S, err);

    return count || halite_fail_prefix(err,
                                       "the file systems of '%s' may still be frozen, until 'virsh "
                                       "domfsthaw' works",
                                       virDomainGetName(domain));
}
