/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The "nics" of a parking record: all that it takes to stand in for each, without the guest. */
#ifndef HALITE_OPS_PARK_NICS_H
#define HALITE_OPS_PARK_NICS_H

#include "halite/net/stand-in.h"
#include "halite/virt/park-policy.h"

/* One for each NIC of the running domain whose link is up. They have no addresses yet. */
json_object *park_nics_describe(virDomain *domain, xmlDoc *live, struct halite_error *err);

/*
 * Fills in a NIC's addresses, lease and filter. `claimed` is what the guest itself has said.
 * Returns whether any address is known.
 */
bool park_nic_resolve(json_object *nic, virDomain *domain, xmlDoc *live,
                      const struct ip_set *claimed);

/* The policy's addresses go to the first. */
void park_nics_apply_policy(json_object *nics, const struct park_policy *policy);

struct mac park_nic_mac(json_object *nic);
struct stand_in_config park_nic_config(json_object *nic, enum stand_in_mode mode);
/* Of struct bridge_vlan_info. */
GArray *park_nic_vlans(json_object *nic);

#endif
