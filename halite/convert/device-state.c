/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A device's section is found by its header, and a field in it by the JSON description. Only that
 * one device's JSON is parsed, up to a fixed length: json-c takes hundreds of bytes for each
 * value, and the whole description runs to many megabytes on a large guest.
 */
#include "halite/convert/device-state.h"

#include <stdio.h>

#include "halite/convert/qemu-stream.h"
#include "halite/text/json.h"

enum {
    FOOTER_BYTES = 5,             /* Marker, section id. */
    DESCRIPTION_HEADER_BYTES = 5, /* Marker, length. */
    MAX_DEVICE_JSON_BYTES = 64 * 1024,
    MAX_DEVICE_JSON_DEPTH = 32,
    MAX_FIELD_BYTES = 1 << 20,
};

struct state {
    const uint8_t *sections;
    size_t section_bytes;
    const char *json;
    size_t json_bytes;
};

struct field {
    size_t offset;
    size_t bytes; /* 0 if the device has no such field. */
};

/* JSON holds no byte this low, so the last marker whose length fits is the one. */
static struct state split_state(const struct halite_blob *body)
{
    struct state state = { .sections = body->bytes, .section_bytes = body->length, .json = "" };
    size_t text = body->length;

    while (text && body->bytes[text - 1] >= ' ') {
        text--;
    }
    /* The low bytes of the length may pass for text. */
    for (size_t at = MAX(text, DESCRIPTION_HEADER_BYTES); at <= text + 4 && at < body->length;
         at++) {
        const uint8_t *header = body->bytes + at - DESCRIPTION_HEADER_BYTES;

        if (header[0] == QEMU_DESCRIPTION && load_be(header + 1, 4) == body->length - at) {
            state.section_bytes = at - DESCRIPTION_HEADER_BYTES;
            state.json = (const char *)body->bytes + at;
            state.json_bytes = body->length - at;
        }
    }
    return state;
}

/* Whether the footer at `footer` closes a section that starts before it. */
static bool closes_section(const struct state *state, const uint8_t *footer)
{
    uint8_t header[FOOTER_BYTES] = { QEMU_SECTION_FULL };

    memcpy(header + 1, footer + 1, sizeof(header) - 1);
    return footer[0] == QEMU_SECTION_FOOTER &&
           memmem(state->sections, (size_t)(footer - state->sections), header, sizeof(header));
}

bool halite_device_state_check(const struct halite_blob *body, struct halite_error *err)
{
    struct state state = split_state(body);
    const uint8_t *end = state.sections + state.section_bytes;

    if (state.section_bytes <= FOOTER_BYTES || end[-1] != QEMU_END_OF_STATE ||
        !closes_section(&state, end - 1 - FOOTER_BYTES)) {
        return halite_fail(err, HALITE_CORRUPT,
                           "the QEMU stream is cut short in its device state, or other data "
                           "follows it; use a complete copy, or save the guest again");
    }
    return true;
}

/* The fields of the device's next section, from offset *at on; or NULL. */
static const uint8_t *next_section(const struct state *state, const char *device, size_t *at)
{
    /* Before the name: the last section's footer, a marker and an id. After: instance, version. */
    enum {
        BEFORE = FOOTER_BYTES + 5,
        AFTER = 8
    };
    char name[32];
    size_t length = (size_t)snprintf(name, sizeof(name), "%c%s", (int)strlen(device), device);
    const uint8_t *found;

    while ((found = memmem(state->sections + *at, state->section_bytes - *at, name, length))) {
        *at = (size_t)(found - state->sections) + length;
        if (*at - length >= BEFORE && state->section_bytes - *at >= AFTER &&
            found[-BEFORE] == QEMU_SECTION_FOOTER &&
            found[FOOTER_BYTES - BEFORE] == QEMU_SECTION_FULL) {
            return found + length + AFTER;
        }
    }
    return NULL;
}

/* The description of the first such device, or NULL. */
static json_object *describe(const struct state *state, const char *device)
{
    char opening[64];
    int length = snprintf(opening, sizeof(opening), "{\"name\": \"%s\", \"instance_id\"", device);
    const char *start = memmem(state->json, state->json_bytes, opening, (size_t)length);
    struct json_tokener *tokener = start ? json_tokener_new_ex(MAX_DEVICE_JSON_DEPTH) : NULL;

    if (!tokener) {
        return NULL;
    }
    size_t left = state->json_bytes - (size_t)(start - state->json);
    json_object *description =
        json_tokener_parse_ex(tokener, start, (int)MIN(left, MAX_DEVICE_JSON_BYTES));

    json_tokener_free(tokener);
    return description;
}

static struct field find_field(json_object *description, const char *name)
{
    uint64_t offset = 0;

    JSON_FOR_EACH (field, description, "fields") {
        json_object *repeats = json_object_object_get(field, "array_len");
        int64_t bytes = json_object_get_int(json_object_object_get(field, "size"));
        int64_t times = repeats ? json_object_get_int(repeats) : 1;

        if (bytes < 0 || times < 0 || bytes * times > MAX_FIELD_BYTES) {
            break;
        }
        if (json_is(field, "name", name)) {
            return (struct field){ .offset = offset, .bytes = (size_t)(bytes * times) };
        }
        offset += (uint64_t)(bytes * times);
    }
    return (struct field){ 0 };
}

static const uint8_t *field_bytes(const struct state *state, const uint8_t *section,
                                  struct field field)
{
    size_t left = section ? state->section_bytes - (size_t)(section - state->sections) : 0;

    return field.bytes && field.offset + field.bytes <= left ? section + field.offset : NULL;
}

/* 0 if it is not there, which for CR0 means that paging is off. */
static uint64_t read_register(const struct state *state, const uint8_t *section, struct field field)
{
    const uint8_t *bytes = field_bytes(state, section, field);

    return bytes && field.bytes <= sizeof(uint64_t) ? load_be(bytes, field.bytes) : 0;
}

bool halite_device_state_add_cpus(struct halite_machine *machine, struct halite_error *err)
{
    struct state state = split_state(&machine->state_body);
    g_autoptr(json_object) description = describe(&state, "cpu");
    struct field cr0 = find_field(description, "env.cr[0]");
    struct field cr3 = find_field(description, "env.cr[3]");
    struct field cr4 = find_field(description, "env.cr[4]");
    struct field efer = find_field(description, "env.efer");
    const uint8_t *section;

    for (size_t at = 0; cr3.bytes && (section = next_section(&state, "cpu", &at));) {
        struct halite_cpu cpu = {
            .cr0 = read_register(&state, section, cr0),
            .cr3 = read_register(&state, section, cr3),
            .cr4 = read_register(&state, section, cr4),
            .efer = read_register(&state, section, efer),
        };

        if (!halite_machine_add_cpu(machine, cpu, err)) {
            return false;
        }
    }
    return true;
}

const uint8_t *halite_device_state_cmos(const struct halite_blob *body)
{
    struct state state = split_state(body);
    size_t at = 0;

    /* It has always been the first field, so this works without a description. */
    return field_bytes(&state, next_section(&state, "mc146818rtc", &at),
                       (struct field){ .bytes = HALITE_CMOS_BYTES });
}

bool halite_device_state_hints_free_pages(const struct halite_blob *body)
{
    static const char subsection[] = "virtio-balloon-device/free-page-report";

    return memmem(body->bytes, body->length, subsection, sizeof(subsection) - 1);
}
