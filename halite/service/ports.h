/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The service's side of the stand-ins for a guest's NICs. An array of them is for one thread. */
#ifndef HALITE_SERVICE_PORTS_H
#define HALITE_SERVICE_PORTS_H

#include "halite/net/stand-in.h"
#include "halite/virt/xml.h"

struct port {
    json_object *nic; /* As the record has it. */
    int channel;      /* This and the next two may be -1. */
    int tap;          /* Its own port on the bridge. */
    int capture;      /* The guest's tap. */
    char *guest_tap;
    enum stand_in_mode mode;
    struct stand_in_report report;
};

/* For the "nics" of a record. Nothing is opened yet. Freeing the array ends the stand-ins. */
GPtrArray *ports_new(json_object *nics);

bool ports_order(GPtrArray *ports, enum stand_in_mode mode, struct halite_error *err);
/* Brings the reports up to date, and replaces stand-ins that have died. */
void ports_read_reports(GPtrArray *ports);

/* Opens the taps of the guest that `live` describes, or with NULL lets go of them. */
bool ports_capture(GPtrArray *ports, xmlDoc *live, enum stand_in_mode mode,
                   struct halite_error *err);

/* Makes their taps if need be. Returns whether each is on its bridge. */
bool ports_are_attached(GPtrArray *ports);
/* Puts there those that are not, behind the guest's filters. */
bool ports_attach(GPtrArray *ports, virConnect *connection, struct halite_error *err);
bool ports_await_forwarding(GPtrArray *ports, struct halite_error *err);

/* Takes the guest's frames away from its own taps; or ends that, which cannot fail. */
bool ports_divert(GPtrArray *ports, bool diverts, struct halite_error *err);

/* Gives the running guest what was held, and keeps its traffic flowing until the next. */
bool ports_deliver(GPtrArray *ports, xmlDoc *live, struct halite_error *err);
/* Waits until the guest's own ports forward, and leaves the bridges. `connection` may be NULL. */
void ports_retire(GPtrArray *ports, virConnect *connection);

/* When the guest's tap last carried traffic, or 0. */
int64_t ports_find_traffic(GPtrArray *ports);
/* The report of the one that first had a reason to wake the guest, or NULL. */
const struct stand_in_report *ports_find_cause(const GPtrArray *ports);

#endif
