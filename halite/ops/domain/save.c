/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/domain/save.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#include "halite/base/io.h"
#include "halite/job/interrupt.h"
#include "halite/ops/checkpoint/destination.h"
#include "halite/virt/monitor.h"
#include "halite/virt/open-files.h"
#include "halite/virt/suitability.h"

json_object *domain_trace(const char *uri, const char *name, uint32_t trace_ms, bool waits,
                          struct halite_error *err)
{
    g_autoptr(virDomain) domain = virt_open_domain(uri, name, err);

    if (!domain || !monitor_require_halite(domain, err)) {
        return NULL;
    }
    if (virt_state(domain) != VIR_DOMAIN_RUNNING) {
        return halite_fail_null(err, HALITE_INVALID,
                                "'%s' is paused, so there is nothing to trace; run 'virsh resume'",
                                virDomainGetName(domain));
    }
    g_autoptr(json_object) figures = monitor_trace(domain, trace_ms, err);

    if (!figures || (waits && !monitor_await_idle(domain, err))) {
        return NULL;
    }
    json_object *result = virt_describe(domain);

    json_add_number(result, "traced_bytes", json_count(figures, "traced-bytes"));
    return result;
}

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
    if (!virt_save(domain, part, err)) {
        return false;
    }
    if (rename(part, path) < 0) {
        return halite_fail_errno(err, errno, "the domain is saved in %s, which cannot be renamed",
                                 part);
    }
    return halite_sync(directory_fd, err);
}

json_object *domain_save(const char *uri, const char *name, const char *path, uint32_t trace_ms,
                         bool may_replace, struct halite_error *err)
{
    g_autoptr(virDomain) domain = virt_open_domain(uri, name, err);
    g_autofree char *file = domain && monitor_require_halite(domain, err)
                                ? destination_check(domain, path, may_replace, err)
                                : NULL;
    g_autoptr(xmlDoc) live = file ? xml_of_domain(domain, 0, err) : NULL;
    struct stat status;

    if (!live || !check_savable(virDomainGetConnect(domain), live, err) ||
        !open_files_check(domain, err)) {
        return NULL;
    }
    if (trace_ms && virt_state(domain) == VIR_DOMAIN_RUNNING) {
        g_autoptr(json_object) figures = monitor_trace(domain, trace_ms, err);

        if (!figures && err->code != HALITE_CANCELLED) {
            progress_note("saving without a trace: %s", err->message);
        }
    }
    if (!interrupt_check(err) ||
        !(access(file, F_OK) == 0 ? replace : virt_save)(domain, file, err)) {
        return NULL;
    }
    json_object *result = virt_describe(domain);

    json_add_text(result, "file", file);
    json_add_number(result, "size_bytes", stat(file, &status) == 0 ? status.st_size : 0);
    return result;
}
