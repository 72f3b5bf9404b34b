/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Shorthands for building --json output with json-c. */
#ifndef HALITE_JSON_OUTPUT_H
#define HALITE_JSON_OUTPUT_H

#include <json.h>
#include <stdbool.h>

void add_number(struct json_object *object, const char *key, uint64_t value);
void add_share(struct json_object *object, const char *key, double value);
void add_flag(struct json_object *object, const char *key, bool value);
void add_null(struct json_object *object, const char *key);

/* NULL is null. Bytes that are not UTF-8 become U+FFFD. */
void add_text(struct json_object *object, const char *key, const char *text);

/* These return the new, empty member, which its parent owns. */
struct json_object *add_object(struct json_object *object, const char *key);
struct json_object *add_array(struct json_object *object, const char *key);
struct json_object *append_object(struct json_object *array);

/* Valid until the value is changed or released. */
const char *format_json(struct json_object *value, bool is_indented);

#endif
