/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite list */
#include "halite/ops/catalogue/list.h"

#include "halite/cli/command.h"
#include "halite/text/sizes.h"
#include "halite/text/times.h"

static struct list_request request;

/* The checkpoints of a table, and the text of its first column for each. */
struct rows {
    GPtrArray *checkpoints, *labels;
};

static void add_row(struct rows *rows, json_object *checkpoint, char *label)
{
    g_ptr_array_add(rows->checkpoints, checkpoint);
    g_ptr_array_add(rows->labels, label);
}

/*
 * Adds the checkpoints that descend from `parent`, or all if that is "". The newest child goes on
 * in its parent's column, so that a long history needs no width; the others branch off.
 */
static void add_tree(struct rows *rows, json_object *domain, const char *parent, const char *indent)
{
    json_object *all = json_object_object_get(domain, "checkpoints");
    g_autoptr(GPtrArray) children = g_ptr_array_new();
    gint deleted_count = 0;

    /* Nothing descends from a deleted one, so those come first. */
    JSON_FOR_EACH (checkpoint, domain, "checkpoints") {
        if (json_is(checkpoint, "parent", parent)) {
            g_ptr_array_insert(children, json_flag(checkpoint, "deleted") ? deleted_count++ : -1,
                               checkpoint);
        }
    }
    for (guint i = 0; i < children->len && rows->labels->len < json_object_array_length(all); i++) {
        const char *name = json_text(children->pdata[i], "name");
        bool branches =
            *parent && (i + 1 < children->len || json_flag(children->pdata[i], "deleted"));
        g_autofree char *deeper = g_strconcat(indent, branches ? "|  " : "", NULL);

        add_row(rows, children->pdata[i],
                g_strconcat(json_is(domain, "current", name) ? "* " : "  ", indent,
                            branches ? "|- " : "", name, NULL));
        add_tree(rows, domain, name, deeper);
    }
}

static void print_table(const struct rows *rows, bool is_remote)
{
    const char *heading = is_remote ? "CHECKPOINT" : "  NAME";
    int width = (int)strlen(heading);

    for (guint i = 0; i < rows->labels->len; i++) {
        width = MAX(width, (int)g_utf8_strlen(rows->labels->pdata[i], -1));
    }
    say("%-*s  %-19s  %-8s  %s  DESCRIPTION", width, heading, "DATE", "STATE",
        is_remote ? "    MEMORY" : "      SIZE       FREES");
    for (guint i = 0; i < rows->labels->len; i++) {
        json_object *checkpoint = rows->checkpoints->pdata[i];
        const char *label = rows->labels->pdata[i];
        g_autofree char *date = format_local_time(json_text(checkpoint, "created"));
        g_autofree char *line = g_strdup_printf(
            "%s%*s  %-19s  %-8s  %10s%*s  %s", label, width - (int)g_utf8_strlen(label, -1), "",
            date ?: "?", json_text(checkpoint, "state"),
            format_size(json_count(checkpoint, is_remote ? "memory_bytes" : "size_bytes")).text,
            is_remote ? 0 : 12,
            is_remote ? "" : format_size(json_count(checkpoint, "frees_bytes")).text,
            json_flag(checkpoint, "deleted") ? "(goes with its last clone)"
                                             : json_text(checkpoint, "description"));

        say("%s", g_strchomp(line));
    }
}

/* Of checkpoints or of files. */
static void print_clones(const GPtrArray *checkpoints)
{
    int width = (int)strlen("CLONE");
    bool has_any = false;

    FOR_EACH (json_object, checkpoint, checkpoints) {
        JSON_FOR_EACH (clone, checkpoint, "clones") {
            width = MAX(width, (int)g_utf8_strlen(json_text(clone, "name"), -1));
            has_any = true;
        }
    }
    if (has_any) {
        say("%s", "");
        say("  %-*s  %-8s  %-10s  TEMPLATE", width, "CLONE", "STATE", "KIND");
    }
    FOR_EACH (json_object, checkpoint, checkpoints) {
        JSON_FOR_EACH (clone, checkpoint, "clones") {
            const char *name = json_text(clone, "name");

            say("  %s%*s  %-8s  %-10s  %s", name, width - (int)g_utf8_strlen(name, -1), "",
                json_text(clone, "state"),
                json_flag(clone, "ephemeral") ? "ephemeral" : "persistent",
                json_text(checkpoint, "name"));
        }
    }
}

static void print_domain(json_object *domain)
{
    g_autoptr(GPtrArray) checkpoints = g_ptr_array_new();
    g_autoptr(GPtrArray) labels = g_ptr_array_new_with_free_func(g_free);
    struct rows rows = { checkpoints, labels };
    const char *current = json_text(domain, "current");

    add_tree(&rows, domain, "", "");
    if (*json_text(domain, "template")) {
        say("'%s' is a clone of %s.", json_text(domain, "domain"), json_text(domain, "template"));
    }
    if (!labels->len) {
        say("'%s' has no checkpoints.", json_text(domain, "domain"));
        return;
    }
    say("%s (%s): %s%s%s; checkpoints take %s", json_text(domain, "domain"),
        json_text(domain, "uuid"), json_text(domain, "state"), *current ? ", based on " : "",
        current, format_size(json_count(domain, "size_bytes")).text);
    print_table(&rows, false);
    print_clones(checkpoints);
}

static void print_files(json_object *listing)
{
    g_autoptr(GPtrArray) files = g_ptr_array_new();

    JSON_FOR_EACH (file, listing, "files") {
        g_ptr_array_add(files, file);
    }
    if (files->len) {
        say("%s", "");
        say("Clones of checkpoint files:");
        print_clones(files);
    }
}

static void print_remote(json_object *listing)
{
    g_autoptr(GPtrArray) checkpoints = g_ptr_array_new();
    g_autoptr(GPtrArray) labels = g_ptr_array_new_with_free_func(g_free);
    struct rows rows = { checkpoints, labels };

    JSON_FOR_EACH (domain, listing, "domains") {
        JSON_FOR_EACH (checkpoint, domain, "checkpoints") {
            add_row(
                &rows, checkpoint,
                g_strconcat(json_text(domain, "domain"), "@", json_text(checkpoint, "name"), NULL));
        }
    }
    print_table(&rows, true);
}

static void print_holds(json_object *listing)
{
    JSON_FOR_EACH (hold, listing, "holds") {
        g_autofree char *date = format_local_time(json_text(hold, "created"));

        say("Hold %s: the host '%s' has been fetching a disk since %s.", json_text(hold, "name"),
            json_text(hold, "host"), date ?: "?");
    }
}

static bool run(char **operands, struct halite_error *err)
{
    request.uri = common.uri;
    request.operand = operands[0];
    AUTO(listing) *listing = list_checkpoints(&request, err);

    if (!listing) {
        return false;
    }
    json_object *domains = json_object_object_get(listing->json, "domains");

    if (common.json) {
        json_print(listing->json);
    } else if (!json_object_array_length(domains) && !listing->unread_count) {
        say("There are no checkpoints in %s.", listing->place);
    } else if (json_object_object_get(listing->json, "url")) {
        print_remote(listing->json);
    } else {
        JSON_FOR_EACH (domain, listing->json, "domains") {
            if (domain != json_item(domains, 0)) {
                say("%s", "");
            }
            print_domain(domain);
        }
    }
    if (!common.json) {
        print_holds(listing->json);
        print_files(listing->json);
    }
    return !listing->unread_count ||
           halite_fail(err, HALITE_IO, "the list is incomplete: not everything in %s can be read",
                       listing->place);
}

static const struct command_option options[] = { KEY_FILE_OPTION(&request.key_file), { 0 } };

const struct command list_command = {
    .summary = "show the checkpoints and clones of a domain, or of all",
    .operands = "[DOMAIN|URL]",
    .description =
        "Shows the catalogue as a tree, each checkpoint beneath the one that it came from.\n"
        "* marks the one that the domain's present state is based on. SIZE is what a\n"
        "checkpoint added, and FREES is about what deleting it alone would give back.\n"
        "The clones of the checkpoints follow. With URL, it shows what has been pushed there.",
    .examples = "  halite list db\n",
    .options = options,
    .run = run,
};
