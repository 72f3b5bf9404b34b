/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/domain/doctor.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/utsname.h>

#include "halite/base/fds.h"
#include "halite/catalogue/image-file.h"
#include "halite/catalogue/suspects.h"
#include "halite/host/daemon.h"
#include "halite/host/kernel.h"
#include "halite/host/lease.h"
#include "halite/ops/clone/renew.h"
#include "halite/ops/clone/template.h"
#include "halite/ops/history/presence.h"
#include "halite/virt/agent.h"
#include "halite/virt/definition.h"
#include "halite/virt/disks.h"
#include "halite/virt/emulator.h"
#include "halite/virt/monitor.h"
#include "halite/virt/open-files.h"
#include "halite/virt/paths.h"
#include "halite/virt/preflight.h"
#include "halite/virt/save-file.h"
#include "halite/virt/suitability.h"

#define START_DAEMON "run 'systemctl enable --now halited.socket'"
#define APPARMOR "/etc/apparmor.d/"
#define LIBVIRT_THAT_PIPES_RAW VERSION(12, 1)
#define RAW_IS_PIPED "libvirt restores the raw format through a pipe, and "

struct doctor {
    json_object *checks;
    unsigned harm;
    virConnect *connection;
    virDomain *domain;
    xmlDoc *doc;        /* The domain as it runs, or else as it will next start. */
    json_object *probe; /* What its QEMU says, which outranks what we can infer. */
};

G_GNUC_PRINTF(4, 5)
static void add_finding(struct doctor *d, const char *check, enum harm harm, const char *format,
                        ...)
{
    json_object *entry = json_append_object(d->checks);
    va_list args;

    va_start(args, format);
    g_autofree char *detail = g_strdup_vprintf(format, args);
    va_end(args);
    json_add_text(entry, "check", check);
    json_add_text(entry, "result", harm == FINE ? "ok" : harm == WARNING ? "warning" : "problem");
    json_add_text(entry, "detail", detail);
    d->harm |= harm;
}

/* The first group of the first match in a file, or NULL. */
static char *grep(const char *path, const char *pattern)
{
    g_autofree char *text = NULL;
    g_autoptr(GRegex) regex = g_regex_new(pattern, G_REGEX_MULTILINE | G_REGEX_RAW, 0, NULL);
    g_autoptr(GMatchInfo) match = NULL;

    return g_file_get_contents(path, &text, NULL, NULL) && g_regex_match(regex, text, 0, &match)
               ? g_match_info_fetch(match, 1)
               : NULL;
}

static bool matches(const char *path, const char *pattern)
{
    g_autofree char *found = grep(path, pattern);

    return found;
}

static bool is_session(const struct doctor *d)
{
    return d->connection && virt_is_session(d->connection);
}

static void check_kernel(struct doctor *d)
{
    struct utsname host = { 0 };

    uname(&host);
    if (halite_kernel_is_at_least("5.15")) {
        add_finding(d, "kernel", FINE, "Linux %s", host.release);
    } else {
        add_finding(d, "kernel", BOTH, "Linux %s is too old; 5.15 is needed", host.release);
    }
}

/* Returns 0 or an errno. */
static int try_socket(const char *path)
{
    struct halite_address address;

    if (!halite_socket_address(path, &address, IGNORE_ERROR)) {
        return ENAMETOOLONG;
    }
    AUTO_CLOSE int fd = halite_socket_connect(address, SOCK_SEQPACKET | SOCK_NONBLOCK);

    return fd >= 0 ? 0 : errno;
}

/* Returns whether QEMU can be expected to reach it. */
static bool check_daemon(struct doctor *d)
{
    g_autofree char *named = d->doc ? definition_get_property(d->doc, "daemon") : NULL;
    const char *path = named ? named : HALITE_DEFAULT_SOCKET;

    if (!*path) {
        add_finding(d, "daemon", WARNING,
                    "the domain is set not to use halited; remove daemon= from its halite object "
                    "with 'virsh edit'");
        return false;
    }
    int error = d->probe && json_flag(d->probe, "daemon") ? 0 : try_socket(path);

    if (error == EACCES && !is_session(d) && !d->probe) {
        add_finding(d, "daemon", WARNING, "cannot try %s as this user; use sudo", path);
        return true;
    }
    if (error == EACCES && is_session(d)) {
        add_finding(d, "daemon", WARNING, "no permission for %s; join the kvm group", path);
    } else if (error && error != EACCES) {
        add_finding(d, "daemon", WARNING, "halited does not answer at %s (%s); " START_DAEMON, path,
                    g_strerror(error));
    } else if (d->probe && !json_flag(d->probe, "daemon")) {
        add_finding(d, "daemon", WARNING, "QEMU cannot use %s; put its user in the socket's group",
                    path);
    } else {
        add_finding(d, "daemon", FINE, "halited listens at %s", path);
        return true;
    }
    return false;
}

static void check_userfaultfd(struct doctor *d, bool daemon)
{
    static const char sysctl[] = "/proc/sys/vm/unprivileged_userfaultfd";
    bool device = access("/dev/userfaultfd", F_OK) == 0;

    if (d->probe && json_flag(d->probe, "lazy-restore")) {
        add_finding(d, "userfaultfd", FINE, "QEMU can create a userfaultfd");
    } else if (access(sysctl, F_OK) < 0) {
        add_finding(d, "userfaultfd", BOTH,
                    "the kernel has no userfaultfd; boot one that has CONFIG_USERFAULTFD");
    } else if (matches(sysctl, "^(1)")) {
        add_finding(d, "userfaultfd", FINE, "every user may create a userfaultfd");
    } else if (device && daemon) {
        add_finding(d, "userfaultfd", FINE, "halited passes /dev/userfaultfd to QEMU");
    } else if (device && is_session(d) && access("/dev/userfaultfd", R_OK | W_OK) == 0) {
        add_finding(d, "userfaultfd", FINE, "/dev/userfaultfd is open to this user");
    } else if (device) {
        add_finding(d, "userfaultfd", BOTH,
                    "QEMU can get a userfaultfd only from halited; " START_DAEMON);
    } else {
        add_finding(d, "userfaultfd", BOTH,
                    "there is no /dev/userfaultfd before Linux 6.1; "
                    "run 'sysctl vm.unprivileged_userfaultfd=1'");
    }
}

/* Whether every domain's profile includes `place`, and `file`, which is there, names Halite. */
static bool has_rules_in(const char *place, const char *file)
{
    g_autofree char *pattern = g_strdup_printf("^\\h*#?(include).*<\\Q%s\\E>", place);

    return matches(APPARMOR "abstractions/libvirt-qemu", pattern) &&
           matches(file, "^\\h*#?(include).*halite");
}

static void check_apparmor(struct doctor *d)
{
    g_autoptr(xmlDoc) host = xml_of_host(d->connection);

    if (!host || !xml_find(host, "//secmodel[model = 'apparmor']")) {
        return;
    }
    if (has_rules_in("abstractions/libvirt-qemu.d",
                     APPARMOR "abstractions/libvirt-qemu.d/halite") ||
        has_rules_in("local/abstractions/libvirt-qemu",
                     APPARMOR "local/abstractions/libvirt-qemu")) {
        add_finding(d, "apparmor", FINE, "QEMU's profile includes Halite's rules");
    } else {
        add_finding(d, "apparmor", BOTH, "QEMU's profile lacks Halite's rules; run 'halite-setup'");
    }
}

/* Whether QEMU gets the file itself when this libvirt restores one in the raw format. */
static bool check_raw_format(virConnect *connection, bool has_daemon, struct halite_error *err)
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

static void check_format(struct doctor *d, bool daemon)
{
    struct halite_error err;
    bool raw_is_lazy = check_raw_format(d->connection, daemon, &err);
    g_autofree char *path = path_of_qemu_conf(d->connection);
    g_autofree char *set = grep(path, "^\\s*save_image_format\\s*=\\s*[\"']([^\"']*)");
    const char *format = set ? set : "raw", *best = raw_is_lazy ? "raw" : "sparse";

    if (access(path, R_OK) < 0 && errno == EACCES) {
        add_finding(d, "format", WARNING, "cannot read save_image_format in %s; use sudo", path);
    } else if (strcmp(format, best) == 0 || strcmp(format, "sparse") == 0) {
        add_finding(d, "format", FINE, "save_image_format is %s", format);
    } else if (strcmp(format, "raw") == 0) {
        add_finding(d, "format", RESTORES,
                    "%s; %sset save_image_format = \"sparse\" in %s and restart libvirtd",
                    err.message, daemon ? "" : START_DAEMON ", or ", path);
    } else {
        add_finding(
            d, "format", RESTORES,
            "libvirt restores the %s format through a pipe; set save_image_format = \"%s\" in %s "
            "and restart libvirtd",
            format, best, path);
    }
}

static void check_libvirt(struct doctor *d, bool daemon)
{
    g_autofree char *uri = virConnectGetURI(d->connection);
    unsigned long version = virt_version(d->connection);

    add_finding(d, "libvirt", version >= VERSION(9, 0) ? FINE : WARNING, "version %lu.%lu at %s%s",
                version / 1000000, version / 1000 % 1000, uri,
                version >= VERSION(9, 0) ? "" : "; Halite is made for 9.0 and later");
    check_format(d, daemon);
    check_apparmor(d);
}

static void check_emulator(struct doctor *d)
{
    struct halite_error err;
    bool enabled = d->doc && definition_has_halite(d->doc);
    g_autofree char *path =
        enabled ? xml_text(d->doc, "/domain/devices/emulator") : emulator_find(&err);
    g_autoptr(xmlDoc) doc =
        d->doc ? xmlCopyDoc(d->doc, 1) : xml_parse("<domain type='qemu'/>", &err);

    if (path) {
        definition_add_halite(doc, path);
    }
    /* Even a domain that runs will need its modules again, when it is restored. */
    if (path && emulator_check_runs(d->connection, doc, &err)) {
        add_finding(d, "qemu", FINE, "%s", path);
    } else {
        add_finding(d, "qemu", BOTH, "%s", err.message);
    }
}

/* A guest starts at once only if writers can be kept off its image for as long as it takes. */
static void check_guard(struct doctor *d, bool daemon)
{
    g_autofree char *mode = d->doc ? definition_get_property(d->doc, "restore") : NULL;
    g_autofree char *save = path_of_managed_save(d->connection, "any");
    g_autofree char *directory = g_path_get_dirname(save);
    AUTO_CLOSE int fd = open(directory, O_PATH | O_CLOEXEC);
    const char *shared = halite_shared_fs_name(fd);

    if (g_strcmp0(mode, "lazy") == 0 && !daemon) {
        add_finding(d, "writers", WARNING,
                    "with restore=lazy and no halited, overwriting an image while it is being "
                    "restored can crash the guest; " START_DAEMON);
    } else if (!daemon) {
        add_finding(d, "writers", RESTORES,
                    "without halited to keep other programs from overwriting its image, a guest "
                    "waits for all its memory; " START_DAEMON);
    } else if (shared) {
        add_finding(d, "writers", WARNING,
                    "halited protects an image from programs on this host, but %s is on %s: no "
                    "other host may write to "
                    "a save while it is being restored",
                    directory, shared);
    } else if (matches("/proc/sys/fs/leases-enable", "^(0)") && g_strcmp0(mode, "lazy") != 0) {
        add_finding(d, "writers", RESTORES, "file leases are off; run 'sysctl fs.leases-enable=1'");
    } else {
        add_finding(d, "writers", FINE,
                    "halited keeps programs on this host from overwriting an image while it is "
                    "being restored");
    }
}

static bool will_resume(virDomain *domain)
{
    return !virt_is_active(domain) && virt_has_managed_save(domain) == 1;
}

/* The XML of the machine that runs, or that would at the next start: a managed save has its own. */
static xmlDoc *describe_machine(virDomain *domain, struct halite_error *err)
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
    if (file && format == HALITE_LIBVIRT_RAW && !check_raw_format(d->connection, true, &err)) {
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
    g_autoptr(xmlDoc) next = xml_of_domain(d->domain, VIR_DOMAIN_XML_INACTIVE, IGNORE_ERROR);

    XML_FOR_EACH (disk, next ? d->doc : NULL, WRITABLE_DISKS) {
        g_autofree char *target = xml_text(disk, "target/@dev");
        g_autofree char *now = disk_element_path(d->connection, disk);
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
    struct halite_error err;

    if (!agent_check_kind(agent_kind_of(d->doc), &err)) {
        add_finding(d, "clock", WARNING,
                    "%s. Until then its clock is behind after a restore, and 'virsh domtime' "
                    "cannot set it",
                    err.message);
        return;
    }
    add_finding(d, "clock", FINE,
                "'halite restore' sets the guest's clock; after 'virsh restore' or a managed "
                "save, use 'virsh domtime --now', and for a reboot of the host, SYNC_TIME=1 in "
                "/etc/default/libvirt-guests");
}

static void check_template(struct doctor *d)
{
    struct halite_error err;
    bool runs = virt_state(d->domain) == VIR_DOMAIN_RUNNING;

    if (!template_check_devices(d->doc, "it", &err) ||
        !agent_check_kind(agent_probe(d->domain, d->doc), &err) ||
        (runs && !renew_inspect(d->domain, d->doc, &err))) {
        add_finding(d, "template", WARNING, "'halite clone' would fail: %s", err.message);
    } else {
        add_finding(d, "template", FINE, "%s",
                    runs ? "its clones can be given identities of their own"
                         : "its devices suit clones; ask again while it runs, to check the guest");
    }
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

    FOR_EACH (const struct halite_checkpoint, checkpoint,
              catalogue ? catalogue->checkpoints : NULL) {
        if (checkpoint->is_deleted) {
            continue;
        }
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

static void check_domain(struct doctor *d)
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
    check_template(d);
    check_files(d);
    check_checkpoints(d);
}

static void examine(struct doctor *d, const struct halite_error *libvirt_error)
{
    check_kernel(d);
    bool daemon = check_daemon(d);

    check_userfaultfd(d, daemon);
    if (!d->connection) {
        add_finding(d, "libvirt", BOTH, "%s", libvirt_error->message);
        return;
    }
    check_guard(d, daemon);
    check_libvirt(d, daemon);
    check_emulator(d);
    if (d->doc) {
        check_domain(d);
    }
}

json_object *doctor_run(const char *uri, const char *name, unsigned *harm, struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect(uri, err);
    g_autoptr(virDomain) domain = NULL;
    g_autoptr(xmlDoc) doc = NULL;
    g_autoptr(json_object) probe = NULL;

    if (connection && (!virt_require_local(connection, err) ||
                       (name && (!(domain = virt_lookup(connection, name, err)) ||
                                 !(doc = describe_machine(domain, err)))))) {
        return NULL;
    }
    if (doc && definition_has_halite(doc) && virt_is_active(domain) &&
        !(probe = monitor_call(domain, "halite-probe", NULL, -1, err))) {
        return NULL;
    }
    json_object *result = json_object_new_object();
    struct doctor d = { json_add_array(result, "checks"), FINE, connection, domain, doc, probe };

    examine(&d, err);
    json_add_flag(result, "lazy-save", !(d.harm & SAVES));
    json_add_flag(result, "lazy-restore", !(d.harm & RESTORES));
    json_add_flag(result, "can-checkpoint", !(d.harm & CHECKPOINTS_FAIL));
    *harm = d.harm;
    return result;
}
