/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite clone */
#include <string.h>

#include "halite/cli/commands.h"
#include "halite/cli/options.h"
#include "halite/job/interrupt.h"
#include "halite/ops/clone/batch.h"
#include "halite/ops/history/clone-list.h"
#include "halite/ops/history/report.h"

enum {
    MAX_NAME_BYTES = 200 /* Files are named after it. */
};

static bool check_name(const char *name, struct halite_error *err)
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
        if (!check_name(*operands, err)) {
            return NULL;
        }
        if (g_ptr_array_find_with_equal_func(names, *operands, g_str_equal, NULL)) {
            halite_error_set(err, HALITE_INVALID, "'%s' is named twice", *operands);
            return NULL;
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
        g_autoptr(virDomain) other = virDomainLookupByName(connection, name);

        if (!other) {
            g_ptr_array_add(names, g_steal_pointer(&name));
        }
    }
    return names;
}

static void describe(json_object *entry, const struct clone *clone, bool is_paused)
{
    char uuid[VIR_UUID_STRING_BUFLEN];

    virDomainGetUUIDString(clone->domain, uuid);
    json_add_text(entry, "uuid", uuid);
    json_add_text(entry, "state", is_paused ? "paused" : "running");
    json_add_flag(entry, "shared", clone->is_shared);
    json_add_texts(entry, "renewed", clone->finish.renewed);
    json_add_texts(entry, "addresses", clone->finish.addresses);
    json_add_texts(entry, "notes", clone->finish.notes);
    if (clone->identity) {
        json_add_texts(entry, "files", clone->identity->files);
        json_add_number(entry, "start_ms", clone->start_us / 1000);
    }
    json_add_number(entry, "finish_ms", clone->finish_us / 1000);
}

static void print_json(json_object *result, const GPtrArray *clones, bool is_paused)
{
    json_object *made = json_add_array(result, "clones"),
                *failed = json_add_array(result, "failed");

    for (guint i = 0; i < clones->len; i++) {
        const struct clone *clone = clones->pdata[i];
        json_object *entry = json_append_object(clone->domain ? made : failed);

        json_add_text(entry, "name", clone->name);
        if (clone->domain) {
            describe(entry, clone, is_paused);
        } else {
            json_add_text(entry, "error", clone->error.message);
        }
    }
    json_print(result);
}

static char *join(const GPtrArray *texts)
{
    GString *joined = g_string_new(NULL);

    for (guint i = 0; i < texts->len; i++) {
        g_string_append_printf(joined, "%s%s", i ? ", " : "", (const char *)texts->pdata[i]);
    }
    return g_string_free(joined, false);
}

static void print_clone(const struct clone *clone, bool is_paused)
{
    g_autofree char *renewed = join(clone->finish.renewed);
    g_autofree char *addresses = join(clone->finish.addresses);

    say("'%s' is %s%s%s, with %s memory%s%s.", clone->name, is_paused ? "paused" : "running",
        *addresses ? " at " : "", addresses, clone->is_shared ? "shared" : "private",
        *renewed ? "; renewed: " : "", renewed);
}

/* What holds for every clone is said once. */
static void print_notes(const GPtrArray *clones)
{
    g_autoptr(GHashTable) counts = g_hash_table_new(g_str_hash, g_str_equal);
    unsigned made = 0;

    for (int pass = 0; pass < 2; pass++) {
        for (guint i = 0; i < clones->len; i++) {
            const struct clone *clone = clones->pdata[i];

            made += !pass && clone->domain;
            for (guint j = 0; clone->domain && j < clone->finish.notes->len; j++) {
                char *note = clone->finish.notes->pdata[j];
                unsigned count = GPOINTER_TO_UINT(g_hash_table_lookup(counts, note));

                if (!pass) {
                    g_hash_table_insert(counts, note, GUINT_TO_POINTER(count + 1));
                } else if (count > 1 && count == made) {
                    progress_note("each clone: %s", note);
                    g_hash_table_remove(counts, note);
                } else if (count) {
                    progress_note("%s: %s", clone->name, note);
                }
            }
        }
    }
}

/* `result` has what there is to say of the template. */
static bool report(json_object *result, const GPtrArray *clones,
                   const struct domain_request *request, struct halite_error *err)
{
    unsigned failures = 0;

    if (request->json) {
        print_json(result, clones, request->paused);
    }
    for (guint i = 0; i < clones->len; i++) {
        const struct clone *clone = clones->pdata[i];

        if (!clone->domain) {
            progress_note("%s: %s", clone->name, clone->error.message);
            failures++;
        } else if (!request->json) {
            print_clone(clone, request->paused);
        }
    }
    print_notes(clones);
    return !failures ||
           halite_fail(err, HALITE_IO, "%u of %u clones failed", failures, clones->len);
}

static bool make(const struct domain_request *request, GPtrArray *given, struct halite_error *err)
{
    AUTO(clone_template) *t = template_open(request->operands[0], request, err);

    if (!t || (!given->len && !check_name(t->domain, err))) {
        return false;
    }
    clone_list_settle_all(t->connection);
    g_autoptr(GPtrArray) names =
        request->count
            ? counted_names(t->connection, given->len ? given->pdata[0] : t->domain, request->count)
            : g_ptr_array_ref(given);
    g_autoptr(GPtrArray) clones = batch_make(t, names, request, err);
    g_autoptr(GPtrArray) shared = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(json_object) result = json_object_new_object();

    if (!clones) {
        return false;
    }
    g_ptr_array_add(shared, g_strdup("the boot id and SMBIOS UUID until the next boot"));
    g_ptr_array_add(shared, g_strdup("the keys and seeds that its programs and files hold"));
    identity_list_common(t->file->doc, shared);
    json_add_text(result, "template", t->label);
    json_add_flag(result, "ephemeral", request->ephemeral);
    json_add_texts(result, "not_unique", shared);
    bool are_made = report(result, clones, request, err);
    g_autofree char *phrases = join(shared);

    if (!request->json && are_made) {
        say("Still as in %s: %s.", t->label, phrases);
    }
    if (request->paused && are_made) {
        progress_note(
            "a paused clone has not been reseeded or renamed, and its links are down; 'halite "
            "clone --finish NAME' resumes it and does that");
    }
    return are_made;
}

static bool clone_domains(const struct domain_request *request, struct halite_error *err)
{
    g_autoptr(GPtrArray) names = given_names(request->operands + !request->finish, err);

    if (!names || !interrupt_guard(err)) {
        return false;
    }
    if (!request->finish) {
        return make(request, names, err);
    }
    g_autoptr(GPtrArray) clones = batch_finish(names, request);
    g_autoptr(json_object) result = json_object_new_object();

    return report(result, clones, request, err);
}

static const char *find_misuse(const struct domain_request *request)
{
    guint count = g_strv_length(request->operands);

    if (request->finish) {
        return request->count || request->paused || request->ephemeral || request->is_private ||
                       request->overlay_dir
                   ? "--finish takes clones that exist, and no options for making one"
                   : NULL;
    }
    if (request->count) {
        return count > 2 ? "with --count, give at most one name, for the numbers to follow" : NULL;
    }
    return count < 2 ? "clone needs a NAME for each clone, or --count" : NULL;
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = {
        OPTION_CLONE | OPTION_PAUSED | OPTION_OVERLAY_DIR | OPTION_TRUST_DISKS | OPTION_KEEP_CLOCK |
            OPTION_WAIT | OPTIONS_OF_PULL,
        "DOMAIN@NAME, FILE or URL",
        1,
        1 + MAX_CLONES,
        .run = clone_domains,
        .find_misuse = find_misuse,
    };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command clone_command = {
    .name = "clone",
    .summary = "start new domains from a checkpoint, sharing its memory",
    .help =
        "Usage: halite clone [OPTIONS] [URL/]DOMAIN@NAME|FILE NAME...\n"
        "       halite clone [OPTIONS] --count N [URL/]DOMAIN@NAME|FILE [STEM]\n"
        "       halite clone [OPTIONS] --finish NAME...\n\n"
        "Each clone goes on from the checkpoint as a domain of its own, with new MACs, overlays,\n"
        "sockets and ports. Memory that clones have not written is held once. A guest that has\n"
        "an agent gets the time, entropy, its host name, a machine id and a lease, and then\n"
        "runs " CLONE_HOOK " if it has one.\n\n"
        "  --count N              make N, named STEM-1, STEM-2... (default STEM: the domain)\n"
        "  --ephemeral            when a clone stops, it vanishes with its files\n"
        "  --private              give each clone its own memory, in huge pages\n"
        "  --paused               leave them paused, with their links down\n"
        "  --finish               resume such clones, and make each guest its own\n"
        "  --keep-clock           leave the guests' clocks as they were saved\n"
        "  --overlay-dir DIR      where overlays go (default: where the template's do)\n"
        "  --trust-disks          accept frozen disks without checking them\n" HELP_PULL HELP_WAIT
            HELP_JSON HELP_CONNECT "\nExample:\n"
        "  halite clone --ephemeral --count 10 web@warm ci\n",
    .old_run = run,
};
