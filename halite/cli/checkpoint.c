/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite checkpoint */
#include "halite/cli/commands.h"
#include "halite/cli/options.h"
#include "halite/ops/checkpoint/destination.h"
#include "halite/ops/checkpoint/take.h"
#include "halite/ops/history/marking.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/recovery.h"
#include "halite/ops/history/report.h"
#include "halite/ops/merge/cleanup.h"
#include "halite/ops/merge/external-users.h"
#include "halite/virt/idle.h"
#include "halite/virt/monitor.h"
#include "halite/virt/open-files.h"

static void print_json(json_object *result, const char *path, const struct capture *capture)
{
    json_add_text(result, "file", path);
    json_add_number(result, "pause-us", capture->pause_us);
    json_object *list = json_add_array(result, "disks");

    for (guint i = 0; i < capture->disks->len; i++) {
        const struct halite_disk *disk = capture->disks->pdata[i];
        json_object *entry = json_append_object(list);

        json_add_text(entry, "target", disk->target);
        json_add_text(entry, "frozen", halite_disk_top(disk)->path);
        json_add_text(entry, "overlay", disk->live_overlay);
    }
    json_object_object_add(result, "save", json_object_get(capture->figures));
    json_print(result);
}

static void print_lines(const char *what, const struct capture *capture)
{
    if (capture->figures) {
        say("Checkpointed %s: %.1f MiB, %.1f MiB of memory in access order.", what,
            json_mib(capture->figures, "image-bytes"), json_mib(capture->figures, "traced-bytes"));
    } else {
        say("Checkpointed %s, which is shut off.", what);
    }
    if (capture->was_running) {
        say("The guest was paused for %.0f ms.", (double)capture->pause_us / 1000);
    }
    for (guint i = 0; i < capture->disks->len; i++) {
        const struct halite_disk *disk = capture->disks->pdata[i];

        say("%s: %s is frozen; the guest now writes to %s.", disk->target,
            halite_disk_top(disk)->path, disk->live_overlay);
    }
}

/* The file may be moved, so its overlay for virsh restore holds the frozen disk as well. */
static void hold_disks(struct history *h, const char *path, const GPtrArray *disks)
{
    for (guint i = 0; i < disks->len; i++) {
        const struct halite_disk *disk = disks->pdata[i];

        halite_catalogue_hold(h->catalogue, path, halite_disk_top(disk)->path);
        halite_catalogue_hold(h->catalogue, disk->restore_overlay, halite_disk_top(disk)->path);
    }
    history_observe(h);
}

static bool to_file(const struct domain_request *request, struct halite_error *err)
{
    if (request->name || request->description || request->skip_disks[0]) {
        return halite_fail(err, HALITE_INVALID,
                           "--name, --description and --skip-disk are for the catalogue; leave "
                           "FILE out");
    }
    g_autoptr(virDomain) domain = virt_open_domain(request->uri, request->operands[0], err);
    char uuid[VIR_UUID_STRING_BUFLEN];
    AUTO(history) *h = domain && virDomainGetUUIDString(domain, uuid) == 0
                           ? history_exclude(virDomainGetConnect(domain), uuid, err)
                           : NULL;
    g_autofree char *path = NULL;

    if (!h || !monitor_require_halite(domain, err) || !check_no_internal_snapshot(domain, err) ||
        !open_files_check(domain, err) ||
        !(path = destination_check(domain, request->operands[1], request->force, err))) {
        return false;
    }
    struct capture_request wanted = { .domain = domain,
                                      .path = path,
                                      .overlay_dir = request->overlay_dir,
                                      .trace_ms = request->trace_ms,
                                      .no_digest = request->no_digest };
    AUTO(capture) *capture = capture_take(&wanted, err);
    g_autoptr(json_object) result = virt_describe(domain);
    g_autofree char *what = g_strdup_printf("'%s' to %s", virDomainGetName(domain), path);

    if (!capture) {
        return false;
    }
    marking_add_for_file(path, capture->disks);
    marking_follow(capture->disks, uuid);
    if (h->catalogue && h->catalogue->domain) {
        hold_disks(h, path, capture->disks);
    }
    if (request->json) {
        print_json(result, path, capture);
    } else {
        print_lines(what, capture);
    }
    g_clear_pointer(&h, history_free);
    return !request->wait || monitor_await_idle(domain, err);
}

static bool to_catalogue(const struct domain_request *request, struct halite_error *err)
{
    AUTO(history) *h = history_open_domain(request->uri, request->operands[0], HALITE_CHANGE, err);

    if (!h || !marking_check_branch(h, err)) {
        return false;
    }
    AUTO(capture) *capture = history_take(h, request, err);

    if (capture) {
        marking_add_for_entry(h, h->checkpoint);
        marking_follow(capture->disks, h->catalogue->uuid);
    }
    cleanup_after_job(h, NULL);
    if (!capture) {
        return false;
    }
    g_autoptr(json_object) result = report_start(h);
    g_autofree char *path = halite_memory_path(h->catalogue, h->checkpoint->memory);
    g_autofree char *what = g_strdup_printf("%s@%s", h->catalogue->domain, h->checkpoint->name);

    report_checkpoint(result, h->catalogue, h->checkpoint);
    if (request->json) {
        print_json(result, h->checkpoint->memory ? path : NULL, capture);
    } else {
        print_lines(what, capture);
    }
    g_autoptr(virDomain) domain = h->live ? g_steal_pointer(&h->domain) : NULL;

    g_clear_pointer(&h, history_free);
    return !request->wait || !domain || monitor_await_idle(domain, err);
}

static bool checkpoint(const struct domain_request *request, struct halite_error *err)
{
    return (request->operands[1] ? to_file : to_catalogue)(request, err);
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = { OPTION_FORCE | OPTION_TRACE_MS |
                                                     OPTION_OVERLAY_DIR | OPTION_NAME |
                                                     OPTION_DESCRIPTION | OPTION_SKIP_DISK |
                                                     OPTION_NO_DIGEST | OPTION_WAIT,
                                                 "DOMAIN",
                                                 1,
                                                 2,
                                                 .guarded = true,
                                                 .run = checkpoint };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command checkpoint_command = {
    .name = "checkpoint",
    .summary = "save a domain's memory and disks while it runs on",
    .help =
        "Usage: halite checkpoint [OPTIONS] DOMAIN [FILE]\n\n"
        "Captures memory and disks in one short pause, and stores them while the guest runs:\n"
        "in the catalogue, which also takes a domain that is shut off, or else in FILE.\n"
        "Each writable disk is frozen, and the guest goes on in a new qcow2 overlay.\n"
        "'halite restore' returns to that instant, any number of times.\n\n"
        "  --name NAME            what to call it in the catalogue (default: the time)\n"
        "  --description TEXT     a note for 'halite list'\n"
        "  --skip-disk TARGET     leave this disk out, so that a restore keeps it as it is\n"
        "  --no-digest            do not read the disks; then only their files' times are checked\n"
        "  --trace-ms N           how long the guest's accesses decide the order of the\n"
        "                         image (default: 2000)\n"
        "  --overlay-dir DIR      where overlays go (default: beside each disk)\n"
        "  --force                replace FILE, or go ahead although the domain was "
        "saved\n" HELP_WAIT HELP_JSON HELP_CONNECT "\nExample:\n"
        "  halite checkpoint db --name before-upgrade\n",
    .old_run = run,
};
