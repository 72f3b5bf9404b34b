/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* QEMU's guest agent: it runs scripts and answers questions. All that comes back is the guest's. */
#ifndef HALITE_VIRT_AGENT_H
#define HALITE_VIRT_AGENT_H

#include "halite/net/address.h"
#include "halite/virt/xml.h"

bool agent_has_channel(xmlDoc *doc);
/* Whether the running domain that `live` describes has an agent at work. */
bool agent_is_connected(xmlDoc *live);

/* What a guest's agent is good for. */
enum agent_kind {
    AGENT_USABLE, /* As far as is known. */
    AGENT_NO_CHANNEL,
    AGENT_STOPPED,
    AGENT_NO_EXEC,
    AGENT_WINDOWS,
};

/* As far as a domain's XML says. */
enum agent_kind agent_kind_of(xmlDoc *doc);
/* The same, but asks the agent of a guest that runs. That starts no program, and waits briefly. */
enum agent_kind agent_probe(virDomain *domain, xmlDoc *live);
/* Tells agent_kind_of(), if need be, by <?halite-agent KIND?>, which libvirt passes over. */
void agent_note_kind(xmlDoc *doc, enum agent_kind kind);
/* The names are stored. One that is NULL or not known is AGENT_USABLE. */
const char *agent_kind_name(enum agent_kind kind);
enum agent_kind agent_kind_named(const char *name);
/* Fails, with the remedy, if such an agent cannot run scripts. */
bool agent_check_kind(enum agent_kind kind, struct halite_error *err);

/*
 * Describes a domain that has just been resumed, once libvirt knows whether it has. libvirt hears
 * of the agent by an event, which it handles when it gets round to it.
 */
xmlDoc *agent_await(virDomain *domain, struct halite_error *err);

/*
 * Returns the command's result, and consumes `arguments`, which may be NULL. libvirt's own calls
 * to the agent have no time limit but one that is set for the whole domain, and all its clients.
 */
json_object *agent_call(virDomain *domain, const char *command, json_object *arguments,
                        int timeout_s, struct halite_error *err);

/* Waits until the agent of a guest that has just been resumed is ready for commands. */
bool agent_await_handshake(virDomain *domain, struct halite_error *err);

struct agent_script {
    const char *text;
    const char *const *arguments; /* Ending with NULL; or NULL. */
    unsigned timeout_s;
};

/*
 * Fails with HALITE_UNSUPPORTED if the agent cannot run it, with HALITE_CANCELLED if the command is
 * told to stop, and with HALITE_IO if it takes too long or does not exit with 0. `output` may be
 * NULL.
 */
bool agent_run(virDomain *domain, const struct agent_script *script, char **output,
               struct halite_error *err);

/* Adds those that the guest has at `mac`. */
bool agent_find_addresses(virDomain *domain, struct mac mac, int timeout_s,
                          struct ip_set *addresses, struct halite_error *err);
/* Waits until the guest has a global address of this IP version at `mac`, and adds all those. */
bool agent_await_addresses(virDomain *domain, const char *mac, unsigned version, unsigned timeout_s,
                           GPtrArray *addresses, struct halite_error *err);

#endif
