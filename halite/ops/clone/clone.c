/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/clone/clone.h"

#include <string.h>

#include "halite/job/interrupt.h"
#include "halite/ops/clone/batch.h"
#include "halite/ops/history/clone-list.h"
#include "halite/ops/park/request.h"

enum {
    MAX_NAME_BYTES = 200 /* Files are named after it. */
};

bool clone_check_name(const char *name, struct halite_error *err)
{
    bool is_plain = g_utf8_validate(name, -1, NULL) && strlen(name) <= MAX_NAME_BYTES;

    for (const char *at = name; *at; at++) {
        is_plain &= *at != '/' && !g_ascii_iscntrl(*at);
    }
    return is_plain ||
           halite_fail(err, HALITE_INVALID,
                       "'%.60s' cannot name a domain: use up to %d bytes of UTF-8, without '/' or "
                       "control characters",
                       name, MAX_NAME_BYTES);
}

static GPtrArray *given_names(char **operands, struct halite_error *err)
{
    g_autoptr(GPtrArray) names = g_ptr_array_new_with_free_func(g_free);

    for (; *operands; operands++) {
        if (!clone_check_name(*operands, err)) {
            return NULL;
        }
        if (g_ptr_array_find_with_equal_func(names, *operands, g_str_equal, NULL)) {
            return halite_fail_null(err, HALITE_INVALID, "'%s' is named twice", *operands);
        }
        g_ptr_array_add(names, g_strdup(*operands));
    }
    return g_steal_pointer(&names);
}

/* STEM-1, STEM-2 and so on, passing over those that are taken. */
static GPtrArray *counted_names(virConnect *connection, const char *stem, unsigned count)
{
    GPtrArray *names = g_ptr_array_new_with_free_func(g_free);

    for (unsigned number = 1; names->len < count; number++) {
        g_autofree char *name = g_strdup_printf("%s-%u", stem, number);

        if (!virt_name_is_taken(connection, name)) {
            g_ptr_array_add(names, g_steal_pointer(&name));
        }
    }
    return names;
}

/* A fork is not worth the parent's pause unless every clone has a chance. */
static bool check_free(virConnect *connection, const GPtrArray *names, struct halite_error *err)
{
    FOR_EACH (const char, name, names) {
        if (virt_name_is_taken(connection, name)) {
            return halite_fail(err, HALITE_INVALID, "a domain '%s' exists; choose another name",
                               name);
        }
    }
    return true;
}

static void describe(json_object *entry, const struct clone *clone, bool is_paused)
{
    json_add_text(entry, "uuid", virt_uuid(clone->domain).text);
    json_add_text(entry, "state", is_paused ? "paused" : "running");
    json_add_flag(entry, "shared", clone->is_shared);
    json_add_texts(entry, "addresses", clone->finish.addresses);
    json_add_texts(entry, "notes", clone->finish.notes);
    if (clone->identity) {
        json_add_texts(entry, "files", clone->identity->files);
        json_add_number(entry, "start_ms", clone->start_us / 1000);
    }
    json_add_number(entry, "finish_ms", clone->finish_us / 1000);
}

static void describe_all(json_object *result, const GPtrArray *clones, bool is_paused)
{
    json_object *made = json_add_array(result, "clones"),
                *failed = json_add_array(result, "failed");

    FOR_EACH (const struct clone, clone, clones) {
        json_object *entry = json_append_object(clone->domain ? made : failed);

        json_add_text(entry, "name", clone->name);
        json_add_texts(entry, "renewed", clone->finish.renewed);
        json_add_texts(entry, "failed_steps", clone->finish.failed);
        if (clone->domain) {
            park_adopt(clone->domain);
            describe(entry, clone, is_paused);
        } else {
            json_add_text(entry, "error", clone->error.message);
        }
    }
}

static json_object *create(const char *source, char **names, unsigned count,
                           const struct clone_options *options, bool *was_lazy,
                           struct halite_error *err)
{
    g_autoptr(GPtrArray) given = given_names(names, err);
    AUTO(clone_template) *t = given ? template_open(source, options, err) : NULL;

    if (!t || (!*names && !clone_check_name(t->domain, err)) ||
        !finish_check_template(t, options, err)) {
        return NULL;
    }
    clone_list_settle_all(t->connection);
    g_autoptr(GPtrArray) chosen =
        count ? counted_names(t->connection, *names ?: t->domain, count) : g_ptr_array_ref(given);

    if (options->live &&
        !((count || check_free(t->connection, chosen, err)) && template_fork(t, err))) {
        return NULL;
    }
    *was_lazy = t->remote;
    if (!template_start_fetcher(t, chosen, options->is_private, err)) {
        return NULL;
    }
    g_autoptr(GPtrArray) clones = batch_make(t, chosen, options, err);
    g_autoptr(GPtrArray) shared = g_ptr_array_new_with_free_func(g_free);

    if (!clones) {
        *was_lazy = false; /* Memory is not why. */
        return NULL;
    }
    json_object *result = json_object_new_object();

    g_ptr_array_add(shared, g_strdup("the boot id and SMBIOS UUID until the next boot"));
    g_ptr_array_add(shared, g_strdup("other keys and seeds that its programs and files hold"));
    identity_list_common(t->file->doc, shared);
    json_add_text(result, "template", t->label);
    if (options->live) {
        json_add_number(result, "pause-us", t->pause_us);
    }
    json_add_flag(result, "ephemeral", options->ephemeral);
    json_add_texts(result, "not_unique", shared);
    describe_all(result, clones, options->paused);
    return result;
}

bool clone_tries_pulled(struct clone_options *options, const char *failure)
{
    if (!interrupt_check(IGNORE_ERROR)) {
        return false;
    }
    progress_note(
        "the guest did not start with its memory in the bucket, so that is fetched first: "
        "%s",
        failure);
    options->pulls_memory = true;
    return true;
}

json_object *clone_create(const char *source, char **names, unsigned count,
                          const struct clone_options *options, struct halite_error *err)
{
    struct clone_options copy = *options;
    bool was_lazy = false;
    g_autoptr(json_object) result = create(source, names, count, &copy, &was_lazy, err);
    json_object *failed = json_item(json_object_object_get(result, "failed"), 0);

    return was_lazy && !json_length(json_object_object_get(result, "clones")) &&
                   clone_tries_pulled(&copy, result ? json_text(failed, "error") : err->message)
               ? create(source, names, count, &copy, &was_lazy, err)
               : g_steal_pointer(&result);
}

json_object *clone_resume(char **names, const struct clone_options *options,
                          struct halite_error *err)
{
    g_autoptr(GPtrArray) given = given_names(names, err);
    g_autoptr(GPtrArray) clones = given ? batch_finish(given, options) : NULL;
    json_object *result = clones ? json_object_new_object() : NULL;

    if (result) {
        describe_all(result, clones, false);
    }
    return result;
}
