/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/schedule/schedule.h"

#include <errno.h>

#include "halite/catalogue/catalogue.h"
#include "halite/text/json-file.h"
#include "halite/text/times.h"

enum {
    SCHEDULE_VERSION = 1
};

char *schedule_directory(const char *root)
{
    return g_build_filename(root, SCHEDULE_DIRECTORY, NULL);
}

char *schedule_path(const char *root, const char *uuid, const char *suffix)
{
    return g_strconcat(root, "/" SCHEDULE_DIRECTORY "/", uuid, suffix, NULL);
}

static void encode_rules(json_object *object, const uint32_t *keep)
{
    json_object *rules = json_add_object(object, "keep");

    for (size_t i = 0; i < HALITE_RETENTION_RULES; i++) {
        if (keep[i]) {
            json_add_number(rules, halite_retention_names[i], keep[i]);
        }
    }
}

/* As they are, even if they are not UTF-8. */
static void encode_texts(json_object *object, const char *key, const char *const *texts)
{
    json_object *list = json_add_array(object, key);

    for (; texts && *texts; texts++) {
        json_object_array_add(list, json_object_new_string(*texts));
    }
}

void schedule_describe(const struct schedule *schedule, json_object *object)
{
    uint32_t time_s = schedule->calendar.time_s;
    g_autofree char *at =
        g_strdup_printf("%02u:%02u:%02u", time_s / 3600, time_s / 60 % 60, time_s % 60);

    json_add_number(object, "every_s", schedule->calendar.every_s);
    json_add_text(object, "at", schedule->calendar.has_time ? at : NULL);
    json_add_flag(object, "disks_only", schedule->disks_only);
    json_add_flag(object, "no_quiesce", schedule->no_quiesce);
    encode_texts(object, "skip_disks", schedule->skip_disks);
    json_add_number(object, "trace_ms", schedule->trace_ms);
    encode_rules(object, schedule->keep);
    if (!schedule->url) {
        json_add_null(object, "remote");
        return;
    }
    json_object *remote = json_add_object(object, "remote");

    json_add_text(remote, "url", schedule->url);
    json_add_text(remote, "key_file", schedule->key_file);
    json_add_number(remote, "bwlimit_bytes", schedule->bwlimit_bytes);
    json_add_number(remote, "verify_percent", schedule->verify_percent);
    encode_rules(remote, schedule->remote_keep);
}

bool schedule_write(const char *root, const char *uuid, const struct schedule *schedule,
                    struct halite_error *err)
{
    g_autofree char *path = schedule_path(root, uuid, SCHEDULE_SUFFIX);
    g_autoptr(json_object) record = json_pair("version", json_object_new_int(SCHEDULE_VERSION));

    json_add_text(record, "domain", schedule->domain);
    json_add_text(record, "uri", schedule->uri);
    json_add_number(record, "set_us", schedule->set_us);
    schedule_describe(schedule, record);
    json_add_flag(record, "had_checkpoints", schedule->had_checkpoints);
    encode_texts(record, "variables", schedule->variables);
    return halite_root_make_directory(root, SCHEDULE_DIRECTORY, err) &&
           json_file_write(path, record, err);
}

static void decode_rules(json_object *object, uint32_t *keep)
{
    for (size_t i = 0; i < HALITE_RETENTION_RULES; i++) {
        keep[i] = MIN(json_count(json_object_object_get(object, "keep"), halite_retention_names[i]),
                      UINT32_MAX);
    }
}

static const char *const *decode_texts(json_object *object, const char *key)
{
    g_autoptr(GStrvBuilder) builder = g_strv_builder_new();

    JSON_FOR_EACH (text, object, key) {
        g_strv_builder_add(builder, json_object_get_string(text));
    }
    return (const char *const *)g_strv_builder_end(builder);
}

static const char *text_or_null(json_object *object, const char *key)
{
    return *json_text(object, key) ? json_text(object, key) : NULL;
}

struct schedule *schedule_read(const char *root, const char *uuid, struct halite_error *err)
{
    g_autofree char *path = schedule_path(root, uuid, SCHEDULE_SUFFIX);
    json_object *record = json_file_read(path, SCHEDULE_VERSION, err);
    json_object *remote = json_object_object_get(record, "remote");

    if (!record) {
        return NULL;
    }
    AUTO(schedule) *schedule = g_new(struct schedule, 1);

    *schedule = (struct schedule){
        .domain = json_text(record, "domain"),
        .uri = text_or_null(record, "uri"),
        .set_us = json_count(record, "set_us"),
        .calendar = { (int64_t)(json_count(record, "set_us") / G_USEC_PER_SEC),
                      json_count(record, "every_s"),
                      .has_time = text_or_null(record, "at") != NULL },
        .disks_only = json_flag(record, "disks_only"),
        .no_quiesce = json_flag(record, "no_quiesce"),
        .skip_disks = decode_texts(record, "skip_disks"),
        .trace_ms = json_count(record, "trace_ms"),
        .url = text_or_null(remote, "url"),
        .key_file = text_or_null(remote, "key_file"),
        .variables = decode_texts(record, "variables"),
        .had_checkpoints = json_flag(record, "had_checkpoints"),
        .bwlimit_bytes = json_count(remote, "bwlimit_bytes"),
        .verify_percent = MIN(json_count(remote, "verify_percent"), 100),
        .record = record,
    };
    decode_rules(record, schedule->keep);
    decode_rules(remote, schedule->remote_keep);
    if (!schedule->calendar.every_s || (remote && !schedule->url) ||
        (schedule->calendar.has_time &&
         !parse_time_of_day(json_text(record, "at"), &schedule->calendar.time_s))) {
        return halite_fail_null(err, HALITE_CORRUPT, "%s is damaged", path);
    }
    return TAKE(schedule);
}

void schedule_free(struct schedule *schedule)
{
    if (schedule) {
        g_strfreev((char **)schedule->skip_disks);
        g_strfreev((char **)schedule->variables);
        json_object_put(schedule->record);
        g_free(schedule);
    }
}

GPtrArray *schedule_list(const char *root, struct halite_error *err)
{
    g_autofree char *path = schedule_directory(root);
    g_autoptr(GDir) directory = g_dir_open(path, 0, NULL);

    if (!directory && access(path, R_OK) < 0 && errno != ENOENT) {
        halite_error_set_errno(err, errno, "cannot read %s", path);
        halite_error_advise(err, "use sudo");
        return NULL;
    }
    GPtrArray *uuids = g_ptr_array_new_with_free_func(g_free);

    for (const char *name; directory && (name = g_dir_read_name(directory));) {
        g_autofree char *uuid = g_strndup(name, strcspn(name, "."));

        if (g_uuid_string_is_valid(uuid) && g_str_equal(name + strlen(uuid), SCHEDULE_SUFFIX)) {
            g_ptr_array_add(uuids, g_steal_pointer(&uuid));
        }
    }
    g_ptr_array_sort(uuids, compare_strings);
    return uuids;
}
