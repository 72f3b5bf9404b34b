/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite trace: records the order of a guest's accesses, for its next save. */
#include "halite/cli/commands.h"
#include "halite/cli/options.h"
#include "halite/virt/idle.h"
#include "halite/virt/monitor.h"

static bool trace(const struct domain_request *request, struct halite_error *err)
{
    g_autoptr(virDomain) domain = virt_open_domain(request->uri, request->operands[0], err);

    if (!domain || !monitor_require_halite(domain, err)) {
        return false;
    }
    if (virt_state(domain) != VIR_DOMAIN_RUNNING) {
        return halite_fail(err, HALITE_INVALID,
                           "'%s' is paused, so there is nothing to trace; run 'virsh resume'",
                           virDomainGetName(domain));
    }
    g_autoptr(json_object) figures = monitor_trace(domain, request->trace_ms, err);

    if (!figures || (request->wait && !monitor_await_idle(domain, err))) {
        return false;
    }
    if (request->json) {
        g_autoptr(json_object) result = virt_describe(domain);

        json_add_number(result, "traced_bytes", json_count(figures, "traced-bytes"));
        json_print(result);
        return true;
    }
    say("'%s' touched %.1f MiB. Its next save will store that first.", virDomainGetName(domain),
        json_mib(figures, "traced-bytes"));
    return true;
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = {
        OPTION_TRACE_MS | OPTION_WAIT, "DOMAIN", 1, 1, .guarded = true, .run = trace,
    };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command trace_command = {
    .name = "trace",
    .summary = "record a running domain's accesses for its next save",
    .help = "Usage: halite trace [OPTIONS] DOMAIN\n\n"
            "Records the order in which the guest touches its memory. The next virsh save or\n"
            "managedsave lays the image out in that order.\n\n"
            "  --trace-ms N           how long to record (default: 2000)\n" HELP_WAIT HELP_JSON
                HELP_CONNECT "\nExample:\n"
            "  halite trace web && virsh managedsave web\n",
    .old_run = run,
};
