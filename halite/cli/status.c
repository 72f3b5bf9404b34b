/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite status: the saves and restores of running domains, and the domains that a restore stopped.
 */
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <string.h>

#include "halite/cli/commands.h"
#include "halite/cli/options.h"
#include "halite/virt/clone-metadata.h"
#include "halite/virt/definition.h"
#include "halite/virt/domain-log.h"
#include "halite/virt/footprint.h"
#include "halite/virt/idle.h"
#include "halite/virt/monitor.h"
#include "halite/virt/restore-socket.h"

static unsigned percent(uint64_t part, uint64_t whole)
{
    return whole ? (unsigned)(100.0 * (double)part / (double)whole) : 0;
}

static void print_details(json_object *part)
{
    if (json_count(part, "faults")) {
        say("    %" PRIu64 " faults, answered in %" PRIu64 " us on average, %" PRIu64
            " us at worst",
            json_count(part, "faults"), json_count(part, "fault-mean-us"),
            json_count(part, "fault-max-us"));
    }
    if (json_count(part, "lost-blocks")) {
        say("    %" PRIu64 " blocks are lost, and are being tried again",
            json_count(part, "lost-blocks"));
    }
    if (*json_text(part, "reason")) {
        say("    reason: %s", json_text(part, "reason"));
    }
    if (*json_text(part, "cause")) {
        say("    cause: %s", json_text(part, "cause"));
    }
    if (*json_text(part, "waiting")) {
        say("    the guest is waiting: %s", json_text(part, "waiting"));
    }
    if (json_count(part, "lost-blocks")) {
        say("    'halite recover' finishes the restore from another copy of the image");
    }
}

static void print_restore(json_object *restore)
{
    say("  restore: %s, %s, %u%% in %.1f s, %.1f MiB read by %s%s", json_text(restore, "status"),
        json_text(restore, "mode"),
        json_is(restore, "status", "completed")
            ? 100
            : percent(json_count(restore, "installed-blocks"), json_count(restore, "blocks")),
        (double)json_count(restore, "elapsed-ms") / 1000, json_mib(restore, "read-bytes"),
        json_is(restore, "engine", "daemon") ? "halited" : "QEMU",
        json_flag(restore, "recording") ? ", recording accesses" : "");
    if (json_count(restore, "packed-bytes")) {
        say("    %.1f MiB is still compressed in QEMU's memory", json_mib(restore, "packed-bytes"));
    }
    print_details(restore);
}

static void print_save(json_object *save)
{
    uint64_t total = json_count(save, "total-bytes");

    if (json_is(save, "kind", "trace")) {
        say("  trace: %s, %.1f MiB traced in %.1f s", json_text(save, "status"),
            json_mib(save, "traced-bytes"), (double)json_count(save, "elapsed-ms") / 1000);
        print_details(save);
        return;
    }
    say("  save: %s, %s, %u%% in %.1f s, %.1f MiB traced%s, %.1f MiB written",
        json_text(save, "status"), json_text(save, "mode"),
        percent(total - json_count(save, "remaining-bytes"), total),
        (double)json_count(save, "elapsed-ms") / 1000, json_mib(save, "traced-bytes"),
        json_flag(save, "tracing") ? " so far" : "", json_mib(save, "image-bytes"));
    print_details(save);
}

static void print_clone(json_object *entry)
{
    json_object *memory = json_object_object_get(entry, "memory");

    if (memory) {
        say("  clone of %s: %.1f MiB shared, %.1f MiB private", json_text(entry, "template"),
            json_mib(memory, "shared-bytes"), json_mib(memory, "private-bytes"));
    } else {
        say("  clone of %s", json_text(entry, "template"));
    }
}

static void print_domain(json_object *entry)
{
    json_object *save = json_object_object_get(entry, "save");
    json_object *restore = json_object_object_get(entry, "restore");
    bool saved = !json_is(save, "status", "none"), restored = !json_is(restore, "status", "none");

    say("%s%s", json_text(entry, "name"), saved || restored ? "" : ": no save or restore yet");
    if (json_object_object_get(entry, "template")) {
        print_clone(entry);
    }
    if (restored) {
        print_restore(restore);
    }
    if (saved) {
        print_save(save);
    }
}

struct report {
    virConnect *connection;
    json_object *running, *stopped; /* Lists. */
    bool waits;
};

static void add_clone(json_object *entry, virDomain *domain)
{
    struct halite_error ignored; /* It has just stopped. */
    g_autoptr(xmlDoc) live = xml_of_domain(domain, 0, &ignored);
    g_autofree char *label = live ? xml_text(live, CLONE_MARK "/@template") : NULL;

    if (label) {
        json_add_text(entry, "template", label);
        footprint_report(entry, domain);
    }
}

static bool add_domain(const struct report *report, virDomain *domain, struct halite_error *err)
{
    /* What makes the wait fail is in the report. */
    if (report->waits) {
        monitor_await_idle(domain, err);
    }
    json_object *entry = restore_socket_query_if_waiting(domain);
    char uuid[VIR_UUID_STRING_BUFLEN];

    if (!entry && !(entry = monitor_call(domain, "query-halite", NULL, -1, err))) {
        return halite_fail_prefix(err, "%s", virDomainGetName(domain));
    }
    virDomainGetUUIDString(domain, uuid);
    json_add_text(entry, "name", virDomainGetName(domain));
    json_add_text(entry, "uuid", uuid);
    add_clone(entry, domain);
    json_object_array_add(report->running, entry);
    return true;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(json_text(*(json_object *const *)a, "name"),
                  json_text(*(json_object *const *)b, "name"));
}

/* Returns whether Halite is why this domain, which libvirt may have forgotten, is not running. */
static bool add_if_stopped(const struct report *report, virDomain *domain, const char *name)
{
    int state, reason;
    bool crashed = domain && virDomainGetState(domain, &state, &reason, 0) == 0 &&
                   state == VIR_DOMAIN_SHUTOFF && reason == VIR_DOMAIN_SHUTOFF_CRASHED;
    g_autofree char *cause = domain_log_cause(report->connection, name);

    if (!cause && errno == EACCES && crashed) {
        progress_note("'%s' has crashed; use sudo to see whether its image was the cause", name);
    }
    if (cause) {
        json_object *entry = json_append_object(report->stopped);

        json_add_text(entry, "name", name);
        json_add_text(entry, "cause", cause);
    }
    return cause;
}

static bool add_all(const struct report *report, struct halite_error *err)
{
    g_autofree virDomain **domains = NULL;
    int count = virConnectListAllDomains(report->connection, &domains, 0);

    if (count < 0) {
        return virt_fail(err, "cannot list the domains");
    }
    for (int i = 0; i < count; i++) {
        g_autoptr(virDomain) domain = domains[i];
        g_autoptr(xmlDoc) live =
            virDomainIsActive(domain) == 1 ? xml_of_domain(domain, 0, err) : NULL;

        if (live && (!definition_has_halite(live) || add_domain(report, domain, err))) {
            continue;
        }
        /* One in trouble must not hide the rest. */
        if (virDomainIsActive(domain) != 1) {
            add_if_stopped(report, domain, virDomainGetName(domain));
        } else if (live) {
            progress_note("%s", err->message);
        }
    }
    json_object_array_sort(report->running, compare_names);
    json_object_array_sort(report->stopped, compare_names);
    return true;
}

static bool add_named(const struct report *report, const char *name, struct halite_error *err)
{
    g_autoptr(virDomain) domain = virt_lookup(report->connection, name, err);

    if (domain && monitor_require_halite(domain, err) && add_domain(report, domain, err)) {
        return true;
    }
    return (!domain || virDomainIsActive(domain) != 1) &&
           add_if_stopped(report, domain, domain ? virDomainGetName(domain) : name);
}

static void print_report(const struct report *report, bool json)
{
    size_t stopped_count = json_object_array_length(report->stopped);

    if (json) {
        g_autoptr(json_object) result = json_pair("domains", json_object_get(report->running));

        if (stopped_count) {
            json_object_object_add(result, "stopped", json_object_get(report->stopped));
        }
        json_print(result);
        return;
    }
    if (json_object_array_length(report->running) + stopped_count == 0) {
        say("No domain is running with Halite.");
    }
    for (size_t i = 0; i < json_object_array_length(report->running); i++) {
        print_domain(json_object_array_get_idx(report->running, i));
    }
    for (size_t i = 0; i < stopped_count; i++) {
        json_object *entry = json_object_array_get_idx(report->stopped, i);

        say("%s: shut off, because its restore failed", json_text(entry, "name"));
        print_details(entry);
    }
}

static bool fail_over(json_object *entry, const char *what, const char *why,
                      struct halite_error *err)
{
    return halite_fail(err, HALITE_CORRUPT, "the restore of '%s' %s: %s", json_text(entry, "name"),
                       what, why);
}

/* Fails for the first domain whose restore has failed or lost a block, or keeps it waiting. */
static bool check_health(const struct report *report, struct halite_error *err)
{
    json_object *stopped = json_object_array_get_idx(report->stopped, 0);

    for (size_t i = 0; i < json_object_array_length(report->running); i++) {
        json_object *entry = json_object_array_get_idx(report->running, i);
        json_object *restore = json_object_object_get(entry, "restore");

        if (json_is(restore, "status", "failed") || json_count(restore, "lost-blocks")) {
            return fail_over(entry, "has failed", json_text(restore, "cause"), err);
        }
        if (*json_text(restore, "waiting")) {
            return fail_over(entry, "keeps the guest waiting", json_text(restore, "waiting"), err);
        }
    }
    return !stopped || fail_over(stopped, "has failed", json_text(stopped, "cause"), err);
}

static bool status(const struct domain_request *request, struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect(request->uri, err);
    g_autoptr(json_object) running = json_object_new_array(), stopped = json_object_new_array();
    struct report report = { connection, running, stopped, request->wait };

    if (!connection || (!request->operands[0] && !add_all(&report, err))) {
        return false;
    }
    for (char **name = request->operands; *name; name++) {
        if (!add_named(&report, *name, err)) {
            return false;
        }
    }
    print_report(&report, request->json);
    fflush(stdout);
    return check_health(&report, err);
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = { OPTION_WAIT, "", 0, INT_MAX, .run = status };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command status_command = {
    .name = "status",
    .summary = "show the progress of saves and restores",
    .help = "Usage: halite status [OPTIONS] [DOMAIN...]\n\n"
            "Shows the latest save and restore of these domains, or of all that run with Halite:\n"
            "progress, faults, and how long faults waited. Exits 1 if a restore has failed,\n"
            "has lost a block or keeps its guest waiting, and gives the cause for a domain that\n"
            "has stopped over its image.\n\n" HELP_WAIT HELP_JSON HELP_CONNECT "\nExample:\n"
            "  watch halite status\n",
    .old_run = run,
};
