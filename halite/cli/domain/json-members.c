/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/domain/json-members.h"

#include <stdio.h>
#include <string.h>

#include "halite/cli/json-output.h"

json_object *json_pair(const char *key, json_object *value)
{
    json_object *object = json_object_new_object();

    json_object_object_add(object, key, value);
    return object;
}

const char *json_text(json_object *object, const char *key)
{
    const char *text = json_object_get_string(json_object_object_get(object, key));

    return text ? text : "";
}

uint64_t json_count(json_object *object, const char *key)
{
    return json_object_get_uint64(json_object_object_get(object, key));
}

bool json_flag(json_object *object, const char *key)
{
    return json_object_get_boolean(json_object_object_get(object, key));
}

bool json_is(json_object *object, const char *key, const char *text)
{
    return strcmp(json_text(object, key), text) == 0;
}

double json_mib(json_object *object, const char *key)
{
    return (double)json_count(object, key) / MIB;
}

void json_print(json_object *object)
{
    puts(format_json(object, true));
}
