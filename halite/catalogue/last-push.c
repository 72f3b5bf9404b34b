/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/catalogue/last-push.h"

#include "halite/text/json-file.h"

enum {
    LAST_PUSH_VERSION = 1
};

struct last_push *last_push_read(const struct halite_catalogue *catalogue)
{
    g_autofree char *path = g_build_filename(catalogue->directory, HALITE_LAST_PUSH_FILE, NULL);
    g_autoptr(json_object) record = json_file_read(path, LAST_PUSH_VERSION, IGNORE_ERROR);

    if (!record) {
        return NULL;
    }
    struct last_push push = { g_strdup(json_text(record, "url")),
                              g_strdup(json_text(record, "name")),
                              json_count(record, "pushed_us") };

    return g_memdup2(&push, sizeof(push));
}

void last_push_free(struct last_push *push)
{
    if (push) {
        g_free(push->url);
        g_free(push->name);
        g_free(push);
    }
}

bool last_push_record(const struct halite_catalogue *catalogue, const char *url, const char *name,
                      struct halite_error *err)
{
    g_autofree char *path = g_build_filename(catalogue->directory, HALITE_LAST_PUSH_FILE, NULL);
    g_autoptr(json_object) record = json_pair("version", json_object_new_int(LAST_PUSH_VERSION));

    json_add_text(record, "url", url);
    json_add_text(record, "name", name);
    json_add_number(record, "pushed_us", g_get_real_time());
    return json_file_write(path, record, err);
}
