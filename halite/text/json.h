/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Shorthands for json-c: for --json output, and for what is exchanged with QEMU. */
#ifndef HALITE_TEXT_JSON_H
#define HALITE_TEXT_JSON_H

#include <json.h>

#include "halite/base/glib.h"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(json_object, json_object_put)

/* An object with one member, which it consumes. */
json_object *json_pair(const char *key, json_object *value);

void json_add_number(json_object *object, const char *key, uint64_t value);
void json_add_share(json_object *object, const char *key, double value);
void json_add_flag(json_object *object, const char *key, bool value);
void json_add_null(json_object *object, const char *key);

/* NULL is null. Bytes that are not UTF-8 become U+FFFD. */
void json_add_text(json_object *object, const char *key, const char *text);
void json_add_texts(json_object *object, const char *key, const GPtrArray *texts);

/* These return the new, empty member, which its parent owns. */
json_object *json_add_object(json_object *object, const char *key);
json_object *json_add_array(json_object *object, const char *key);
json_object *json_append_object(json_object *array);

/* Members of an object: "", 0 or false if they are absent. */
const char *json_text(json_object *object, const char *key);
uint64_t json_count(json_object *object, const char *key);
bool json_flag(json_object *object, const char *key);
bool json_is(json_object *object, const char *key, const char *text);
double json_mib(json_object *object, const char *key);

/* What is not an array has no items. Past the last, they are NULL. */
size_t json_length(json_object *array);
json_object *json_item(json_object *array, size_t index);

/* Goes through the array that is a member of `object`, if there is one. */
#define JSON_FOR_EACH(item, object, key)                                                           \
    for (size_t item##_index = 0, item##_again = 1; item##_again; item##_again = 0)                \
        for (json_object * (item);                                                                 \
             ((item) = json_item(json_object_object_get(object, key), item##_index));              \
             item##_index++)

/* Valid until the value is changed or released. */
const char *json_format(json_object *value, bool is_indented);
/* As the catalogue and remotes store it. For g_free(). */
char *json_format_file(json_object *value);

#endif
