/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite clone */
#include "halite/ops/clone/clone.h"

#include "halite/cli/command.h"
#include "halite/ops/clone/finish.h"

enum {
    MAX_CLONES = 1000 /* Of one command. */
};

static struct clone_options wanted;
static uint32_t count;
static bool finishes;

static char *join(json_object *object, const char *key)
{
    GString *joined = g_string_new(NULL);

    JSON_FOR_EACH (text, object, key) {
        g_string_append_printf(joined, "%s%s", joined->len ? ", " : "",
                               json_object_get_string(text));
    }
    return g_string_free(joined, false);
}

static void print_clones(json_object *result)
{
    g_autofree char *shared = join(result, "not_unique");

    if (json_count(result, "pause-us")) {
        say("The parent was paused for %.0f ms.", (double)json_count(result, "pause-us") / 1000);
    }
    JSON_FOR_EACH (clone, result, "clones") {
        g_autofree char *renewed = join(clone, "renewed"), *addresses = join(clone, "addresses");

        say("'%s' is %s%s%s, with %s memory%s%s.", json_text(clone, "name"),
            json_text(clone, "state"), *addresses ? " at " : "", addresses,
            json_flag(clone, "shared") ? "shared" : "private", *renewed ? "; renewed: " : "",
            renewed);
    }
    if (*shared && !json_length(json_object_object_get(result, "failed"))) {
        say("Still as in %s: %s.", json_text(result, "template"), shared);
    }
}

/* What holds for every clone is said once. */
static void print_notes(json_object *result)
{
    g_autoptr(GHashTable) counts = g_hash_table_new(g_str_hash, g_str_equal);
    size_t clone_count = json_length(json_object_object_get(result, "clones"));

    JSON_FOR_EACH (clone, result, "clones") {
        JSON_FOR_EACH (item, clone, "notes") {
            char *note = (char *)json_object_get_string(item);

            g_hash_table_insert(
                counts, note,
                GSIZE_TO_POINTER(GPOINTER_TO_SIZE(g_hash_table_lookup(counts, note)) + 1));
        }
    }
    JSON_FOR_EACH (clone, result, "clones") {
        JSON_FOR_EACH (item, clone, "notes") {
            const char *note = json_object_get_string(item);
            size_t times = GPOINTER_TO_SIZE(g_hash_table_lookup(counts, note));

            if (times > 1 && times == clone_count) {
                progress_note("each clone: %s", note);
                g_hash_table_remove(counts, note);
            } else if (times) {
                progress_note("%s: %s", json_text(clone, "name"), note);
            }
        }
    }
}

static bool run(char **operands, struct halite_error *err)
{
    wanted.uri = common.uri;
    g_autoptr(json_object) result =
        finishes ? clone_resume(operands, &wanted, err)
                 : clone_create(operands[0], operands + 1, count, &wanted, err);
    size_t failures = json_length(json_object_object_get(result, "failed"));

    if (!command_print(json_object_get(result), print_clones)) {
        return false;
    }
    JSON_FOR_EACH (clone, result, "failed") {
        progress_note("%s: %s", json_text(clone, "name"), json_text(clone, "error"));
    }
    print_notes(result);
    if (wanted.paused && !failures) {
        progress_note(
            "a paused clone has not been reseeded or renamed, and its links are down; 'halite "
            "clone --finish NAME' resumes it and does that");
    }
    return !failures ||
           halite_fail(err, HALITE_IO, "%zu of %zu clones failed", failures,
                       failures + json_length(json_object_object_get(result, "clones")));
}

static const char *find_misuse(char **operands)
{
    if (g_strv_length(operands) > 1 + MAX_CLONES) {
        return "one command makes at most 1000 clones";
    }
    if (finishes) {
        return count || wanted.live || wanted.paused || wanted.ephemeral || wanted.is_private ||
                       wanted.overlay_dir
                   ? "--finish takes clones that exist, and no options for making one"
                   : NULL;
    }
    if (wanted.live && strchr(operands[0], '/')) {
        return "--live takes a running domain, and no file or URL";
    }
    if (count) {
        return g_strv_length(operands) > 2
                   ? "with --count, give at most one name, for the numbers to follow"
                   : NULL;
    }
    return operands[1] ? NULL : "clone needs a NAME for each clone, or --count";
}

static const struct command_option options[] = {
    { "count", "N", "make N, named NAME-1, NAME-2... (default NAME: the domain)", .number = &count,
      .least = 1, .most = MAX_CLONES },
    { "live", .help = "fork the running DOMAIN, with no checkpoint to name or delete",
      .flag = &wanted.live },
    { "ephemeral", .help = "when a clone stops, it vanishes with its files",
      .flag = &wanted.ephemeral },
    { "private", .help = "give each clone its own memory, in huge pages",
      .flag = &wanted.is_private },
    { "paused", .help = "leave them paused, with their links down", .flag = &wanted.paused },
    { "finish", .help = "resume paused clones, and give each its own identity", .flag = &finishes },
    { ALLOW_DUPLICATES, .help = "accept guests whose identity cannot be renewed",
      .flag = &wanted.allows_duplicates },
    { "keep-clock", .help = "leave the guests' clocks as they were saved",
      .flag = &wanted.keep_clock },
    { "overlay-dir", "DIR", "where overlays go (default: where the template's do)",
      .text = &wanted.overlay_dir },
    { "trust-disks", .help = "accept frozen disks without checking them",
      .flag = &wanted.trust_disks },
    PULL_OPTIONS(&wanted.pull),
    LAZY_DISKS_OPTION(&wanted.pull),
    WAIT_OPTION(&wanted.wait),
    { 0 },
};

const struct command clone_command = {
    .summary = "start new domains from a checkpoint or a running guest, sharing memory",
    .operands = "[URL/]DOMAIN@NAME|FILE|DOMAIN [NAME...]",
    .description =
        "Each clone goes on from the checkpoint as a domain of its own, with new MACs, overlays,\n"
        "sockets and ports. Memory that clones have not written is held once. Through its agent,\n"
        "each guest gets entropy, the time, its host name, a machine id, SSH host keys and a "
        "lease,\n"
        "and runs " CLONE_HOOK " if it has one. With --finish, give only the clones' names.",
    .examples = "  halite clone web@warm test-1 test-2\n"
                "  halite clone --ephemeral --count 10 web@warm ci\n"
                "  halite clone --live db try-upgrade",
    .options = options,
    .is_job = true,
    .find_misuse = find_misuse,
    .run = run,
};
