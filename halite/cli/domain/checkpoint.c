/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite checkpoint */
#include "halite/cli/commands.h"
#include "halite/cli/domain/capture.h"
#include "halite/cli/domain/destination.h"
#include "halite/cli/domain/lock.h"
#include "halite/cli/domain/monitor.h"
#include "halite/cli/domain/options.h"

static void print_json(const char *path, const struct capture *capture)
{
    g_autoptr(json_object) result = json_object_new_object();

    json_add_text(result, "file", path);
    json_add_number(result, "pause-us", capture->pause_us);
    json_object *list = json_add_array(result, "disks");

    for (guint i = 0; i < capture->disks->len; i++) {
        const struct disk *disk = capture->disks->pdata[i];
        json_object *entry = json_append_object(list);

        json_add_text(entry, "target", disk->target);
        json_add_text(entry, "frozen", disk->path);
        json_add_text(entry, "overlay", disk->live_overlay);
    }
    json_object_object_add(result, "save", json_object_get(capture->figures));
    json_print(result);
}

static void print_lines(virDomain *domain, const char *path, const struct capture *capture)
{
    say("Checkpointed '%s' to %s: %.1f MiB, %.1f MiB of memory in access order.",
        virDomainGetName(domain), path, json_mib(capture->figures, "image-bytes"),
        json_mib(capture->figures, "traced-bytes"));
    if (capture->was_running) {
        say("The guest was paused for %.0f ms.", (double)capture->pause_us / 1000);
    }
    for (guint i = 0; i < capture->disks->len; i++) {
        const struct disk *disk = capture->disks->pdata[i];

        say("%s: %s is frozen; the guest now writes to %s.", disk->target, disk->path,
            disk->live_overlay);
    }
}

static bool checkpoint(const struct domain_request *request, struct halite_error *err)
{
    g_autoptr(virDomain) domain = virt_open_domain(request->uri, request->operands[0], err);
    char uuid[VIR_UUID_STRING_BUFLEN];
    AUTO(domain_lock) *lock =
        domain && virDomainGetUUIDString(domain, uuid) == 0 ? domain_lock_take(uuid, err) : NULL;
    g_autofree char *path = NULL;

    if (!lock || !monitor_require_halite(domain, err) ||
        !(path = destination_check(domain, request->operands[1], request->force, err))) {
        return false;
    }
    struct capture_request wanted = { domain, path, request->overlay_dir, request->trace_ms,
                                      .no_digest = false };
    AUTO(capture) *capture = capture_take(&wanted, err);

    if (capture && request->json) {
        print_json(path, capture);
    } else if (capture) {
        print_lines(domain, path, capture);
    }
    return capture;
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = { OPTION_FORCE | OPTION_JSON | OPTION_TRACE_MS |
                                                     OPTION_OVERLAY_DIR,
                                                 "DOMAIN and FILE",
                                                 2,
                                                 2,
                                                 .guarded = true,
                                                 .run = checkpoint };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command checkpoint_command = {
    .name = "checkpoint",
    .summary = "save a domain's memory and disks while it runs on",
    .help = "Usage: halite checkpoint [OPTIONS] DOMAIN FILE\n\n"
            "Captures memory and disks in one short pause, and writes FILE while the guest runs.\n"
            "Each writable disk is frozen, and the guest goes on in a new qcow2 overlay.\n"
            "'halite restore FILE' returns to that instant, any number of times.\n\n"
            "  --trace-ms N           how long the guest's accesses decide the order of the\n"
            "                         image (default: 2000)\n"
            "  --overlay-dir DIR      where overlays go (default: beside each disk)\n"
            "  --force                replace FILE\n"
            "  --json                 print JSON, the stable form for scripts\n" HELP_CONNECT
            "\nExample:\n"
            "  halite checkpoint db before-upgrade.sav\n",
    .run = run,
};
