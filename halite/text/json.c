/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/text/json.h"

/* Output with a part missing would mislead a script. So, as in GLib, lack of memory is fatal. */
static json_object *add(json_object *object, const char *key, json_object *value)
{
    if (!object || !value ||
        (key ? json_object_object_add(object, key, value) : json_object_array_add(object, value))) {
        g_abort();
    }
    return value;
}

static json_object *new_text(const char *text)
{
    g_autofree char *valid = g_utf8_make_valid(text, -1);

    return json_object_new_string(valid);
}

void json_add_number(json_object *object, const char *key, uint64_t value)
{
    add(object, key, json_object_new_uint64(value));
}

void json_add_share(json_object *object, const char *key, double value)
{
    g_autofree char *text = g_strdup_printf("%.4f", value);

    add(object, key, json_object_new_double_s(value, text));
}

void json_add_flag(json_object *object, const char *key, bool value)
{
    add(object, key, json_object_new_boolean(value));
}

void json_add_null(json_object *object, const char *key)
{
    if (json_object_object_add(object, key, NULL)) {
        g_abort();
    }
}

void json_add_text(json_object *object, const char *key, const char *text)
{
    if (text) {
        add(object, key, new_text(text));
    } else {
        json_add_null(object, key);
    }
}

void json_add_texts(json_object *object, const char *key, const GPtrArray *texts)
{
    json_object *array = json_add_array(object, key);

    for (guint i = 0; i < texts->len; i++) {
        add(array, NULL, new_text(texts->pdata[i]));
    }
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
    return add(array, NULL, json_object_new_object());
}

const char *json_format(json_object *value, bool is_indented)
{
    int flags = JSON_C_TO_STRING_NOSLASHESCAPE |
                (is_indented ? JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED : 0);
    const char *text = json_object_to_json_string_ext(value, flags);

    if (!text) {
        g_abort();
    }
    return text;
}

char *json_format_file(json_object *value)
{
    int flags = JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_NOSLASHESCAPE;

    return g_strconcat(json_object_to_json_string_ext(value, flags), "\n", NULL);
}

json_object *json_pair(const char *key, json_object *value)
{
    json_object *object = json_object_new_object();

    add(object, key, value);
    return object;
}

const char *json_text(json_object *object, const char *key)
{
    return json_object_get_string(json_object_object_get(object, key)) ?: "";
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
    return g_str_equal(json_text(object, key), text);
}

double json_mib(json_object *object, const char *key)
{
    return (double)json_count(object, key) / MIB;
}

size_t json_length(json_object *array)
{
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

json_object *json_item(json_object *array, size_t index)
{
    return index < json_length(array) ? json_object_array_get_idx(array, index) : NULL;
}
