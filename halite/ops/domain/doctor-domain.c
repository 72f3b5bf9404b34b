/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/domain/doctor-domain.h"

#include <errno.h>
#include <string.h>

#include "halite/catalogue/image-file.h"
#include "halite/catalogue/suspects.h"
#include "halite/ops/history/presence.h"
#include "halite/virt/clock.h"
#include "halite/virt/definition.h"
#include "halite/virt/disks.h"
#include "halite/virt/monitor.h"
#include "halite/virt/open-files.h"
#include "halite/virt/paths.h"
#include "halite/virt/preflight.h"
#include "halite/virt/save-file.h"
#include "halite/virt/suitability.h"

#define LIBVIRT_THAT_PIPES_RAW VERSION(12, 1)
#define RAW_IS_PIPED "libvirt restores the raw format through a pipe, and "

static bool will_resume(virDomain *domain)
{
    return !virt_is_active(domain) && virt_has_managed_save(domain) == 1;
}

xmlDoc *doctor_domain_xml(virDomain *domain, struct halite_error *err)
{
    xmlDoc *saved = will_resume(domain) ? xml_of_managed_save(domain, err) : NULL;

    return saved ?: xml_of_domain(domain, 0, err);
}

static void check_enabled(struct doctor *d)
{
    struct halite_error err;
    bool active = virt_is_active(d->domain);
    g_autofree char *mode = definition_get_property(d->doc, "restore");
    g_autoptr(xmlDoc) next = xml_of_domain(d->domain, VIR_DOMAIN_XML_INACTIVE, &err);
    bool boots_with_halite = next && definition_has_halite(next);

    if (active && !monitor_require_halite(d->domain, &err)) {
        add_finding(d, "domain", BOTH, "%s", err.message);
    } else if (!definition_has_halite(d->doc) && boots_with_halite) {
        add_finding(
            d, "domain", BOTH,
            "it will resume from a managed save that was made without Halite; start it, shut it "
            "down and start it again");
    } else if (!definition_has_halite(d->doc)) {
        add_finding(d, "domain", BOTH, "Halite is not enabled; run 'halite enable'");
    } else if (g_strcmp0(mode, "eager") == 0) {
        add_finding(
            d, "domain", RESTORES,
            "it is set to load all memory before it resumes; run 'halite enable --restore auto'");
    } else if (!boots_with_halite) {
        add_finding(d, "domain", WARNING,
                    "it runs with Halite, but will not after its next boot; run 'halite enable'");
    } else {
        add_finding(d, "domain", FINE,
                    "it %s with Halite; a host that it migrates to needs Halite too",
                    active ? "runs" : "will start");
    }
}

bool doctor_check_raw_format(virConnect *connection, bool has_daemon, struct halite_error *err)
{
    g_autofree char *scope = NULL;

    if (virt_version(connection) < LIBVIRT_THAT_PIPES_RAW) {
        return true;
    }
    if (g_file_get_contents("/proc/sys/kernel/yama/ptrace_scope", &scope, NULL, NULL) &&
        *scope == '3') {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           RAW_IS_PIPED
                           "kernel.yama.ptrace_scope = 3 keeps halited from getting at the file");
    }
    return has_daemon || halite_fail(err, HALITE_UNSUPPORTED,
                                     RAW_IS_PIPED "QEMU needs halited to get at the file");
}

/* It was written under the settings of its day, which need not be today's. */
static void check_managed_save(struct doctor *d)
{
    struct halite_error err;
    g_autofree char *path = path_of_managed_save(d->connection, virDomainGetName(d->domain));
    AUTO(save_file) *file = save_file_open(path, &err);
    enum halite_libvirt_format format = file ? file->header->format : HALITE_LIBVIRT_RAW;

    if (!file && access(path, R_OK) < 0) {
        add_finding(d, "managed-save", WARNING, "%s", err.message);
        return;
    }
    /* The lack of halited is a finding of its own. */
    if (file && format == HALITE_LIBVIRT_RAW &&
        !doctor_check_raw_format(d->connection, true, &err)) {
        add_finding(d, "managed-save", RESTORES, "%s; only the next start is affected",
                    err.message);
        return;
    }
    if (format != HALITE_LIBVIRT_RAW && format != HALITE_LIBVIRT_SPARSE) {
        add_finding(
            d, "managed-save", RESTORES,
            "it is in the %s format, which libvirt restores through a pipe; only the next start "
            "is affected",
            halite_libvirt_format_name(format));
        return;
    }
    AUTO(image_file) *image = file ? image_file_open(path, &err) : NULL;

    if (image) {
        add_finding(d, "managed-save", FINE, "a Halite image; 'halite verify %s' checks all of it",
                    path);
    } else if (file && err.code == HALITE_FOREIGN) {
        add_finding(d, "managed-save", RESTORES,
                    "it is in QEMU's own format; only the next start is affected");
    } else {
        add_finding(d, "managed-save", RESTORES, "%s; 'virsh managedsave-remove' discards it",
                    err.message);
    }
}

/* Returns whether the domain can be saved at all. */
static bool check_memory(struct doctor *d)
{
    struct halite_error err;

    if (!check_savable(d->connection, d->doc, &err)) {
        add_finding(d, "saving", NO_SAVES, "%s", err.message);
        return false;
    }
    if (d->probe && json_flag(d->probe, "lazy")) {
        add_finding(d, "memory", FINE, "QEMU can save and restore it lazily");
    } else if (d->probe && !json_flag(d->probe, "can-save")) {
        add_finding(d, "saving", NO_CHECKPOINTS | RESTORES, "%s", json_text(d->probe, "reason"));
    } else if (d->probe && json_flag(d->probe, "lazy-restore")) {
        add_finding(d, "memory", SAVES, "%s", json_text(d->probe, "reason"));
    } else if (!check_lazy(d->doc, &err)) {
        add_finding(d, "memory", BOTH, "%s", err.message);
    } else if (d->probe) {
        add_finding(d, "memory", BOTH, "%s", json_text(d->probe, "reason"));
    } else if (!check_lazy_saves(d->doc, &err)) {
        add_finding(d, "memory", SAVES, "%s", err.message);
    } else {
        add_finding(d, "memory", FINE,
                    "its memory is of a kind that can be saved and restored lazily");
    }
    return true;
}

/* virsh restore of a checkpoint leaves the definition on the disks that it came from. */
static void check_next_boot(struct doctor *d)
{
    struct halite_error ignored;
    g_autoptr(xmlDoc) next = xml_of_domain(d->domain, VIR_DOMAIN_XML_INACTIVE, &ignored);
    g_autoptr(GPtrArray) disks = xml_find_all(d->doc, WRITABLE_DISKS);

    for (guint i = 0; next && i < disks->len; i++) {
        g_autofree char *target = xml_text(disks->pdata[i], "target/@dev");
        g_autofree char *now = disk_element_path(d->connection, disks->pdata[i]);
        xmlNode *element = disk_element(next, target);
        g_autofree char *then = element ? disk_element_path(d->connection, element) : NULL;

        if (now && (!element || (then && strcmp(then, now) != 0))) {
            add_finding(d, "disks", WARNING,
                        "%s is %s now, but would be %s at the next boot; 'virsh edit' changes that",
                        target, now, then ?: "missing");
        }
    }
}

static void check_clock(struct doctor *d)
{
    add_finding(d, "clock", FINE,
                "%s'halite restore' sets the guest's clock; after 'virsh restore' or a managed "
                "save, use 'virsh domtime "
                "--now', and for a reboot of the host, SYNC_TIME=1 in /etc/default/libvirt-guests",
                clock_has_agent(d->doc)
                    ? ""
                    : "without a guest agent, the clock is behind after a restore. With "
                      "qemu-guest-agent and its channel, ");
}

static void check_files(struct doctor *d)
{
    struct halite_error err;

    if (!virt_is_active(d->domain)) {
        if (!preflight_check_read_only(d->connection, d->doc, "the domain", &err)) {
            add_finding(d, "files", RESTORES_FAIL, "%s", err.message);
        }
        return;
    }
    g_autoptr(GPtrArray) lost = open_files_find_lost(d->domain, d->doc, &err);

    if (!lost) {
        add_finding(d, "files", NO_SAVES, "%s", err.message);
    } else if (lost->len && !open_files_check(d->domain, &err)) {
        add_finding(d, "files", RESTORES_FAIL,
                    "the catalogue's checkpoints keep a copy, but after any other save, %s",
                    err.message);
    }
}

static void check_checkpoints(struct doctor *d)
{
    g_autofree char *root = halite_catalogue_root(virt_is_session(d->connection));
    g_autofree char *uuid = xml_text(d->doc, "/domain/uuid");
    struct halite_error err;
    AUTO(halite_catalogue) *catalogue = halite_catalogue_open(root, uuid, HALITE_READ, &err);

    for (guint i = 0; catalogue && i < catalogue->checkpoints->len; i++) {
        const struct halite_checkpoint *checkpoint = catalogue->checkpoints->pdata[i];

        if (!checkpoint_check_presence(d->connection, catalogue, checkpoint, &err)) {
            add_finding(d, "checkpoints", RESTORES_FAIL, "%s@%s: %s", catalogue->domain,
                        checkpoint->name, err.message);
        } else if (halite_suspects_have_any(catalogue, checkpoint)) {
            add_finding(
                d, "checkpoints", WARNING,
                "%s@%s is damaged, or shares files with a checkpoint that is; check it with "
                "'halite verify'",
                catalogue->domain, checkpoint->name);
        }
    }
}

void doctor_check_domain(struct doctor *d)
{
    struct halite_error err;

    check_enabled(d);
    if (will_resume(d->domain) && definition_has_halite(d->doc)) {
        check_managed_save(d);
    }
    if (check_memory(d) && !disks_check_freezable(d->connection, d->doc, &err)) {
        add_finding(d, "disks", NO_CHECKPOINTS, "'halite checkpoint' would fail: %s", err.message);
    }
    check_next_boot(d);
    check_clock(d);
    check_files(d);
    check_checkpoints(d);
}
