/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/quiesce.h"

#include <libvirt/libvirt-qemu.h>

#include "halite/virt/agent.h"

enum {
    ANSWER_TIMEOUT_S = 15,
    /* A guest may have much to flush. Without a limit it could hold the command for ever. */
    FREEZE_TIMEOUT_S = 300
};

bool quiesce_check(virDomain *domain, xmlDoc *live, struct halite_error *err)
{
    if (virt_state(domain) != VIR_DOMAIN_RUNNING) {
        return halite_fail(err, HALITE_UNSUPPORTED, "the guest is paused");
    }
    if (!agent_is_connected(live)) {
        return halite_fail(err, HALITE_UNSUPPORTED, "qemu-guest-agent is not running in the guest");
    }
    g_autofree char *text = virDomainQemuAgentCommand(
        domain, "{\"execute\": \"guest-fsfreeze-status\"}", ANSWER_TIMEOUT_S, 0);
    g_autoptr(json_object) reply = text ? json_tokener_parse(text) : NULL;

    if (!text) {
        return virt_fail(err, "the guest agent does not say whether it can");
    }
    return json_is(reply, "return", "thawed") ||
           halite_fail(err, HALITE_UNSUPPORTED,
                       "another program has frozen them, which 'virsh domfsthaw' undoes");
}

bool quiesce_and_snapshot(virDomain *domain, xmlDoc *live, const GPtrArray *disks,
                          struct halite_error *err)
{
    virDomainAgentSetResponseTimeout(domain, FREEZE_TIMEOUT_S, 0);
    bool is_taken = disks_freeze(domain, live, disks, true, err);

    virDomainAgentSetResponseTimeout(domain, VIR_DOMAIN_AGENT_RESPONSE_TIMEOUT_BLOCK, 0);
    return is_taken;
}

bool quiesce_thaw(virDomain *domain, struct halite_error *err)
{
    virDomainAgentSetResponseTimeout(domain, FREEZE_TIMEOUT_S, 0);
    bool is_thawed = virDomainFSThaw(domain, NULL, 0, 0) >= 0 ||
                     virt_fail(err,
                               "the file systems of '%s' may still be frozen, until 'virsh "
                               "domfsthaw' works",
                               virDomainGetName(domain));

    virDomainAgentSetResponseTimeout(domain, VIR_DOMAIN_AGENT_RESPONSE_TIMEOUT_BLOCK, 0);
    return is_thawed;
}
