/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite list */
#include "halite/cli/commands.h"
#include "halite/cli/list-remote.h"
#include "halite/cli/options.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/report.h"
#include "halite/ops/merge/merge.h"
#include "halite/ops/merge/space.h"
#include "halite/ops/transfer/inventory.h"
#include "halite/text/sizes.h"

struct row {
    const struct halite_checkpoint *checkpoint;
    char *label; /* Its name, after its branch of the tree. */
    char *stem;  /* What goes before the labels beneath it. */
};

struct listing {
    const struct history *history;
    const struct memory_files *memory;
    const struct graph *graph;
    const struct external_users *external_users;
};

static void row_free(void *opaque)
{
    struct row *row = opaque;

    g_free(row->label);
    g_free(row->stem);
    g_free(row);
}

/*
 * Pushes the children so that the oldest comes off first. The newest goes on in its parent's
 * column, so that a long history needs no width; the others branch off.
 */
static void push_children(GPtrArray *stack, const struct halite_catalogue *catalogue,
                          const struct row *parent)
{
    bool is_newest = true;

    for (guint i = catalogue->checkpoints->len; i > 0; i--) {
        const struct halite_checkpoint *child = catalogue->checkpoints->pdata[i - 1];

        if (parent ? g_strcmp0(child->parent, parent->checkpoint->id) != 0
                   : halite_catalogue_find(catalogue, child->parent) != NULL) {
            continue;
        }
        const char *stem = parent ? parent->stem : "";
        bool branches = parent && !is_newest;
        struct row row = { child, g_strconcat(stem, branches ? "|- " : "", child->name, NULL),
                           g_strconcat(stem, branches ? "|  " : "", NULL) };

        g_ptr_array_add(stack, g_memdup2(&row, sizeof(row)));
        is_newest = false;
    }
}

static GPtrArray *tree_of(const struct halite_catalogue *catalogue)
{
    g_autoptr(GPtrArray) stack = g_ptr_array_new_with_free_func(row_free);
    GPtrArray *rows = g_ptr_array_new_with_free_func(row_free);

    push_children(stack, catalogue, NULL);
    while (stack->len && rows->len < catalogue->checkpoints->len) {
        struct row *row = g_ptr_array_steal_index(stack, stack->len - 1);

        g_ptr_array_add(rows, row);
        push_children(stack, catalogue, row);
    }
    return rows;
}

static const char *domain_state(const struct history *h)
{
    if (!h->domain) {
        return h->connection ? "undefined" : "unknown";
    }
    return !h->live                                     ? "shut off"
           : virt_state(h->domain) == VIR_DOMAIN_PAUSED ? "paused"
                                                        : "running";
}

static void print_row(const struct listing *l, const struct row *row, int width)
{
    const struct halite_checkpoint *checkpoint = row->checkpoint;
    g_autofree char *date = report_date(checkpoint);
    bool is_current = g_strcmp0(checkpoint->id, l->history->catalogue->current) == 0;
    g_autofree char *line = g_strdup_printf(
        "%c %s%*s  %-19s  %-8s  %10s  %10s  %s", is_current ? '*' : ' ', row->label,
        width - (int)g_utf8_strlen(row->label, -1), "", date, report_state(checkpoint),
        format_size(space_of_checkpoint(l->history, checkpoint)).text,
        format_size(space_freed_by(l->memory, l->graph, l->external_users, checkpoint)).text,
        checkpoint->description ?: "");

    say("%s", g_strchomp(line));
}

static void print_tree(const struct listing *l)
{
    const struct halite_catalogue *catalogue = l->history->catalogue;
    const struct halite_checkpoint *current = halite_catalogue_find(catalogue, catalogue->current);
    g_autoptr(GPtrArray) rows = tree_of(catalogue);
    int width = (int)strlen("NAME");

    if (!rows->len) {
        say("'%s' has no checkpoints.", catalogue->domain);
        return;
    }
    for (guint i = 0; i < rows->len; i++) {
        width = MAX(width, (int)g_utf8_strlen(((struct row *)rows->pdata[i])->label, -1));
    }
    say("%s (%s): %s%s%s; %s in all", catalogue->domain, catalogue->uuid, domain_state(l->history),
        current ? ", on from " : "", current ? current->name : "",
        format_size(space_of_catalogue(catalogue)).text);
    say("  %-*s  %-19s  %-8s  %10s  %10s  DESCRIPTION", width, "NAME", "DATE", "STATE", "SIZE",
        "FREES");
    for (guint i = 0; i < rows->len; i++) {
        print_row(l, rows->pdata[i], width);
    }
}

static void add_disks(json_object *entry, const struct halite_checkpoint *checkpoint)
{
    json_object *list = json_add_array(entry, "disks");

    for (guint i = 0; i < checkpoint->disks->len; i++) {
        const struct halite_disk *disk = checkpoint->disks->pdata[i];
        g_autoptr(GPtrArray) paths = g_ptr_array_new();
        json_object *object = json_append_object(list);

        for (guint j = 0; j < disk->layers->len; j++) {
            g_ptr_array_add(paths, ((struct halite_layer *)disk->layers->pdata[j])->path);
        }
        json_add_text(object, "target", disk->target);
        json_add_texts(object, "layers", paths);
    }
    json_add_texts(entry, "left_out", checkpoint->left_out);
}

static json_object *describe(const struct listing *l)
{
    const struct halite_catalogue *catalogue = l->history->catalogue;
    const struct halite_checkpoint *current = halite_catalogue_find(catalogue, catalogue->current);
    json_object *object = report_start(l->history);

    json_add_text(object, "state", domain_state(l->history));
    json_add_text(object, "current", current ? current->name : NULL);
    json_add_number(object, "size_bytes", space_of_catalogue(catalogue));
    json_object *list = json_add_array(object, "checkpoints");

    for (guint i = 0; i < catalogue->checkpoints->len; i++) {
        const struct halite_checkpoint *checkpoint = catalogue->checkpoints->pdata[i];
        g_autofree char *memory = halite_memory_path(catalogue, checkpoint->memory);
        json_object *entry = json_append_object(list);

        report_checkpoint(entry, catalogue, checkpoint);
        json_add_number(entry, "size_bytes", space_of_checkpoint(l->history, checkpoint));
        json_add_number(entry, "frees_bytes",
                        space_freed_by(l->memory, l->graph, l->external_users, checkpoint));
        json_add_text(entry, "file", checkpoint->memory ? memory : NULL);
        add_disks(entry, checkpoint);
    }
    return object;
}

/* Prints it, unless there is JSON to add it to. */
static void show(const struct history *h, json_object *domains)
{
    struct halite_error ignored;
    AUTO(graph) *graph = history_graph(h);
    AUTO(external_users) *external_users =
        h->catalogue->claims->len ? external_users_find(h, &ignored) : NULL;
    AUTO(memory_files) *memory = memory_files_new(h->catalogue);
    struct listing listing = { h, memory, graph, external_users };

    if (domains) {
        json_object_array_add(domains, describe(&listing));
    } else {
        print_tree(&listing);
    }
}

/* One catalogue that cannot be read does not hide the others. */
static bool show_all(const char *uri, json_object *domains, struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect(uri, err);
    g_autofree char *root = connection && virt_require_local(connection, err)
                                ? halite_catalogue_root(virt_is_session(connection))
                                : NULL;
    g_autoptr(GPtrArray) uuids = root ? halite_catalogue_list(root, err) : NULL;
    unsigned shown = 0, unread = 0;

    for (guint i = 0; uuids && i < uuids->len; i++) {
        AUTO(history) *h = history_open_uuid(connection, uuids->pdata[i], "", HALITE_PEEK, err);

        if (!h) {
            progress_note("%s", err->message);
            unread++;
        } else if (h->catalogue->checkpoints->len) {
            if (shown++ && !domains) {
                say("%s", "");
            }
            show(h, domains);
        }
    }
    if (uuids && !shown && !unread && !domains) {
        say("There are no checkpoints in %s.", root);
    }
    return uuids && (!unread || halite_fail(err, HALITE_IO, "the list is incomplete"));
}

static bool list(const struct domain_request *request, struct halite_error *err)
{
    const char *name = request->operands[0];

    /* No domain has a slash in its name. */
    if (name && strchr(name, '/')) {
        return inventory_list(request, err);
    }
    g_autoptr(json_object) result = json_object_new_object();
    json_object *domains = request->json ? json_add_array(result, "domains") : NULL;
    AUTO(history) *h = name ? history_open_domain(request->uri, name, HALITE_PEEK, err) : NULL;

    if (name ? !h : !show_all(request->uri, domains, err)) {
        return false;
    }
    if (h) {
        show(h, domains);
    }
    if (domains) {
        json_print(result);
    }
    return true;
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = { OPTION_KEY_FILE, "", 0, 1, .run = list };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command list_command = {
    .name = "list",
    .summary = "show the checkpoints of a domain, or of all",
    .help = "Usage: halite list [OPTIONS] [DOMAIN|URL]\n\n"
            "Shows the catalogue as a tree, each checkpoint beneath the one that it came from.\n"
            "* marks the one that the domain went on from. SIZE is what a checkpoint added, and\n"
            "FREES is about what deleting it alone would give back. With URL, it shows\n"
            "what has been pushed there.\n\n" HELP_KEY_FILE HELP_JSON HELP_CONNECT "\nExample:\n"
            "  halite list db\n",
    .old_run = run,
};
