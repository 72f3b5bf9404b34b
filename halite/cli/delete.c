/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * halite delete and halite prune. A checkpoint is gone once the record is committed without it.
 * Freeing its space comes afterwards, and can be left to a later command.
 */
#include <fnmatch.h>
#include <libvirt/virterror.h>

#include "halite/catalogue/memory.h"
#include "halite/catalogue/retention.h"
#include "halite/cli/commands.h"
#include "halite/cli/options.h"
#include "halite/cli/removal.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/report.h"
#include "halite/ops/merge/cleanup.h"
#include "halite/ops/merge/disk-source.h"
#include "halite/ops/merge/space.h"
#include "halite/ops/transfer/pulled-media.h"
#include "halite/text/sizes.h"

G_STATIC_ASSERT(KEEP_RULES == HALITE_RETENTION_RULES);

static bool check_no_clone(const struct history *h, const struct halite_checkpoint *checkpoint,
                           struct halite_error *err)
{
    for (guint i = 0; i < checkpoint->clones->len; i++) {
        const char *uuid = checkpoint->clones->pdata[i];
        g_autoptr(virDomain) clone =
            h->connection ? virDomainLookupByUUIDString(h->connection, uuid) : NULL;

        if (clone || virGetLastErrorCode() != VIR_ERR_NO_DOMAIN) {
            return halite_fail(err, HALITE_INVALID, "'%s' has the clone '%s'; remove that first",
                               checkpoint->name, clone ? virDomainGetName(clone) : uuid);
        }
    }
    return true;
}

/* A checkpoint keeps a copy of a read-only disk that was deleted, and a restore may define that. */
static bool check_not_in_definition(const struct history *h,
                                    const struct halite_checkpoint *checkpoint,
                                    struct halite_error *err)
{
    g_autofree char *directory = halite_checkpoint_path(h->catalogue, checkpoint, NULL);
    g_autoptr(GPtrArray) files = h->defined ? xml_find_all(h->defined, "//source/@file") : NULL;

    for (guint i = 0; files && i < files->len; i++) {
        g_autofree char *path = xml_text(files->pdata[i], ".");

        if (g_str_has_prefix(path, directory)) {
            return halite_fail(err, HALITE_INVALID,
                               "'%s' holds %s, which the domain's next boot needs; copy that "
                               "elsewhere and name the copy with 'virsh edit', or detach the disk",
                               checkpoint->name, path);
        }
    }
    return true;
}

static bool check_deletable(const struct history *h, const struct halite_checkpoint *checkpoint,
                            struct halite_error *err)
{
    return check_no_clone(h, checkpoint, err) && check_not_in_definition(h, checkpoint, err);
}

static void print_outcome(const struct history *h, const struct domain_request *request,
                          const GPtrArray *names, uint64_t freed_bytes, const GPtrArray *kept)
{
    g_autoptr(json_object) result = report_start(h);

    if (request->json) {
        json_add_flag(result, "dry_run", request->dry_run);
        json_add_texts(result, "deleted", names);
        if (!request->dry_run) {
            json_add_number(result, "freed_bytes", freed_bytes);
            json_add_texts(result, "notes", kept);
        }
        json_print(result);
        return;
    }
    for (guint i = 0; i < names->len; i++) {
        say("%s %s@%s.", request->dry_run ? "Would delete" : "Deleted", h->catalogue->domain,
            (const char *)names->pdata[i]);
    }
    if (!names->len) {
        say("No checkpoint is to be deleted.");
    }
    if (freed_bytes) {
        say("Freed %s.", format_size(freed_bytes).text);
    }
    for (guint i = 0; i < kept->len; i++) {
        say("%s", (const char *)kept->pdata[i]);
    }
}

/* Memory goes first, since merging disks needs room. */
static bool reclaim(struct history *h, GPtrArray *kept, struct halite_error *err)
{
    struct halite_error later;
    bool is_memory_tidy = memory_free_unused(h->catalogue, err);

    if (!cleanup_layers(h, kept, is_memory_tidy ? err : &later) || !is_memory_tidy) {
        halite_error_prefix(err, "not all space is free yet, with nothing lost");
        return halite_fail_advise(err, "'halite prune' tries again");
    }
    pulled_media_tidy(h);
    return true;
}

static bool remove_all(struct history *h, const struct domain_request *request,
                       const GPtrArray *doomed, struct halite_error *err)
{
    g_autoptr(GPtrArray) names = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GPtrArray) kept = g_ptr_array_new_with_free_func(g_free);
    uint64_t before_bytes = space_of_catalogue(h->catalogue);

    for (guint i = 0; i < doomed->len; i++) {
        struct halite_checkpoint *checkpoint = doomed->pdata[i];

        g_ptr_array_add(names, g_strdup(checkpoint->name));
        disk_source_remember(h, checkpoint);
        halite_catalogue_remove(h->catalogue, checkpoint);
    }
    h->checkpoint = NULL;
    if (request->dry_run) {
        print_outcome(h, request, names, 0, kept);
        return true;
    }
    if (!halite_catalogue_commit(h->catalogue, err)) {
        return false;
    }
    bool is_reclaimed = reclaim(h, kept, err);

    print_outcome(h, request, names,
                  before_bytes - MIN(before_bytes, space_of_catalogue(h->catalogue)), kept);
    return is_reclaimed;
}

static enum halite_access access_for(const struct domain_request *request)
{
    return request->dry_run ? HALITE_PEEK : HALITE_CHANGE;
}

/* All are checked before any is deleted. */
static bool delete_named(const struct domain_request *request, struct halite_error *err)
{
    const char *first = request->operands[0], *at = strrchr(first, '@');

    if (strchr(first, '/')) {
        return removal_delete(request, err);
    }
    if (!at) {
        return halite_fail(err, HALITE_INVALID, "name the checkpoint as %s@NAME; see 'halite list'",
                           first);
    }
    AUTO(history) *h = history_open(request->uri, first, access_for(request), err);
    g_autoptr(GPtrArray) doomed = g_ptr_array_new();
    size_t prefix_bytes = (size_t)(at - first) + 1;

    for (char **operand = request->operands; h && *operand; operand++) {
        if (strncmp(*operand, first, prefix_bytes) != 0) {
            return halite_fail(err, HALITE_INVALID,
                               "name the checkpoints of one domain at a time, each as %.*sNAME",
                               (int)prefix_bytes, first);
        }
        struct halite_checkpoint *checkpoint = history_find(h, *operand + prefix_bytes, err);

        if (!checkpoint || !check_deletable(h, checkpoint, err)) {
            return false;
        }
        if (!g_ptr_array_find(doomed, checkpoint, NULL)) {
            g_ptr_array_add(doomed, checkpoint);
        }
    }
    return h && remove_all(h, request, doomed, err);
}

static GPtrArray *find_expired(const struct history *h, const struct domain_request *request,
                               const char *pattern)
{
    g_autoptr(GPtrArray) matching = g_ptr_array_new();
    g_autoptr(GTimeZone) zone = g_time_zone_new_local();
    struct halite_error why;

    for (guint i = 0; has_keep_rule(request) && i < h->catalogue->checkpoints->len; i++) {
        struct halite_checkpoint *checkpoint = h->catalogue->checkpoints->pdata[i];

        if (fnmatch(pattern, checkpoint->name, 0) == 0) {
            g_ptr_array_add(matching, checkpoint);
        }
    }
    GPtrArray *expired = halite_retention_expired(matching, request->keep, zone);

    for (guint i = expired->len; i > 0; i--) {
        if (!check_deletable(h, expired->pdata[i - 1], &why)) {
            progress_note("%s", why.message);
            g_ptr_array_remove_index(expired, i - 1);
        }
    }
    return expired;
}

static bool prune(const struct domain_request *request, struct halite_error *err)
{
    const char *operand = request->operands[0], *at = strrchr(operand, '@');

    if (strchr(operand, '/')) {
        return removal_prune(request, err);
    }
    g_autofree char *domain = g_strndup(operand, at ? (size_t)(at - operand) : strlen(operand));
    AUTO(history) *h = history_open_domain(request->uri, domain, access_for(request), err);
    g_autoptr(GPtrArray) expired = h ? find_expired(h, request, at ? at + 1 : "*") : NULL;

    return h && remove_all(h, request, expired, err);
}

static int run_delete(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = { OPTION_DRY_RUN | OPTION_KEY_FILE,
                                                 "DOMAIN@NAME",
                                                 1,
                                                 INT_MAX,
                                                 .guarded = true,
                                                 .run = delete_named };

    return run_domain_command(command, &syntax, argc, argv);
}

static int run_prune(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = { OPTION_DRY_RUN | OPTION_KEEP | OPTION_KEY_FILE,
                                                 "DOMAIN",
                                                 1,
                                                 1,
                                                 .guarded = true,
                                                 .run = prune };

    return run_domain_command(command, &syntax, argc, argv);
}

#define HELP_DRY_RUN "  --dry-run              only say which checkpoints would go\n" HELP_KEY_FILE

const struct command delete_command = {
    .name = "delete",
    .summary = "delete checkpoints, and keep all others exact",
    .help = "Usage: halite delete [OPTIONS] [URL/]DOMAIN@NAME...\n\n"
            "Deletes any checkpoint, with the domain running or shut off. What other checkpoints\n"
            "and the guest need of its memory and disks is merged into theirs.\n\n" HELP_DRY_RUN
                HELP_JSON HELP_CONNECT "\nExample:\n"
            "  halite delete db@before-upgrade\n",
    .old_run = run_delete,
};

const struct command prune_command = {
    .name = "prune",
    .summary = "delete the checkpoints that no rule keeps",
    .help = "Usage: halite prune [OPTIONS] DOMAIN[@PATTERN]|URL[/DOMAIN@PATTERN]\n\n"
            "Deletes the checkpoints that none of the rules keeps; with PATTERN, only among those\n"
            "whose names match it. Without a rule it deletes none, and frees what is left over.\n\n"
            "  --keep-last N          keep the newest N\n"
            "  --keep-hourly N        keep the newest of each of the last N hours that have one\n"
            "  --keep-daily N         the same for days\n"
            "  --keep-weekly N        the same for weeks\n"
            "  --keep-monthly N       the same for months\n"
            "  --keep-yearly N        the same for years\n" HELP_DRY_RUN HELP_JSON HELP_CONNECT
            "\nExample:\n"
            "  halite prune db --keep-last 3 --keep-daily 7\n",
    .old_run = run_prune,
};
