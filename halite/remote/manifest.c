/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/manifest.h"

#define ANY_TEXT "(?s).*"
#define UUID "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
#define IMAGE_ID "[0-9a-f]{32}"
#define TARGET "[a-z][a-z0-9]{0,31}"
#define MAX_CREATED_US (UINT64_C(253402300799) * G_USEC_PER_SEC) /* The end of the year 9999. */

enum {
    LAYOUT_VERSION = 1,
    MAX_PARTS = 1024,
    SECTOR_BYTES = 512
};

static const struct {
    const char *word, *name_pattern;
    bool is_disk;
} kinds[] = {
    [HALITE_PART_MEMORY] = { "memory", IMAGE_ID, false },
    [HALITE_PART_ANCESTOR] = { "ancestor", IMAGE_ID, false },
    [HALITE_PART_PARTIAL] = { "remnant", IMAGE_ID, false },
    [HALITE_PART_DISK] = { "disk", TARGET, true },
    [HALITE_PART_MEDIUM] = { "medium", ANY_TEXT, true },
    [HALITE_PART_FILE] = { "file", ANY_TEXT, false },
    [HALITE_PART_TEXT] = { "text", ANY_TEXT, false },
};

bool halite_part_is_image(const struct halite_part *part)
{
    return part->kind == HALITE_PART_MEMORY || part->kind == HALITE_PART_ANCESTOR ||
           part->kind == HALITE_PART_PARTIAL;
}

bool halite_part_is_disk(const struct halite_part *part)
{
    return kinds[part->kind].is_disk;
}

static void part_free(void *opaque)
{
    struct halite_part *part = opaque;

    g_free(part->name);
    g_free(part);
}

static struct halite_manifest *manifest_new(void)
{
    struct halite_manifest *manifest = g_new0(struct halite_manifest, 1);

    manifest->checkpoint = halite_checkpoint_new(NULL);
    g_clear_pointer(&manifest->checkpoint->id, g_free);
    manifest->parts = g_ptr_array_new_with_free_func(part_free);
    return manifest;
}

struct halite_manifest *halite_manifest_new(const char *domain, const char *uuid,
                                            const struct halite_checkpoint *checkpoint)
{
    struct halite_manifest *manifest = manifest_new();
    struct halite_checkpoint *copy = manifest->checkpoint;

    manifest->domain = g_strdup(domain);
    manifest->uuid = g_ascii_strdown(uuid, -1);
    copy->id = g_strdup(checkpoint->id);
    copy->name = g_strdup(checkpoint->name);
    copy->description = g_strdup(checkpoint->description);
    copy->parent = g_strdup(checkpoint->parent);
    copy->created_us = checkpoint->created_us;
    copy->was_running = checkpoint->was_running;
    g_ptr_array_extend(copy->left_out, checkpoint->left_out, (GCopyFunc)(void *)g_strdup, NULL);
    return manifest;
}

void halite_manifest_free(struct halite_manifest *manifest)
{
    if (manifest) {
        g_free(manifest->domain);
        g_free(manifest->uuid);
        g_free(manifest->host);
        halite_checkpoint_free(manifest->checkpoint);
        g_ptr_array_unref(manifest->parts);
        g_free(manifest);
    }
}

GPtrArray *halite_manifests_new(void)
{
    return g_ptr_array_new_with_free_func((GDestroyNotify)halite_manifest_free);
}

struct halite_part *halite_manifest_add(struct halite_manifest *manifest,
                                        enum halite_part_kind kind, const char *name)
{
    struct halite_part *part = g_new0(struct halite_part, 1);

    part->kind = kind;
    part->name = g_strdup(name);
    g_ptr_array_add(manifest->parts, part);
    return part;
}

const struct halite_part *halite_manifest_find(const struct halite_manifest *manifest,
                                               enum halite_part_kind kind, const char *name)
{
    FOR_EACH (const struct halite_part, part, manifest->parts) {
        if (part->kind == kind && (!name || g_str_equal(part->name, name))) {
            return part;
        }
    }
    return NULL;
}

/* As it is: what is not UTF-8 must fail to decode, and not turn into another name. */
static void put_text(json_object *object, const char *key, const char *text)
{
    if (text) {
        json_object_object_add(object, key, json_object_new_string(text));
    }
}

void halite_object_encode(json_object *entry, const struct halite_object *object)
{
    g_autofree char *hash = halite_hash_format(object->hash);

    put_text(entry, "sha256", hash);
    json_add_number(entry, "size_bytes", object->bytes);
}

char *halite_manifest_encode(const struct halite_manifest *manifest)
{
    const struct halite_checkpoint *checkpoint = manifest->checkpoint;
    g_autoptr(json_object) root = json_object_new_object();

    put_text(root, "domain", manifest->domain);
    put_text(root, "uuid", manifest->uuid);
    put_text(root, "host", manifest->host);
    put_text(root, "name", checkpoint->name);
    put_text(root, "id", checkpoint->id);
    put_text(root, "parent", checkpoint->parent);
    put_text(root, "description", checkpoint->description);
    json_add_number(root, "created_us", checkpoint->created_us);
    json_add_flag(root, "was_running", checkpoint->was_running);
    json_add_texts(root, "left_out", checkpoint->left_out);
    json_object *parts = json_add_array(root, "parts");

    FOR_EACH (const struct halite_part, part, manifest->parts) {
        g_autofree char *digest =
            kinds[part->kind].is_disk ? halite_digest_format(&part->digest) : NULL;
        json_object *entry = json_append_object(parts);

        put_text(entry, "kind", kinds[part->kind].word);
        put_text(entry, "name", part->name);
        halite_object_encode(entry, &part->object);
        put_text(entry, "digest", digest);
        if (part->pieces.bytes) {
            halite_object_encode(json_add_object(entry, "pieces"), &part->pieces);
        }
    }
    return json_format_file(root);
}

/* Failure is sticky: the first key that is wrong is kept, and decoding goes on harmlessly. */
static bool expect(bool is_right, const char *key, const char **bad_key)
{
    *bad_key = *bad_key || is_right ? *bad_key : key;
    return is_right;
}

static json_object *get(json_object *object, const char *key, json_type type, const char **bad_key)
{
    json_object *value = json_object_object_get(object, key);

    return expect(json_object_is_type(value, type), key, bad_key) ? value : NULL;
}

static char *check_text(json_object *value, const char *key, const char *pattern,
                        const char **bad_key)
{
    g_autofree char *whole = g_strdup_printf("^(?:%s)\\z", pattern);
    const char *text = json_object_get_string(value);
    bool is_right = json_object_is_type(value, json_type_string) &&
                    g_utf8_validate(text, json_object_get_string_len(value), NULL) &&
                    g_regex_match_simple(whole, text, 0, 0);

    return g_strdup(expect(is_right, key, bad_key) ? text : "");
}

static char *get_text(json_object *object, const char *key, const char *pattern,
                      const char **bad_key)
{
    return check_text(json_object_object_get(object, key), key, pattern, bad_key);
}

static char *get_optional_text(json_object *object, const char *key, const char *pattern,
                               const char **bad_key)
{
    return json_object_object_get(object, key) ? get_text(object, key, pattern, bad_key) : NULL;
}

static uint64_t get_number(json_object *object, const char *key, uint64_t most,
                           const char **bad_key)
{
    uint64_t number = json_object_get_int64(get(object, key, json_type_int, bad_key));

    expect(number <= most, key, bad_key);
    return number;
}

static size_t get_list(json_object *object, const char *key, json_object **list,
                       const char **bad_key)
{
    size_t count = json_length(*list = get(object, key, json_type_array, bad_key));

    expect(count <= MAX_PARTS, key, bad_key);
    return *bad_key ? 0 : count;
}

static void get_object(json_object *entry, struct halite_object *object, const char **bad_key)
{
    g_autofree char *hash = get_text(entry, "sha256", "[0-9a-f]{64}", bad_key);

    halite_hash_parse(hash, object->hash);
    object->bytes = get_number(entry, "size_bytes", INT64_MAX, bad_key);
}

bool halite_object_decode(json_object *entry, struct halite_object *object)
{
    const char *bad_key = NULL;

    get_object(entry, object, &bad_key);
    return !bad_key;
}

static void get_part(json_object *entry, struct halite_manifest *manifest, const char **bad_key)
{
    g_autofree char *word = get_text(entry, "kind", ANY_TEXT, bad_key);
    size_t kind = 0;

    while (kind < ARRAY_COUNT(kinds) && !g_str_equal(kinds[kind].word, word)) {
        kind++;
    }
    if (!expect(kind < ARRAY_COUNT(kinds), "kind", bad_key)) {
        return;
    }
    g_autofree char *name = get_text(entry, "name", kinds[kind].name_pattern, bad_key);

    expect(!halite_manifest_find(manifest, kind, kind == HALITE_PART_MEMORY ? NULL : name), "name",
           bad_key);
    struct halite_part *part = halite_manifest_add(manifest, kind, name);
    g_autofree char *digest =
        kinds[kind].is_disk ? get_text(entry, "digest", ANY_TEXT, bad_key) : NULL;

    get_object(entry, &part->object, bad_key);
    if (json_object_object_get(entry, "pieces")) {
        get_object(json_object_object_get(entry, "pieces"), &part->pieces, bad_key);
    }
    expect(!digest || (halite_digest_parse(digest, &part->digest) &&
                       part->digest.disk_bytes <= HALITE_MAX_DISK_BYTES &&
                       part->digest.disk_bytes % SECTOR_BYTES == 0),
           "digest", bad_key);
}

struct halite_manifest *halite_manifest_decode(const char *text, struct halite_error *err)
{
    AUTO(halite_manifest) *manifest = manifest_new();
    struct halite_checkpoint *checkpoint = manifest->checkpoint;
    g_autoptr(json_object) root = json_tokener_parse(text);
    const char *bad_key = NULL;
    json_object *list;

    manifest->domain = get_text(root, "domain", "[^/[:cntrl:]]+", &bad_key);
    manifest->uuid = get_text(root, "uuid", UUID, &bad_key);
    manifest->host = get_optional_text(root, "host", "[^/[:cntrl:]]+", &bad_key);
    checkpoint->name = get_text(root, "name", "[^/@]+", &bad_key);
    checkpoint->id = get_text(root, "id", UUID, &bad_key);
    checkpoint->parent = get_optional_text(root, "parent", UUID, &bad_key);
    checkpoint->description = get_optional_text(root, "description", ANY_TEXT, &bad_key);
    checkpoint->created_us = get_number(root, "created_us", MAX_CREATED_US, &bad_key);
    checkpoint->was_running =
        json_object_get_boolean(get(root, "was_running", json_type_boolean, &bad_key));
    for (size_t i = 0, count = get_list(root, "left_out", &list, &bad_key); i < count; i++) {
        g_ptr_array_add(checkpoint->left_out, check_text(json_object_array_get_idx(list, i),
                                                         "left_out", TARGET, &bad_key));
    }
    for (size_t i = 0, count = get_list(root, "parts", &list, &bad_key); i < count; i++) {
        get_part(json_object_array_get_idx(list, i), manifest, &bad_key);
    }
    if (bad_key) {
        return halite_fail_null(
            err, HALITE_CORRUPT,
            "a \"%s\" in the checkpoint's manifest is missing or wrong; push the "
            "checkpoint again with --force",
            bad_key);
    }
    return TAKE(manifest);
}

struct halite_manifest *halite_manifest_fetch(struct halite_transfer *transfer,
                                              const struct halite_object *object,
                                              struct halite_error *err)
{
    g_autofree char *text = halite_object_fetch(transfer, object, HALITE_MAX_TEXT_BYTES, err);
    struct halite_manifest *manifest = text ? halite_manifest_decode(text, err) : NULL;

    if (manifest) {
        manifest->object = *object;
    }
    return manifest;
}

char *halite_reference_encode(const struct halite_object *manifest)
{
    g_autoptr(json_object) root = json_pair("version", json_object_new_int(LAYOUT_VERSION));

    halite_object_encode(root, manifest);
    json_add_flag(root, "is_indexed", true);
    return json_format_file(root);
}

bool halite_reference_decode(const char *text, struct halite_reference *reference,
                             struct halite_error *err)
{
    g_autoptr(json_object) root = json_tokener_parse(text);
    const char *bad_key = NULL;
    uint64_t version = get_number(root, "version", INT_MAX, &bad_key);

    if (!bad_key && version > LAYOUT_VERSION) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "a newer Halite has pushed it, in format version %d; upgrade Halite",
                           (int)version);
    }
    get_object(root, &reference->manifest, &bad_key);
    reference->is_indexed = json_object_get_boolean(json_object_object_get(root, "is_indexed"));
    return (version && !bad_key) ||
           halite_fail(
               err, HALITE_CORRUPT,
               "this reference to a checkpoint is damaged; push the checkpoint again with --force");
}
