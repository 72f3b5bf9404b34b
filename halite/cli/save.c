/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite save: traces the guest for a moment, then has libvirt save it. */
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "halite/base/io.h"
#include "halite/cli/commands.h"
#include "halite/cli/options.h"
#include "halite/job/interrupt.h"
#include "halite/ops/checkpoint/destination.h"
#include "halite/virt/libvirt-save.h"
#include "halite/virt/monitor.h"
#include "halite/virt/open-files.h"
#include "halite/virt/suitability.h"

/* libvirt truncates the file that it is given, and a failed save must leave the old one. */
static bool replace(virDomain *domain, const char *path, struct halite_error *err)
{
    g_autofree char *part = g_strdup_printf("%s.%08x.part", path, g_random_int());
    g_autofree char *directory = g_path_get_dirname(path);
    AUTO_CLOSE int directory_fd = open(directory, O_RDONLY | O_CLOEXEC);

    if (directory_fd < 0 || access(directory, W_OK) < 0) {
        return halite_fail(err, HALITE_IO, "cannot replace %s: %s; use sudo, or another name", path,
                           g_strerror(errno));
    }
    if (!libvirt_save(domain, part, err)) {
        return false;
    }
    if (rename(part, path) < 0) {
        return halite_fail_errno(err, errno, "the domain is saved in %s, which cannot be renamed",
                                 part);
    }
    return halite_sync(directory_fd, err);
}

static void report(virDomain *domain, const char *path, bool json)
{
    g_autoptr(json_object) result = virt_describe(domain);
    struct stat status;

    json_add_text(result, "file", path);
    json_add_number(result, "size_bytes", stat(path, &status) == 0 ? status.st_size : 0);
    if (json) {
        json_print(result);
    } else {
        say("Saved '%s' to %s: %.1f MiB.", virDomainGetName(domain), path,
            json_mib(result, "size_bytes"));
    }
}

static bool save(const struct domain_request *request, struct halite_error *err)
{
    g_autoptr(virDomain) domain = virt_open_domain(request->uri, request->operands[0], err);
    g_autofree char *path = NULL;

    if (!domain || !monitor_require_halite(domain, err) ||
        !(path = destination_check(domain, request->operands[1], request->force, err))) {
        return false;
    }
    g_autoptr(xmlDoc) live = xml_of_domain(domain, 0, err);

    if (!live || !check_savable(virDomainGetConnect(domain), live, err) ||
        !open_files_check(domain, err)) {
        return false;
    }
    if (request->trace_ms && virt_state(domain) == VIR_DOMAIN_RUNNING) {
        g_autoptr(json_object) figures = monitor_trace(domain, request->trace_ms, err);

        if (!figures && err->code != HALITE_CANCELLED) {
            progress_note("saving without a trace: %s", err->message);
        }
    }
    if (!interrupt_check(err) ||
        !(access(path, F_OK) == 0 ? replace : libvirt_save)(domain, path, err)) {
        return false;
    }
    report(domain, path, request->json);
    return true;
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = {
        OPTION_FORCE | OPTION_TRACE_MS, "DOMAIN and FILE", 2, 2, .guarded = true, .run = save,
    };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command save_command = {
    .name = "save",
    .summary = "trace a domain, then save and stop it",
    .help =
        "Usage: halite save [OPTIONS] DOMAIN FILE\n\n"
        "Traces the guest for a moment and then saves it as virsh save does, so that the image\n"
        "is in access order. The domain stops; 'virsh restore FILE' brings it back.\n\n"
        "  --trace-ms N           how long to trace (default: 2000)\n"
        "  --force                replace FILE, once the save has succeeded\n" HELP_JSON
            HELP_CONNECT "\nExample:\n"
        "  halite save web web.sav\n",
    .old_run = run,
};
