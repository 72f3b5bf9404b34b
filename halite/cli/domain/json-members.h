/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Shorthands for the JSON that the domain commands exchange with QEMU, and print. */
#ifndef HALITE_DOMAIN_JSON_MEMBERS_H
#define HALITE_DOMAIN_JSON_MEMBERS_H

#include <json.h>

#include "halite/cli/domain/virt.h"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(json_object, json_object_put)

/* An object with one member, which it consumes. */
json_object *json_pair(const char *key, json_object *value);
/* Members of an object: "", 0 or false if they are absent. */
const char *json_text(json_object *object, const char *key);
uint64_t json_count(json_object *object, const char *key);
bool json_flag(json_object *object, const char *key);
bool json_is(json_object *object, const char *key, const char *text);
double json_mib(json_object *object, const char *key);

void json_print(json_object *object);

#endif
