/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite pull */
#include <errno.h>

#include "halite/cli/commands.h"
#include "halite/cli/domain/disk-data.h"
#include "halite/cli/domain/options.h"
#include "halite/cli/history/history.h"
#include "halite/cli/history/report.h"
#include "halite/cli/image/progress-bar.h"
#include "halite/cli/image/sizes.h"
#include "halite/cli/transfer/arrival.h"

struct pull {
    const struct domain_request *request;
    virConnect *connection;
    struct halite_transfer *transfer;
    const char *disk_dir;
    json_object *results;
    unsigned failure_count;
};

/* `wanted` is NULL, a domain, or one of its checkpoints. */
static GPtrArray *choose(struct halite_transfer *transfer, const char *wanted,
                         struct halite_error *err)
{
    g_autoptr(GPtrArray) all = halite_references_list(transfer, NULL, err);

    if (!all) {
        return NULL;
    }
    g_autoptr(GPtrArray) chosen = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GString) others = g_string_new(NULL);

    for (guint i = 0; i < all->len; i++) {
        const char *label = all->pdata[i];
        g_autofree char *domain = g_strndup(label, (size_t)(strrchr(label, '@') - label));

        if (!wanted || g_str_equal(wanted, label) || g_str_equal(wanted, domain)) {
            g_ptr_array_add(chosen, g_strdup(label));
        }
        g_string_append_printf(others, "%s%s", i ? ", " : "", label);
    }
    if (!all->len) {
        halite_error_set(err, HALITE_INVALID,
                         "%s has no checkpoints; name the directory that 'halite push' was given",
                         transfer->remote->url);
    } else if (!chosen->len) {
        halite_error_set(err, HALITE_INVALID, "%s has no '%s'; it has %s", transfer->remote->url,
                         wanted, others->str);
    }
    return chosen->len ? g_steal_pointer(&chosen) : NULL;
}

/* One that fails must not keep the others from being rescued. */
static void note_failure(struct pull *p, const char *label, struct halite_error *err)
{
    halite_error_prefix(err, "%s", label);
    progress_bar_clear();
    fflush(stdout);
    report_failure(err);
    p->failure_count++;
}

static void manifest_free(void *manifest)
{
    halite_manifest_free(manifest);
}

static int compare_dates(const void *a, const void *b)
{
    uint64_t first = (*(struct halite_manifest *const *)a)->checkpoint->created_us;
    uint64_t second = (*(struct halite_manifest *const *)b)->checkpoint->created_us;

    return (first > second) - (first < second);
}

/* Oldest first, so that each can build on its parent. */
static GPtrArray *read_manifests(struct pull *p, const GPtrArray *labels)
{
    GPtrArray *manifests = g_ptr_array_new_with_free_func(manifest_free);

    for (guint i = 0; i < labels->len; i++) {
        struct halite_error err;
        struct halite_manifest *manifest =
            halite_reference_read(p->transfer, labels->pdata[i], &err);

        if (manifest) {
            g_ptr_array_add(manifests, manifest);
        } else {
            note_failure(p, labels->pdata[i], &err);
        }
    }
    g_ptr_array_sort(manifests, compare_dates);
    return manifests;
}

/* DOMAIN@NAME would mean the other domain, and libvirt would refuse to define this one. */
static bool check_name_is_free(const struct history *h, struct halite_error *err)
{
    g_autoptr(virDomain) namesake =
        h->domain ? NULL : virDomainLookupByName(h->connection, h->catalogue->domain);

    return !namesake || halite_fail(err, HALITE_INVALID,
                                    "this host has another domain called '%s'; use 'virsh "
                                    "domrename' on that first",
                                    h->catalogue->domain);
}

static void report(const struct pull *p, const struct history *h,
                   const struct halite_checkpoint *checkpoint, const GPtrArray *notes,
                   const uint64_t *fetched_bytes)
{
    json_object *result = report_start(h);

    report_checkpoint(result, h->catalogue, checkpoint);
    json_add_flag(result, "is_new", fetched_bytes);
    json_add_number(result, "fetched_bytes", fetched_bytes ? *fetched_bytes : 0);
    report_texts(result, "notes", notes);
    json_object_array_add(p->results, result);
    if (p->request->json) {
        return;
    }
    if (!fetched_bytes) {
        say("%s@%s is here already.", h->catalogue->domain, checkpoint->name);
        return;
    }
    say("Pulled %s@%s: %s fetched.", h->catalogue->domain, checkpoint->name,
        format_size(*fetched_bytes).text);
    for (guint i = 0; i < notes->len; i++) {
        say("%s", (const char *)notes->pdata[i]);
    }
}

static bool pull_one(const struct pull *p, struct halite_manifest *manifest,
                     struct halite_error *err)
{
    AUTO(history) *h =
        history_open_uuid(p->connection, manifest->uuid, manifest->domain, HALITE_CHANGE, err);
    g_autoptr(GPtrArray) notes = g_ptr_array_new_with_free_func(g_free);
    struct arrival_request request = { p->transfer, p->disk_dir, p->request->trust_definition,
                                       notes };
    const struct halite_checkpoint *checkpoint = manifest->checkpoint;
    const struct halite_checkpoint *known =
        h ? halite_catalogue_find(h->catalogue, checkpoint->id) : NULL;

    if (known) {
        report(p, h, known, notes, NULL);
        return true;
    }
    if (!h) {
        return false;
    }
    p->transfer->fetched_bytes = 0;
    bool has_arrived = check_name_is_free(h, err) && arrive(&request, h, manifest, err);
    uint64_t fetched_bytes = p->transfer->fetched_bytes;

    progress_bar_clear();
    if (has_arrived) {
        report(p, h, checkpoint, notes, &fetched_bytes);
    } else {
        report_tidying(h, NULL);
    }
    return has_arrived;
}

static bool pull_all(struct pull *p, const GPtrArray *labels, struct halite_error *err)
{
    g_autoptr(GPtrArray) manifests = read_manifests(p, labels);

    for (guint i = 0; i < manifests->len; i++) {
        g_autofree char *label = halite_manifest_label(manifests->pdata[i]);

        if (pull_one(p, manifests->pdata[i], err)) {
            continue;
        }
        if (err->code == HALITE_CANCELLED || labels->len == 1) {
            return halite_fail_prefix(err, "%s", label);
        }
        note_failure(p, label, err);
    }
    return !p->failure_count || halite_fail(err, HALITE_IO, "%u of %u checkpoints were not pulled",
                                            p->failure_count, labels->len);
}

static bool pull(const struct domain_request *request, struct halite_error *err)
{
    AUTO(halite_remote) *remote = halite_remote_open(request->operands[0], false, err);
    struct halite_transfer transfer = { remote, .step = show_step };
    g_autoptr(GPtrArray) labels = remote ? choose(&transfer, request->operands[1], err) : NULL;
    g_autoptr(virConnect) connection = labels ? virt_connect(request->uri, err) : NULL;
    AUTO_FREE char *disk_dir = request->disk_dir ? realpath(request->disk_dir, NULL) : NULL;

    if (labels && connection && request->disk_dir && !disk_dir) {
        return halite_fail_errno(err, errno, "cannot use --disk-dir %s", request->disk_dir);
    }
    if (!connection || !virt_require_local(connection, err)) {
        return false;
    }
    g_autoptr(json_object) root = json_object_new_object();
    struct pull p = { request, connection, &transfer, disk_dir,
                      .results = json_add_array(root, "checkpoints") };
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
        OPTION_DISK_DIR | OPTION_TRUST_DEFINITION,
        "a directory",
        1,
        2,
        .guarded = true,
        .run = pull,
    };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command pull_command = {
    .name = "pull",
    .summary = "bring pushed checkpoints into this host's catalogue",
    .help =
        "Usage: halite pull [OPTIONS] DIRECTORY [DOMAIN[@NAME]]\n\n"
        "Fetches what this host lacks of the checkpoints in DIRECTORY, or of those named, and\n"
        "gives them this host's paths. 'halite restore DOMAIN@NAME' then defines the domain\n"
        "and runs it.\n\n"
        "  --disk-dir DIR         where disks go (default: in the catalogue)\n"
        "  --trust-definition     accept a domain that uses files, devices or QEMU\n"
        "                         arguments of this host\n" HELP_JSON HELP_CONNECT "\nExample:\n"
        "  halite pull /mnt/backup && halite restore db@before-upgrade\n",
    .run = run,
};
