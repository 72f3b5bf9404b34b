/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Has the service park or wake a domain, and says what it knows of one. */
#ifndef HALITE_OPS_PARK_REQUEST_H
#define HALITE_OPS_PARK_REQUEST_H

#include "halite/virt/park-policy.h"

/* A request is one of these words. The answer is PARK_DONE, or else the error's message. */
#define PARK_NOW "park"
#define PARK_IF_IDLE "idle"
#define PARK_WAKE "wake"
#define PARK_LOOK "look" /* The policy has changed. */
#define PARK_DONE "done"

/* Changes the policy; unless that says when, it also parks. Returns the domain with "parking". */
json_object *domain_park(const char *uri, const char *name, const struct park_settings *settings,
                         struct halite_error *err);
json_object *domain_wake(const char *uri, const char *name, struct halite_error *err);

/* For one that a job has woken. Leaves it running if it is at work, or has a policy to park it. */
bool park_again(virDomain *domain, struct halite_error *err);

/* Hands the service a domain that has come with a policy, as a clone does. */
void park_adopt(virDomain *domain);

/* As halite-status(1) describes "parking". NULL if it has no policy and was never parked. */
json_object *park_describe(virDomain *domain);

#endif
