/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* QEMU's guest agent: it runs scripts and sets the clock. All that comes back is the guest's. */
#ifndef HALITE_VIRT_AGENT_H
#define HALITE_VIRT_AGENT_H

#include "halite/virt/xml.h"

bool agent_has_channel(xmlDoc *doc);
/* Whether the running domain that `live` describes has an agent at work. */
bool agent_is_connected(xmlDoc *live);

/*
 * Describes a domain that has just been resumed, once libvirt knows whether it has. libvirt hears
 * of the agent by an event, which it handles when it gets round to it.
 */
xmlDoc *agent_await(virDomain *domain, struct halite_error *err);

struct agent_script {
    const char *text;
    const char *const *arguments; /* Ending with NULL; or NULL. */
    const void *input;
    size_t input_bytes;
    unsigned timeout_s;
};

/*
 * Fails with HALITE_UNSUPPORTED if the agent cannot run it, with HALITE_CANCELLED if the command is
 * told to stop, and with HALITE_IO if it takes too long or does not exit with 0. `output` may be
 * NULL.
 */
bool agent_run(virDomain *domain, const struct agent_script *script, char **output,
               struct halite_error *err);

/* Sets the guest's clock, which has stood still since the save, to the host's. */
bool agent_set_clock(virDomain *domain, struct halite_error *err);
bool agent_has_right_clock(virDomain *domain);

#endif
