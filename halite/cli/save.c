/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite save and halite trace */
#include "halite/ops/domain/save.h"

#include "halite/cli/command.h"

static uint32_t trace_ms = DEFAULT_TRACE_MS;
static bool force, waits;

static void print_save(json_object *result)
{
    say("Saved '%s' to %s: %.1f MiB.", json_text(result, "domain"), json_text(result, "file"),
        json_mib(result, "size_bytes"));
}

static bool save(char **operands, struct halite_error *err)
{
    return command_print(domain_save(common.uri, operands[0], operands[1], trace_ms, force, err),
                         print_save);
}

static const struct command_option save_options[] = {
    TRACE_MS_OPTION(&trace_ms),
    { "force", .help = "replace FILE, once the save has succeeded", .flag = &force },
    { 0 },
};

const struct command save_command = {
    .summary = "trace a domain, then save and stop it",
    .operands = "DOMAIN FILE",
    .description =
        "Traces the guest for a moment and then saves it as virsh save does, so that the image\n"
        "is in access order. The domain stops; 'virsh restore FILE' brings it back.",
    .examples = "  halite save web web.sav",
    .options = save_options,
    .is_job = true,
    .run = save,
};

static void print_trace(json_object *result)
{
    say("'%s' touched %.1f MiB. Its next save will store that first.", json_text(result, "domain"),
        json_mib(result, "traced_bytes"));
}

static bool trace(char **operands, struct halite_error *err)
{
    return command_print(domain_trace(common.uri, operands[0], trace_ms, waits, err), print_trace);
}

static const struct command_option trace_options[] = {
    TRACE_MS_OPTION(&trace_ms),
    WAIT_OPTION(&waits),
    { 0 },
};

const struct command trace_command = {
    .summary = "record a running domain's accesses for its next save",
    .operands = "DOMAIN",
    .description =
        "Records the order in which the guest touches its memory. The next virsh save or\n"
        "managedsave lays the image out in that order.",
    .examples = "  halite trace web && virsh managedsave web",
    .options = trace_options,
    .is_job = true,
    .run = trace,
};
