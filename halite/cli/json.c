/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/json.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "halite/base/util.h"

#define REPLACEMENT "\xef\xbf\xbd"

/* Output with a part missing would mislead a script, and there is nothing to undo. */
static void require(bool is_allocated)
{
    if (!is_allocated) {
        fputs("halite: out of memory\n", stderr);
        exit(EXIT_FAILURE);
    }
}

static json_object *add(json_object *object, const char *key, json_object *value)
{
    require(object && value && json_object_object_add(object, key, value) == 0);
    return value;
}

void json_add_number(json_object *object, const char *key, uint64_t value)
{
    add(object, key, json_object_new_uint64(value));
}

void json_add_share(json_object *object, const char *key, double value)
{
    char text[32];

    snprintf(text, sizeof(text), "%.4f", value);
    add(object, key, json_object_new_double_s(value, text));
}

void json_add_flag(json_object *object, const char *key, bool value)
{
    add(object, key, json_object_new_boolean(value));
}

void json_add_null(json_object *object, const char *key)
{
    require(object && json_object_object_add(object, key, NULL) == 0);
}

/* The length of the character at `at`, or 0 if it is overlong, a surrogate or otherwise wrong. */
static size_t utf8_length(const uint8_t *at)
{
    static const uint32_t least[] = { 0, 0, 0x80, 0x800, 0x10000 };
    size_t length = *at >= 0xf8 ? 0 : *at >= 0xf0 ? 4 : *at >= 0xe0 ? 3 : *at >= 0xc0 ? 2 : 0;
    uint32_t code = *at & (0x7fu >> length);

    if (*at < 0x80) {
        return 1;
    }
    for (size_t i = 1; i < length; i++) {
        if ((at[i] & 0xc0) != 0x80) {
            return 0;
        }
        code = code << 6 | (at[i] & 0x3f);
    }
    return code < least[length] || code > 0x10ffff || code >> 11 == 0xd800 >> 11 ? 0 : length;
}

void json_add_text(json_object *object, const char *key, const char *text)
{
    if (!text) {
        json_add_null(object, key);
        return;
    }
    char *clean = calloc(strlen(text) + 1, strlen(REPLACEMENT)), *out = clean;

    require(clean);
    while (*text) {
        size_t length = utf8_length((const uint8_t *)text);

        out = length ? mempcpy(out, text, length) : stpcpy(out, REPLACEMENT);
        text += length ? length : 1;
    }
    add(object, key, json_object_new_string(clean));
    free(clean);
}

json_object *json_add_object(json_object *object, const char *key)
{
    return add(object, key, json_object_new_object());
}

json_object *json_add_array(json_object *object, const char *key)
{
    return add(object, key, json_object_new_array());
}

json_object *json_append_object(json_object *array)
{
    json_object *object = json_object_new_object();

    require(object && json_object_array_add(array, object) == 0);
    return object;
}

const char *json_format(json_object *value, bool is_indented)
{
    int flags = JSON_C_TO_STRING_NOSLASHESCAPE |
                (is_indented ? JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED : 0);
    const char *text = json_object_to_json_string_ext(value, flags);

    require(text);
    return text;
}

json_object *json_pair(const char *key, json_object *value)
{
    json_object *object = json_object_new_object();

    add(object, key, value);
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
    puts(json_format(object, true));
}
