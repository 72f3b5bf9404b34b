/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * halite checkpoint: a lazy save of a domain that keeps running, with its disks frozen in the same
 * pause, written as a libvirt save file.
 *
 * Everything slow comes before the pause or after it. In the pause, memory is captured first,
 * because that is the step that can be refused and is undone for nothing. A failure after the disks
 * are frozen merges the guest's overlays back into them.
 */
#include <errno.h>
#include <string.h>

#include "halite/base/output.h"
#include "halite/cli/commands.h"
#include "halite/cli/domain/cookie.h"
#include "halite/cli/domain/destination.h"
#include "halite/cli/domain/interrupt.h"
#include "halite/cli/domain/monitor.h"
#include "halite/cli/domain/options.h"
#include "halite/cli/domain/relay.h"
#include "halite/convert/libvirt-file.h"

/* The first libvirt with the sparse format, which later ones need for a lazy restore. */
#define LIBVIRT_WITH_SPARSE 11002000UL

struct checkpoint {
    const struct domain_request *request;
    virDomain *domain;
    char *path;
    xmlDoc *live;
    GPtrArray *disks;
    struct halite_libvirt_header header;
    struct halite_output *output;
    struct relay *relay;
    char fd_name[32];
    int64_t pause_us;

    /* What a failure has to undo. */
    bool fd_passed, saving, freezing;
};

static void checkpoint_clear(struct checkpoint *c)
{
    relay_free(c->relay);
    halite_output_free(c->output);
    g_free(c->header.xml);
    g_free(c->header.cookie);
    g_clear_pointer(&c->disks, g_ptr_array_unref);
    xmlFreeDoc(c->live);
    g_free(c->path);
    g_clear_pointer(&c->domain, virDomainFree);
}

/* halite-save would finish a lazy restore itself, but in the pause. An empty trace does it now. */
static bool settle(virDomain *domain, struct halite_error *err)
{
    g_autoptr(json_object) info = monitor_call(domain, "query-halite", NULL, -1, err);

    if (!info) {
        return false;
    }
    if (json_is(json_object_object_get(info, "save"), "status", "active")) {
        return halite_fail(err, HALITE_INVALID,
                           "a save or trace is under way; wait for it ('halite status')");
    }
    if (!json_is(json_object_object_get(info, "restore"), "status", "active")) {
        return true;
    }
    g_autoptr(json_object) figures = monitor_trace(domain, 0, err);

    return figures;
}

static char *overlay_directory(const struct checkpoint *c, const struct disk *disk)
{
    if (c->request->overlay_dir) {
        return g_canonicalize_filename(c->request->overlay_dir, NULL);
    }
    return g_path_get_dirname(disk->is_block ? c->path : disk->path);
}

/* Also writes the XML of the file, which names the restore overlays. */
static bool make_overlays(struct checkpoint *c, struct halite_error *err)
{
    g_autoptr(xmlDoc) saved = xml_of_domain(c->domain, VIR_DOMAIN_XML_MIGRATABLE, err);

    if (!saved || !(c->live = xml_of_domain(c->domain, 0, err)) ||
        !(c->disks = disks_of_domain(c->domain, c->live, err))) {
        return false;
    }
    for (guint i = 0; i < c->disks->len; i++) {
        struct disk *disk = c->disks->pdata[i];
        g_autofree char *directory = overlay_directory(c, disk);
        xmlNode *element = disk_element(saved, disk->target);

        if (!element) {
            return halite_fail(err, HALITE_IO, "the domain's disks are changing; try again");
        }
        if (!(disk->live_overlay = disk_new_overlay(disk, directory, err)) ||
            !(disk->restore_overlay = disk_new_overlay(disk, directory, err))) {
            return false;
        }
        disk_element_cover(element, disk, disk->restore_overlay);
    }
    c->header.xml = xml_format(saved);
    return true;
}

/* Leaves room for the header, which is written last because it stamps the frozen disks. */
static bool open_output(struct checkpoint *c, struct halite_error *err)
{
    unsigned long version = 0;

    virConnectGetLibVersion(virDomainGetConnect(c->domain), &version);
    c->header.format = version >= LIBVIRT_WITH_SPARSE ? HALITE_LIBVIRT_SPARSE : HALITE_LIBVIRT_RAW;
    c->header.cookie = cookie_format(c->live, c->disks);
    uint64_t offset = halite_libvirt_payload_offset(&c->header);

    c->header.data_bytes = offset - HALITE_LIBVIRT_FIXED_BYTES;
    if (!(c->output = halite_output_open(c->path, err))) {
        if (err->os_errno == EACCES) {
            g_strlcat(err->message, "; use sudo, or another directory", sizeof(err->message));
        }
        return false;
    }
    return lseek(halite_output_fd(c->output), (off_t)offset, SEEK_SET) >= 0 ||
           halite_fail_errno(err, errno, "cannot seek in %s", c->path);
}

static bool pass_pipe(struct checkpoint *c, struct halite_error *err)
{
    AUTO_CLOSE int fd = -1;

    g_snprintf(c->fd_name, sizeof(c->fd_name), "halite-%08x", g_random_int());
    c->relay = relay_start(halite_output_fd(c->output), &fd, err);
    c->fd_passed =
        c->relay && monitor_run(c->domain, "getfd",
                                json_pair("fdname", json_object_new_string(c->fd_name)), fd, err);
    return c->fd_passed;
}

static bool prepare(struct checkpoint *c, struct halite_error *err)
{
    const struct domain_request *request = c->request;

    if (!(c->domain = virt_open_domain(request->uri, request->operands[0], err)) ||
        !monitor_require_halite(c->domain, err) ||
        !(c->path = destination_check(c->domain, request->operands[1], request->force, err)) ||
        !settle(c->domain, err) || !make_overlays(c, err) || !open_output(c, err) ||
        !pass_pipe(c, err)) {
        return false;
    }
    disks_flush(c->disks);
    return interrupt_check(err);
}

/* Tells apart any two sets of devices, or of disk images. */
static char *hardware_of(xmlDoc *live)
{
    g_autoptr(GPtrArray) nodes = xml_find_all(
        live, "/domain/devices/*/alias/@name | //disk/source/@index | /domain/vcpu/@current");
    GString *text = g_string_new(NULL);

    for (guint i = 0; i < nodes->len; i++) {
        g_autofree char *value = xml_text(nodes->pdata[i], ".");

        g_string_append_printf(text, "%s\n", value);
    }
    return g_string_free(text, false);
}

static bool check_same_hardware(const struct checkpoint *c, struct halite_error *err)
{
    g_autoptr(xmlDoc) now = xml_of_domain(c->domain, 0, err);

    if (!now) {
        return false;
    }
    g_autofree char *before = hardware_of(c->live), *after = hardware_of(now);

    return strcmp(before, after) == 0 ||
           halite_fail(err, HALITE_IO, "the domain's devices changed meanwhile; try again");
}

static bool capture_memory(struct checkpoint *c, struct halite_error *err)
{
    g_autofree char *uri = g_strconcat("fd:", c->fd_name, NULL);
    json_object *arguments = json_pair("uri", json_object_new_string(uri));
    uint32_t trace_ms = c->header.was_running ? c->request->trace_ms : 0;

    json_object_object_add(arguments, "trace-ms", json_object_new_int64(trace_ms));
    if (!(c->saving = monitor_run(c->domain, "halite-save", arguments, -1, err))) {
        return false;
    }
    g_autoptr(json_object) save = monitor_query_save(c->domain, err);

    if (!save || json_is(save, "mode", "lazy")) {
        return save;
    }
    say_note("the guest stays paused for the whole save: %s", json_text(save, "reason"));
    g_autoptr(json_object) figures = monitor_await_save(c->domain, err);

    return figures;
}

static bool capture(struct checkpoint *c, struct halite_error *err)
{
    if (!check_same_hardware(c, err) || !capture_memory(c, err)) {
        return false;
    }
    c->freezing = true;
    return disks_freeze(c->domain, c->live, c->disks, err) &&
           (virt_state(c->domain) == VIR_DOMAIN_PAUSED ||
            halite_fail(err, HALITE_IO, "something resumed the domain in the pause; try again"));
}

static bool capture_in_pause(struct checkpoint *c, struct halite_error *err)
{
    int state = virt_state(c->domain);

    if (state == VIR_DOMAIN_PAUSED) {
        return capture(c, err);
    }
    if (state != VIR_DOMAIN_RUNNING) {
        return halite_fail(err, HALITE_INVALID,
                           "the domain is neither running nor paused; see 'virsh domstate'");
    }
    c->header.was_running = true;
    int64_t start_us = g_get_monotonic_time();

    if (virDomainSuspend(c->domain) < 0) {
        return virt_fail(err, "cannot pause the domain");
    }
    bool captured = capture(c, err);

    if (!captured && c->saving) {
        /* A save that is not lazy holds the guest until it is over. */
        monitor_cancel_save(c->domain);
    }
    if (virDomainResume(c->domain) < 0 && virt_state(c->domain) != VIR_DOMAIN_RUNNING) {
        say_note("cannot resume the domain; try 'virsh resume'");
    }
    c->pause_us = g_get_monotonic_time() - start_us;
    return captured;
}

/* libvirt moves the definition to the overlay too, but not where it names a pool's volume. */
static bool update_definition(const struct checkpoint *c, struct halite_error *err)
{
    if (virDomainIsPersistent(c->domain) != 1) {
        return true;
    }
    virConnect *connection = virDomainGetConnect(c->domain);
    g_autoptr(xmlDoc) doc = xml_of_domain(c->domain, VIR_DOMAIN_XML_INACTIVE, err);
    bool changed = false;

    for (guint i = 0; doc && i < c->disks->len; i++) {
        const struct disk *disk = c->disks->pdata[i];
        xmlNode *element = disk_element(doc, disk->target);
        g_autofree char *path = element ? disk_element_path(connection, element) : NULL;

        if (g_strcmp0(path, disk->path) == 0) {
            disk_element_cover(element, disk, disk->live_overlay);
            changed = true;
        }
    }
    return doc && (!changed || xml_define(connection, doc, err));
}

static bool finish_file(struct checkpoint *c, struct halite_error *err)
{
    int fd = halite_output_fd(c->output);

    g_free(c->header.cookie);
    c->header.cookie = cookie_format(c->live, c->disks);
    if (lseek(fd, 0, SEEK_SET) < 0) {
        return halite_fail_errno(err, errno, "cannot seek in %s", c->path);
    }
    return halite_libvirt_header_write(fd, &c->header, err) && halite_output_commit(c->output, err);
}

static json_object *take(struct checkpoint *c, struct halite_error *err)
{
    g_autoptr(json_object) figures = capture_in_pause(c, err) && update_definition(c, err)
                                         ? monitor_await_save(c->domain, err)
                                         : NULL;

    if (!figures && c->saving) {
        monitor_cancel_save(c->domain);
    }
    /* If writing failed, that is the cause; QEMU saw only a broken pipe. */
    if (!relay_finish(c->relay, err)) {
        halite_error_prefix(err, "%s", c->path);
        return NULL;
    }
    return figures && finish_file(c, err) ? g_steal_pointer(&figures) : NULL;
}

static void undo(struct checkpoint *c)
{
    struct halite_error ignored;

    if (c->fd_passed && !c->saving) {
        monitor_run(c->domain, "closefd", json_pair("fdname", json_object_new_string(c->fd_name)),
                    -1, &ignored);
    }
    /* First, because a full file system may be the trouble, and merging needs room. */
    g_clear_pointer(&c->relay, relay_free);
    g_clear_pointer(&c->output, halite_output_free);
    if (c->freezing) {
        disks_thaw(c->domain, c->disks);
    }
}

static void report(const struct checkpoint *c, json_object *figures)
{
    g_autoptr(json_object) result = json_object_new_object();
    json_object *list = json_object_new_array();
    bool json = c->request->json;

    json_add_text(result, "file", c->path);
    if (!json) {
        say("Checkpointed '%s' to %s: %.1f MiB, %.1f MiB of memory in access order.",
            virDomainGetName(c->domain), c->path, json_mib(figures, "image-bytes"),
            json_mib(figures, "traced-bytes"));
    }
    if (!json && c->header.was_running) {
        say("The guest was paused for %.0f ms.", (double)c->pause_us / 1000);
    }
    for (guint i = 0; i < c->disks->len; i++) {
        const struct disk *disk = c->disks->pdata[i];
        json_object *entry = json_pair("target", json_object_new_string(disk->target));

        json_object_object_add(entry, "frozen", json_object_new_string(disk->path));
        json_object_object_add(entry, "overlay", json_object_new_string(disk->live_overlay));
        json_object_array_add(list, entry);
        if (!json) {
            say("%s: %s is frozen; the guest now writes to %s.", disk->target, disk->path,
                disk->live_overlay);
        }
    }
    json_object_object_add(result, "pause-us", json_object_new_int64(c->pause_us));
    json_object_object_add(result, "disks", list);
    json_object_object_add(result, "save", json_object_get(figures));
    if (json) {
        json_print(result);
    }
}

static bool checkpoint(const struct domain_request *request, struct halite_error *err)
{
    __attribute__((cleanup(checkpoint_clear))) struct checkpoint c = { .request = request };
    g_autoptr(json_object) figures = prepare(&c, err) ? take(&c, err) : NULL;

    if (!figures) {
        undo(&c);
        return false;
    }
    report(&c, figures);
    disks_keep_overlays(c.disks);
    return true;
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = { OPTION_FORCE | OPTION_JSON | OPTION_TRACE_MS |
                                                     OPTION_OVERLAY_DIR,
                                                 "DOMAIN and FILE",
                                                 2,
                                                 2,
                                                 .guarded = true,
                                                 .run = checkpoint };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command checkpoint_command = {
    .name = "checkpoint",
    .summary = "save a domain's memory and disks while it runs on",
    .help = "Usage: halite checkpoint [OPTIONS] DOMAIN FILE\n\n"
            "Captures memory and disks in one short pause, and writes FILE while the guest runs.\n"
            "Each writable disk is frozen, and the guest goes on in a new qcow2 overlay.\n"
            "'halite restore FILE' returns to that instant, any number of times.\n\n"
            "  --trace-ms N           how long the guest's accesses decide the order of the\n"
            "                         image (default: 2000)\n"
            "  --overlay-dir DIR      where overlays go (default: beside each disk)\n"
            "  --force                replace FILE\n"
            "  --json                 print JSON, the stable form for scripts\n" HELP_CONNECT
            "\nExample:\n"
            "  halite checkpoint db before-upgrade.sav\n",
    .run = run,
};
