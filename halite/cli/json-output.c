/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/json-output.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REPLACEMENT "\xef\xbf\xbd"

/* Output with a part missing would mislead a script, and there is nothing to undo. */
static void require(bool is_allocated)
{
    if (!is_allocated) {
        fputs("halite: out of memory\n", stderr);
        exit(EXIT_FAILURE);
    }
}

static struct json_object *add(struct json_object *object, const char *key,
                               struct json_object *value)
{
    require(object && value && json_object_object_add(object, key, value) == 0);
    return value;
}

void add_number(struct json_object *object, const char *key, uint64_t value)
{
    add(object, key, json_object_new_uint64(value));
}

void add_share(struct json_object *object, const char *key, double value)
{
    char text[32];

    snprintf(text, sizeof(text), "%.4f", value);
    add(object, key, json_object_new_double_s(value, text));
}

void add_flag(struct json_object *object, const char *key, bool value)
{
    add(object, key, json_object_new_boolean(value));
}

void add_null(struct json_object *object, const char *key)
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

void add_text(struct json_object *object, const char *key, const char *text)
{
    if (!text) {
        add_null(object, key);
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

struct json_object *add_object(struct json_object *object, const char *key)
{
    return add(object, key, json_object_new_object());
}

struct json_object *add_array(struct json_object *object, const char *key)
{
    return add(object, key, json_object_new_array());
}

struct json_object *append_object(struct json_object *array)
{
    struct json_object *object = json_object_new_object();

    require(object && json_object_array_add(array, object) == 0);
    return object;
}

const char *format_json(struct json_object *value, bool is_indented)
{
    int flags = JSON_C_TO_STRING_NOSLASHESCAPE |
                (is_indented ? JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED : 0);
    const char *text = json_object_to_json_string_ext(value, flags);

    require(text);
    return text;
}
