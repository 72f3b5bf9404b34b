/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite pull */
#include "halite/ops/transfer/pull.h"
#include "halite/cli/commands.h"
#include "halite/cli/options.h"
#include "halite/cli/progress-bar.h"
#include "halite/job/interrupt.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/report.h"
#include "halite/ops/transfer/images.h"
#include "halite/ops/transfer/location.h"
#include "halite/text/sizes.h"

struct pull {
    const struct domain_request *request;
    virConnect *connection;
    struct pull_request pull;
    json_object *results;
};

static void pull_clear(struct pull *p)
{
    pull_request_clear(&p->pull);
}

static void report(const struct pull *p, const struct history *h, bool is_new)
{
    uint64_t fetched_bytes = p->pull.transfer->fetched_bytes;
    const GPtrArray *notes = p->pull.notes;
    json_object *result = report_start(h);

    report_checkpoint(result, h->catalogue, h->checkpoint);
    json_add_flag(result, "is_new", is_new);
    json_add_number(result, "fetched_bytes", fetched_bytes);
    json_add_texts(result, "notes", notes);
    json_object_array_add(p->results, result);
    if (p->request->json) {
        return;
    }
    if (!is_new) {
        say("%s@%s is here already.", h->catalogue->domain, h->checkpoint->name);
        return;
    }
    say("Pulled %s@%s: %s fetched.", h->catalogue->domain, h->checkpoint->name,
        format_size(fetched_bytes).text);
    for (guint i = 0; i < notes->len; i++) {
        say("%s", (const char *)notes->pdata[i]);
    }
}

static bool pull_one(const struct pull *p, struct halite_manifest *manifest,
                     struct halite_error *err)
{
    AUTO(history) *h =
        history_open_uuid(p->connection, manifest->uuid, manifest->domain, HALITE_CHANGE, err);
    g_autofree char *id = g_strdup(manifest->checkpoint->id);
    const struct halite_checkpoint *known = h ? halite_catalogue_find(h->catalogue, id) : NULL;
    bool is_new = !known || images_are_index_only(known);

    p->pull.transfer->fetched_bytes = 0;
    g_ptr_array_set_size(p->pull.notes, 0);
    if (!h || !pull_checkpoint(&p->pull, h, manifest, id, err)) {
        return false;
    }
    progress_bar_clear();
    report(p, h, is_new);
    return true;
}

/* Oldest first, so that each can build on its parent. One that fails does not stop the others. */
static bool pull_all(const struct pull *p, const GPtrArray *labels, struct halite_error *err)
{
    g_autoptr(GPtrArray) manifests =
        halite_references_read(p->pull.transfer, labels, report_failure);
    unsigned failure_count = labels->len - manifests->len;

    for (guint i = 0; i < manifests->len; i++) {
        g_autofree char *label = halite_manifest_label(manifests->pdata[i]);

        if (pull_one(p, manifests->pdata[i], err)) {
            continue;
        }
        halite_error_prefix(err, "%s", label);
        if (err->code == HALITE_CANCELLED || labels->len == 1) {
            return false;
        }
        fflush(stdout);
        report_failure(err);
        failure_count++;
    }
    return !failure_count || (interrupt_check(err) &&
                              halite_fail(err, HALITE_IO, "%u of %u checkpoints were not pulled",
                                          failure_count, labels->len));
}

static bool pull(const struct domain_request *request, struct halite_error *err)
{
    AUTO(location) *location = location_open(request->operands[0], request->key_file, false, err);

    if (location && location->label && request->operands[1]) {
        return halite_fail(err, HALITE_INVALID,
                           "the URL names a checkpoint already; if '%s' is a folder, end it with "
                           "a slash",
                           location->label);
    }
    g_autoptr(GPtrArray) labels =
        location ? location_choose(location, location->label ?: request->operands[1], err) : NULL;
    g_autoptr(virConnect) connection = labels ? virt_connect(request->uri, err) : NULL;
    g_autoptr(json_object) root = json_object_new_object();
    __attribute__((cleanup(pull_clear))) struct pull p = {
        request, connection, .results = json_add_array(root, "checkpoints")
    };

    if (!connection || !virt_require_local(connection, err) ||
        !pull_request_init(&p.pull, request, &location->transfer, err)) {
        return false;
    }
    bool is_pulled = pull_all(&p, labels, err);

    if (request->json) {
        json_print(root);
    }
    fflush(stdout);
    return is_pulled;
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = {
        OPTIONS_OF_PULL, "a directory or a URL", 1, 2, .guarded = true, .run = pull,
    };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command pull_command = {
    .name = "pull",
    .summary = "bring pushed checkpoints into this host's catalogue",
    .help =
        "Usage: halite pull [OPTIONS] URL [DOMAIN[@NAME]]\n\n"
        "Fetches what this host lacks of the checkpoints at URL, which is a directory or\n"
        "s3://BUCKET/PATH, or of those named, and gives them this host's paths.\n"
        "'halite restore DOMAIN@NAME' then defines the domain and runs it.\n\n" HELP_PULL HELP_JSON
            HELP_CONNECT "\nExample:\n"
        "  halite pull /mnt/backup && halite restore db@before-upgrade\n",
    .old_run = run,
};
