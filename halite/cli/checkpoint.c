/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite checkpoint */
#include "halite/ops/checkpoint/checkpoint.h"

#include "halite/cli/command.h"
#include "halite/virt/monitor.h"

static struct checkpoint_request request = { .trace_ms = DEFAULT_TRACE_MS };
static bool waits;

static void print_lines(json_object *report)
{
    const char *domain = json_text(report, "domain");
    json_object *save = json_object_object_get(report, "save");
    g_autofree char *what = request.file
                                ? g_strdup_printf("'%s' to %s", domain, json_text(report, "file"))
                                : g_strdup_printf("%s@%s", domain, json_text(report, "name"));

    if (save) {
        say("Checkpointed %s: %.1f MiB, %.1f MiB of memory in access order.", what,
            json_mib(save, "image-bytes"), json_mib(save, "traced-bytes"));
    } else if (json_is(report, "state", "disks")) {
        say("Checkpointed %s: its disks, %s.", what,
            request.no_quiesce ? "as a power cut would leave them" : "with file systems flushed");
    } else {
        say("Checkpointed %s, which is shut off.", what);
    }
    if (json_count(report, "pause-us")) {
        say("The guest was paused for %.0f ms.", (double)json_count(report, "pause-us") / 1000);
    }
    JSON_FOR_EACH (disk, report, "disks") {
        say("%s: %s is frozen; the guest now writes to %s.", json_text(disk, "target"),
            json_text(disk, "frozen"), json_text(disk, "overlay"));
    }
}

static bool run(char **operands, struct halite_error *err)
{
    g_autoptr(virDomain) active = NULL;

    request.uri = common.uri;
    request.domain = operands[0];
    request.file = operands[1];
    return command_print(checkpoint_take(&request, &active, err), print_lines) &&
           (!waits || !active || monitor_await_idle(active, err));
}

static const char *find_misuse(char **operands)
{
    if (request.replace && !request.name) {
        return "--replace needs --name; --force replaces a FILE";
    }
    if (request.disks_only ? operands[1] != NULL : request.no_quiesce) {
        return operands[1] ? "--disks-only is for the catalogue; leave FILE out"
                           : "--no-quiesce goes with --disks-only";
    }
    return operands[1] && (request.name || request.description || request.skip_disks)
               ? "--name, --description and --skip-disk are for the catalogue; leave FILE out"
               : NULL;
}

static const struct command_option options[] = {
    { "name", "NAME", "its name in the catalogue (default: the time)", .text = &request.name },
    { "replace", .help = "replace the checkpoint that has that name; its clones run on",
      .flag = &request.replace },
    { "description", "TEXT", "a note for 'halite list'", .text = &request.description },
    DISKS_OPTIONS(&request),
    { "no-digest", .help = "do not read the disks; a restore then checks only sizes and times",
      .flag = &request.no_digest },
    TRACE_MS_OPTION(&request.trace_ms),
    { "overlay-dir", "DIR", "where overlays go (default: beside each disk)",
      .text = &request.overlay_dir },
    { "force", .help = "replace FILE, or go ahead although the domain has been saved",
      .flag = &request.force },
    WAIT_OPTION(&waits),
    { 0 },
};

const struct command checkpoint_command = {
    .summary = "save a domain's memory and disks while it keeps running",
    .operands = "DOMAIN [FILE]",
    .description =
        "Captures memory and disks in one short pause, and stores them while the guest runs:\n"
        "in the catalogue, which also takes a domain that is shut off, or else in FILE.\n"
        "Each writable disk is frozen, and the guest continues on a new qcow2 overlay.\n"
        "'halite restore' goes back to that instant, any number of times.",
    .examples = "  halite checkpoint db --name before-upgrade\n",
    .options = options,
    .is_job = true,
    .find_misuse = find_misuse,
    .run = run,
};
