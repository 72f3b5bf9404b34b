/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite restore */
#include "halite/ops/transfer/restore.h"

#include "halite/cli/command.h"
#include "halite/ops/clone/separate.h"
#include "halite/virt/monitor.h"

static struct restore_request request;
static struct pull_options pull_options;
static const char *new_name;
static bool keeps_clock, waits;

static bool run(char **operands, struct halite_error *err)
{
    request.uri = common.uri;
    AUTO(restore_result) *result =
        new_name ? restore_separately(&request, operands[0], new_name, &pull_options, err)
        : location_is_named(operands[0])
            ? restore_from_remote(&request, operands[0], &pull_options, err)
            : restore_local(&request, operands[0], err);

    if (!result) {
        return false;
    }
    if (!common.json) {
        say("Restored '%s' from %s.", json_text(result->report, "domain"), result->source);
        say_each(result->notes);
        fflush(stdout);
    }
    bool is_clock_set = !keeps_clock && restore_set_clock(result);

    if (common.json) {
        json_add_texts(result->report, "notes", result->notes);
        json_add_flag(result->report, "clock_set", is_clock_set);
        json_print(result->report);
    } else if (is_clock_set) {
        say("Its clock has been set.");
    }
    return !waits || !result->domain || monitor_await_idle(result->domain, err);
}

static const char *find_misuse(G_GNUC_UNUSED char **operands)
{
    if (new_name && (!*new_name || request.force || request.no_verify)) {
        return *new_name ? "--as replaces no guest, so leave out --force and --no-verify"
                         : "--as needs a name for the new domain";
    }
    return request.paused && request.running ? "--paused and --running exclude each other" : NULL;
}

static const struct command_option options[] = {
    { "as", "NAME", "make a separate domain, with its links down, and leave the original alone",
      .text = &new_name },
    { "force", .help = "discard the running guest and its writes, once the checkpoint is verified",
      .flag = &request.force },
    { "no-verify", .help = "with --force, do not read all of it first, and keep the old disks",
      .flag = &request.no_verify },
    { "keep-clock", .help = "leave the guest's clock as it was saved", .flag = &keeps_clock },
    { "paused", .help = "leave it paused (default: the state it had)", .flag = &request.paused },
    { "running", .help = "leave it running", .flag = &request.running },
    { "overlay-dir", "DIR", "where overlays go (default: where the checkpoint's went)",
      .text = &request.overlay_dir },
    { "trust-disks", .help = "accept frozen disks whose size or time has changed",
      .flag = &request.trust_disks },
    PULL_OPTIONS(&pull_options),
    LAZY_DISKS_OPTION(&pull_options),
    WAIT_OPTION(&waits),
    { 0 },
};

const struct command restore_command = {
    .summary = "bring a domain back from a save or a checkpoint",
    .operands = "[URL/]DOMAIN@NAME|FILE",
    .description =
        "Restores a checkpoint, on new overlays, so that memory and disks are both those of\n"
        "the instant. With DOMAIN@NAME, what the guest has written since its last checkpoint\n"
        "is kept as the checkpoint before-restore-DATE, unless you give --force.\n"
        "A FILE that is a plain save is restored as virsh restore does.\n"
        "A guest that has an agent has its clock set. From s3://BUCKET/PATH, the guest\n"
        "runs while its memory and its disks are fetched.",
    .examples = "  halite restore --force db@before-upgrade\n"
                "  halite restore --as db-drill /mnt/backup/db@monday\n",
    .options = options,
    .is_job = true,
    .find_misuse = find_misuse,
    .run = run,
};
