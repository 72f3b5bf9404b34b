/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What the service knows of a domain that it parks: ROOT/parking/UUID.json, which only the service
 * writes. docs/internals/parking.md lists the members.
 */
#ifndef HALITE_OPS_PARK_RECORD_H
#define HALITE_OPS_PARK_RECORD_H

#include "halite/base/fds.h"
#include "halite/text/json.h"

/* Of the service's item, which is there for as long as the domain needs the service. */
#define PARK_ITEM_SUFFIX ".watch"

char *park_directory(const char *root);
char *park_item_path(const char *uuid);
/* Where the service takes requests for the domain. */
struct halite_address park_socket_address(const char *uuid);

/* A domain that has none gives one without a "state". */
json_object *park_record_open(const char *uuid, struct halite_error *err);
bool park_record_write(const char *uuid, json_object *record, struct halite_error *err);
void park_record_remove(const char *uuid);

/* Its save may be still under way. */
bool park_record_is_parked(json_object *record);

#endif
