/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/footprint.h"

#include <string.h>

#include "halite/host/template.h"
#include "halite/virt/clone-metadata.h"
#include "halite/virt/inventory.h"
#include "halite/virt/restore-socket.h"

/* `maps` has those lines of `smaps` that name a mapping. */
static bool read_footprint(virDomain *domain, const char *file, struct footprint *footprint,
                           struct halite_error *err)
{
    pid_t pid = virt_qemu_pid(domain, err);
    g_autofree char *path = g_strdup_printf("/proc/%d/%s", pid, file), *text = NULL;
    g_autoptr(GError) error = NULL;
    bool is_template = false;

    if (!pid || !g_file_get_contents(path, &text, NULL, &error)) {
        return pid && halite_fail(err, HALITE_IO, "%s", error->message);
    }
    *footprint = (struct footprint){ 0 };
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));) {
        const char *value = strchr(line, ' ');
        uint64_t bytes = value ? g_ascii_strtoull(value, NULL, 10) * KIB : 0;

        if (value && value[-1] != ':') {
            is_template =
                g_str_has_prefix(value, " rw-p ") && strstr(value, "/memfd:" HALITE_TEMPLATE_NAME);
            footprint->is_shared |= is_template;
        } else if (g_str_has_prefix(line, "Rss:") && is_template) {
            footprint->shared_bytes += bytes;
        } else if (g_str_has_prefix(line, "Anonymous:")) {
            footprint->shared_bytes -= is_template ? bytes : 0;
            footprint->private_bytes += bytes;
        }
    }
    return true;
}

bool footprint_of(virDomain *domain, struct footprint *footprint, struct halite_error *err)
{
    return read_footprint(domain, "smaps", footprint, err);
}

bool footprint_find_template(virDomain *domain, struct footprint *footprint,
                             struct halite_error *err)
{
    return read_footprint(domain, "maps", footprint, err);
}

static char *find_checkpoint(virDomain *clone)
{
    g_autoptr(xmlDoc) doc = xml_of_domain(clone, 0, IGNORE_ERROR);

    return doc ? xml_text(doc, CLONE_MARK "/@checkpoint") : NULL;
}

bool footprint_has_sibling(virDomain *clone)
{
    g_autofree char *checkpoint = find_checkpoint(clone);
    g_autoptr(GPtrArray) domains =
        checkpoint ? virt_list_domains(virDomainGetConnect(clone), IGNORE_ERROR) : NULL;

    FOR_EACH (virDomain, domain, domains) {
        g_autofree char *its = virt_is_active(domain) ? find_checkpoint(domain) : NULL;
        struct footprint footprint;

        if (g_strcmp0(its, checkpoint) == 0 &&
            footprint_find_template(domain, &footprint, IGNORE_ERROR) && footprint.is_shared) {
            return true;
        }
    }
    return false;
}
