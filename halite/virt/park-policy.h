/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * When a domain is parked and what wakes it, in the metadata of its definition. Each attribute is
 * optional, and is written as on the command line.
 *
 *   <park:policy xmlns:park="urn:halite:park:1" after="10m" ports="22,80" addresses="10.0.0.5"/>
 */
#ifndef HALITE_VIRT_PARK_POLICY_H
#define HALITE_VIRT_PARK_POLICY_H

#include "halite/net/address.h"
#include "halite/virt/xml.h"

/* As text. NULL is no change. */
struct park_settings {
    const char *after, *ports, *addresses;
};

struct park_policy {
    uint32_t after_s; /* 0 for never. */
    struct ip_set addresses;
    char ports[MAX_PORT_RANGES * sizeof("65535-65535")]; /* Empty for any traffic. */
};

/* The error names the option. */
bool park_policy_apply(struct park_policy *policy, const struct park_settings *settings,
                       struct halite_error *err);

/* Fails with HALITE_INVALID, and an empty policy, if someone has edited it into nonsense. */
bool park_policy_read(virDomain *domain, struct park_policy *policy, struct halite_error *err);
bool park_policy_write(virDomain *domain, const struct park_policy *policy,
                       struct halite_error *err);

#endif
