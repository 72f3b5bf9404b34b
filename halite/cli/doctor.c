/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite doctor */
#include "halite/ops/domain/doctor.h"

#include "halite/cli/command.h"

static unsigned harm;

static void print_checks(json_object *result)
{
    JSON_FOR_EACH (entry, result, "checks") {
        say("%-8s %-12s %s", json_text(entry, "result"), json_text(entry, "check"),
            json_text(entry, "detail"));
    }
    putchar('\n');
    if (harm & SAVES_FAIL) {
        say("Saves and checkpoints will fail.");
        return;
    }
    say("Checkpoints will %s. %s",
        harm & CHECKPOINTS_FAIL ? "fail"
        : harm & SAVES          ? "not be lazy"
                                : "be lazy",
        harm & RESTORES_FAIL ? "Some restores will fail."
        : harm & RESTORES    ? "Restores will not be lazy."
                             : "Restores will be lazy.");
}

static bool run(char **operands, struct halite_error *err)
{
    return command_print(doctor_run(common.uri, operands[0], &harm, err), print_checks) &&
           (!(harm & (BOTH | RESTORES_FAIL)) ||
            halite_fail(err, HALITE_UNSUPPORTED, "there are problems to fix"));
}

const struct command doctor_command = {
    .summary = "check that saves and restores will be lazy",
    .operands = "[DOMAIN]",
    .description =
        "Checks the kernel, userfaultfd, halited, libvirt and the domain, and gives the fix for\n"
        "each problem. Exits 0 if checkpoints and restores will work and be lazy, and 1 if not.",
    .examples = "  halite doctor web",
    .run = run,
};
