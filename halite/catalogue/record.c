/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* One table for each struct serves both directions. What is empty, false or 0 is left out. */
#include "halite/catalogue/record.h"

#include <string.h>

#include "halite/text/json.h"

enum {
    RECORD_VERSION = 1
};

enum kind {
    TEXT,
    PATH, /* Absolute. */
    NAME, /* Of a file, with no way out of its directory. */
    NAMES,
    NUMBER,
    FLAG,
    OBJECT,
    LIST
};

struct field {
    const char *key;
    size_t offset;
    enum kind kind;
    bool is_required;
    const struct field *members;
    void *(*append)(void *owner); /* Adds an empty element to a LIST. */
};

#define FIELD(type, member) #member, offsetof(struct halite_##type, member)

static void *append_layer(void *disk)
{
    return halite_chain_add(((struct halite_disk *)disk)->layers, NULL, NULL);
}

static void *append_disk(void *checkpoint)
{
    return halite_checkpoint_add_disk(checkpoint, NULL, 0);
}

static void *append_checkpoint(void *catalogue)
{
    struct halite_checkpoint *checkpoint = halite_checkpoint_new(NULL);

    checkpoint->created_us = 0;
    g_ptr_array_add(((struct halite_catalogue *)catalogue)->checkpoints, checkpoint);
    return checkpoint;
}

static void *append_claim(void *catalogue)
{
    return halite_catalogue_claim(catalogue, NULL);
}

static void *append_hold(void *catalogue)
{
    struct halite_hold *hold = g_new0(struct halite_hold, 1);

    g_ptr_array_add(((struct halite_catalogue *)catalogue)->holds, hold);
    return hold;
}

static void *append_switch(void *intent)
{
    const GPtrArray *switches = ((struct halite_intent *)intent)->switches;

    halite_intent_add_switch(intent, NULL, NULL, NULL);
    return switches->pdata[switches->len - 1];
}

static const struct field layer_fields[] = {
    { FIELD(layer, path), PATH, .is_required = true },
    { FIELD(layer, format), TEXT, .is_required = true },
    { FIELD(layer, stamp), .kind = TEXT },
    { 0 },
};

static const struct field disk_fields[] = {
    { FIELD(disk, target), TEXT, .is_required = true },
    { FIELD(disk, capacity_bytes), .kind = NUMBER },
    { FIELD(disk, digest), .kind = TEXT },
    { FIELD(disk, layers), LIST, true, layer_fields, append_layer },
    { 0 },
};

static const struct field checkpoint_fields[] = {
    { FIELD(checkpoint, id), NAME, .is_required = true },
    { FIELD(checkpoint, name), TEXT, .is_required = true },
    { FIELD(checkpoint, description), .kind = TEXT },
    { FIELD(checkpoint, parent), .kind = NAME },
    { FIELD(checkpoint, created_us), .kind = NUMBER },
    { FIELD(checkpoint, was_running), .kind = FLAG },
    { FIELD(checkpoint, memory), .kind = NAME },
    { FIELD(checkpoint, ancestors), .kind = NAMES },
    { FIELD(checkpoint, disks), LIST, false, disk_fields, append_disk },
    { FIELD(checkpoint, left_out), .kind = NAMES },
    { FIELD(checkpoint, clones), .kind = NAMES },
    { FIELD(checkpoint, is_deleted), .kind = FLAG },
    { 0 },
};

static const struct field claim_fields[] = {
    { FIELD(claim, path), PATH, .is_required = true },
    { FIELD(claim, is_original), .kind = FLAG },
    { FIELD(claim, source), .kind = TEXT },
    { FIELD(claim, target), .kind = TEXT },
    { FIELD(claim, is_detached), .kind = FLAG },
    { 0 },
};

static const struct field hold_fields[] = {
    { FIELD(hold, file), PATH, .is_required = true },
    { FIELD(hold, layer), PATH, .is_required = true },
    { 0 },
};

static const struct field switch_fields[] = {
    { FIELD(switch, target), TEXT, .is_required = true },
    { FIELD(switch, from), .kind = PATH },
    { FIELD(switch, to), PATH, .is_required = true },
    { 0 },
};

static const struct field intent_fields[] = {
    { FIELD(intent, kind), .kind = TEXT },
    { FIELD(intent, switches), LIST, false, switch_fields, append_switch },
    { FIELD(intent, resumes), .kind = FLAG },
    { FIELD(intent, thaws), .kind = FLAG },
    { FIELD(intent, checkpoint), .kind = NAME },
    { FIELD(intent, definition), .kind = TEXT },
    { FIELD(intent, defines), .kind = FLAG },
    { FIELD(intent, saves), .kind = FLAG },
    { FIELD(intent, is_powered_off), .kind = FLAG },
    { FIELD(intent, discards), .kind = FLAG },
    { FIELD(intent, firmware), .kind = TEXT },
    { FIELD(intent, machine), .kind = TEXT },
    { FIELD(intent, kept), .kind = NAME },
    { FIELD(intent, layer), .kind = PATH },
    { FIELD(intent, backing), .kind = PATH },
    { FIELD(intent, stamp), .kind = TEXT },
    { 0 },
};

static const struct field catalogue_fields[] = {
    { FIELD(catalogue, domain), TEXT, .is_required = true },
    { FIELD(catalogue, current), .kind = NAME },
    { FIELD(catalogue, checkpoints), LIST, false, checkpoint_fields, append_checkpoint },
    { FIELD(catalogue, claims), LIST, false, claim_fields, append_claim },
    { FIELD(catalogue, holds), LIST, false, hold_fields, append_hold },
    { FIELD(catalogue, intent), OBJECT, .members = intent_fields },
    { 0 },
};

static json_object *encode_struct(json_object *object, const struct field *fields,
                                  const void *owner);

static json_object *encode_array(const struct field *field, const GPtrArray *array)
{
    json_object *list = array->len ? json_object_new_array() : NULL;

    for (guint i = 0; i < array->len; i++) {
        json_object_array_add(
            list, field->kind == NAMES
                      ? json_object_new_string(array->pdata[i])
                      : encode_struct(json_object_new_object(), field->members, array->pdata[i]));
    }
    return list;
}

static json_object *encode_member(const struct field *field, const void *slot)
{
    switch (field->kind) {
    case NUMBER:
        return *(const uint64_t *)slot ? json_object_new_uint64(*(const uint64_t *)slot) : NULL;
    case FLAG:
        return *(const bool *)slot ? json_object_new_boolean(true) : NULL;
    case OBJECT:
        return encode_struct(json_object_new_object(), field->members, slot);
    case NAMES:
    case LIST:
        return encode_array(field, *(GPtrArray *const *)slot);
    default:
        return *(char *const *)slot ? json_object_new_string(*(char *const *)slot) : NULL;
    }
}

static json_object *encode_struct(json_object *object, const struct field *fields,
                                  const void *owner)
{
    for (; fields->key; fields++) {
        json_object *value = encode_member(fields, (const char *)owner + fields->offset);

        if (value) {
            json_object_object_add(object, fields->key, value);
        }
    }
    return object;
}

char *halite_catalogue_encode(const struct halite_catalogue *catalogue)
{
    g_autoptr(json_object) object = json_pair("version", json_object_new_int(RECORD_VERSION));

    return json_format_file(encode_struct(object, catalogue_fields, catalogue));
}

static bool decode_text(enum kind kind, json_object *value, char **slot)
{
    const char *text = json_object_get_string(value);

    if (!json_object_is_type(value, json_type_string) || (kind == PATH && *text != '/') ||
        (kind == NAME && (!*text || *text == '.' || strchr(text, '/')))) {
        return false;
    }
    g_free(*slot);
    *slot = g_strdup(text);
    return true;
}

static bool decode_struct(json_object *object, const struct field *fields, void *owner,
                          const char **bad_key);

static bool decode_array(const struct field *field, json_object *list, void *owner,
                         const char **bad_key)
{
    if (!json_object_is_type(list, json_type_array)) {
        return false;
    }
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        json_object *element = json_object_array_get_idx(list, i);
        char *name = NULL;

        if (field->kind == LIST) {
            if (!decode_struct(element, field->members, field->append(owner), bad_key)) {
                return false;
            }
        } else if (decode_text(NAME, element, &name)) {
            g_ptr_array_add(G_STRUCT_MEMBER(GPtrArray *, owner, field->offset), name);
        } else {
            return false;
        }
    }
    return !field->is_required || json_object_array_length(list);
}

static bool decode_member(const struct field *field, json_object *value, void *owner,
                          const char **bad_key)
{
    void *slot = (char *)owner + field->offset;

    switch (field->kind) {
    case NUMBER:
        *(uint64_t *)slot = json_object_get_uint64(value);
        return json_object_is_type(value, json_type_int) && json_object_get_int64(value) >= 0;
    case FLAG:
        *(bool *)slot = json_object_get_boolean(value);
        return json_object_is_type(value, json_type_boolean);
    case OBJECT:
        return decode_struct(value, field->members, slot, bad_key);
    case NAMES:
    case LIST:
        return decode_array(field, value, owner, bad_key);
    default:
        return decode_text(field->kind, value, slot);
    }
}

static bool decode_struct(json_object *object, const struct field *fields, void *owner,
                          const char **bad_key)
{
    if (!json_object_is_type(object, json_type_object)) {
        return false;
    }
    for (; fields->key; fields++) {
        json_object *value = json_object_object_get(object, fields->key);

        if (value ? !decode_member(fields, value, owner, bad_key) : fields->is_required) {
            *bad_key = *bad_key ?: fields->key;
            return false;
        }
    }
    return true;
}

bool halite_catalogue_decode(struct halite_catalogue *catalogue, const char *text,
                             struct halite_error *err)
{
    g_autoptr(json_object) object = json_tokener_parse(text);
    int version = json_object_get_int(json_object_object_get(object, "version"));
    const char *bad_key = NULL;

    if (version < 1) {
        return halite_fail(err, HALITE_CORRUPT,
                           "it is not a catalogue, or is cut short; put back a copy from a backup");
    }
    if (version > RECORD_VERSION) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "its format, version %d, is too new; upgrade Halite", version);
    }
    return decode_struct(object, catalogue_fields, catalogue, &bad_key) ||
           halite_fail(err, HALITE_CORRUPT,
                       "its member \"%s\" is missing or invalid; put back a copy from a backup",
                       bad_key);
}
