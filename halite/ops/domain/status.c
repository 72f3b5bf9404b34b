/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/domain/status.h"

#include <errno.h>
#include <string.h>

#include "halite/catalogue/catalogue.h"
#include "halite/catalogue/last-push.h"
#include "halite/disk/stub.h"
#include "halite/ops/history/dependents.h"
#include "halite/ops/park/request.h"
#include "halite/ops/schedule/manage.h"
#include "halite/ops/transfer/disk-job.h"
#include "halite/virt/definition.h"
#include "halite/virt/disk-element.h"
#include "halite/virt/domain-log.h"
#include "halite/virt/footprint.h"
#include "halite/virt/inventory.h"
#include "halite/virt/monitor.h"
#include "halite/virt/restore-socket.h"

struct report {
    virConnect *connection;
    json_object *running, *parked, *stopped; /* Lists. */
    bool waits;
};

static void add_clone(json_object *entry, virDomain *domain)
{
    struct halite_error ignored; /* It has just stopped. */
    g_autoptr(xmlDoc) live = xml_of_domain(domain, 0, &ignored);
    g_autofree char *label = dependents_find_template(virDomainGetConnect(domain), live);
    struct footprint footprint;

    if (!label) {
        return;
    }
    json_add_text(entry, "template", label);
    if (footprint_of(domain, &footprint, &ignored)) {
        json_object *memory = json_add_object(entry, "memory");

        json_add_flag(memory, "shared", footprint.is_shared);
        json_add_number(memory, "shared-bytes", footprint.shared_bytes);
        json_add_number(memory, "private-bytes", footprint.private_bytes);
    }
}

static void add_parking(json_object *entry, virDomain *domain)
{
    json_object *parking = park_describe(domain);

    if (parking) {
        json_object_object_add(entry, "parking", parking);
    }
    if (json_count(parking, "after_seconds")) {
        park_adopt(domain);
    }
}

static bool add_if_parked(const struct report *report, virDomain *domain)
{
    g_autoptr(json_object) entry = json_object_new_object();

    json_add_text(entry, "name", virDomainGetName(domain));
    json_add_text(entry, "uuid", virt_uuid(domain).text);
    add_parking(entry, domain);
    return json_flag(json_object_object_get(entry, "parking"), "parked") &&
           json_object_array_add(report->parked, g_steal_pointer(&entry)) == 0;
}

static bool add_domain(const struct report *report, virDomain *domain, struct halite_error *err)
{
    /* What makes the wait fail is in the report. */
    if (report->waits) {
        monitor_await_idle(domain, err);
    }
    json_object *entry = restore_socket_query_if_waiting(domain);

    if (!entry && !(entry = monitor_call(domain, "query-halite", NULL, -1, err))) {
        return halite_fail_prefix(err, "%s", virDomainGetName(domain));
    }
    json_add_text(entry, "name", virDomainGetName(domain));
    json_add_text(entry, "uuid", virt_uuid(domain).text);
    add_clone(entry, domain);
    add_parking(entry, domain);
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
    bool crashed =
        domain && virt_state_is(domain, VIR_DOMAIN_SHUTOFF, VIR_DOMAIN_SHUTOFF_CRASHED) == 1;
    g_autoptr(json_object) parking = domain ? park_describe(domain) : NULL;
    g_autofree char *cause = *json_text(parking, "lost")
                                 ? g_strdup(json_text(parking, "lost"))
                                 : domain_log_cause(report->connection, name);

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
    g_autoptr(GPtrArray) domains = virt_list_domains(report->connection, err);

    FOR_EACH (virDomain, domain, domains) {
        g_autoptr(xmlDoc) live = virt_is_active(domain) ? xml_of_domain(domain, 0, err) : NULL;

        if (live && (!definition_has_halite(live) || add_domain(report, domain, err))) {
            continue;
        }
        /* One in trouble must not hide the rest. */
        if (!virt_is_active(domain)) {
            if (!add_if_parked(report, domain)) {
                add_if_stopped(report, domain, virDomainGetName(domain));
            }
        } else if (live) {
            progress_note("%s", err->message);
        }
    }
    json_object_array_sort(report->running, compare_names);
    json_object_array_sort(report->parked, compare_names);
    json_object_array_sort(report->stopped, compare_names);
    return domains;
}

static bool add_named(const struct report *report, const char *name, struct halite_error *err)
{
    g_autoptr(virDomain) domain = virt_lookup(report->connection, name, err);

    if (domain && monitor_require_halite(domain, err) && add_domain(report, domain, err)) {
        return true;
    }
    return (!domain || !virt_is_active(domain)) &&
           ((domain && add_if_parked(report, domain)) ||
            add_if_stopped(report, domain, domain ? virDomainGetName(domain) : name));
}

/* Those that are being fetched: all of the host's, or those that the named domains lie on. */
static void add_disks(json_object *status, virConnect *connection, char **names)
{
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));
    g_autoptr(GHashTable) stubs = *names ? string_set_new() : NULL;
    json_object *list = json_add_array(status, "disks");

    for (; *names; names++) {
        g_autoptr(virDomain) domain = virt_lookup(connection, *names, IGNORE_ERROR);
        g_autoptr(xmlDoc) doc = domain ? xml_of_domain(domain, 0, IGNORE_ERROR) : NULL;

        XML_FOR_EACH (element, doc, WRITABLE_DISKS) {
            g_autoptr(GPtrArray) chain = disk_element_chain(connection, element);

            g_hash_table_add(stubs, g_strdup(halite_chain_find_stub(chain) ?: ""));
        }
    }
    if (virt_is_local(connection)) {
        disk_jobs_describe(root, stubs, list);
    }
    if (!json_length(list)) {
        json_object_object_del(status, "disks");
    }
}

json_object *status_query(const char *uri, char **names, bool waits, struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect(uri, err);
    g_autoptr(json_object) status = json_object_new_object();
    struct report report = { connection, json_add_array(status, "domains"),
                             json_add_array(status, "parked"), json_add_array(status, "stopped"),
                             waits };

    if (!connection || (!*names && !add_all(&report, err))) {
        return NULL;
    }
    json_object *schedules = json_add_array(status, "schedules");

    if (!*names) {
        schedule_report(connection, NULL, schedules);
    }
    for (char **name = names; *name; name++) {
        bool has_schedule = schedule_report(connection, *name, schedules);

        /* Then there is something to show of a domain that is shut off too. */
        if (!add_named(&report, *name, err) && !(has_schedule && err->code == HALITE_INVALID)) {
            return NULL;
        }
    }
    add_disks(status, connection, names);
    if (!json_length(schedules)) {
        json_object_object_del(status, "schedules");
    }
    if (!json_length(report.parked)) {
        json_object_object_del(status, "parked");
    }
    if (!json_length(report.stopped)) {
        json_object_object_del(status, "stopped");
    }
    return g_steal_pointer(&status);
}

static void add_age(json_object *entry, const char *key, uint64_t then_us)
{
    json_add_number(entry, key, MAX(g_get_real_time() - (int64_t)then_us, 0) / G_USEC_PER_SEC);
}

static void add_history(json_object *list, const char *root, virDomain *domain)
{
    AUTO(halite_catalogue) *catalogue =
        halite_catalogue_open(root, virt_uuid(domain).text, HALITE_PEEK, IGNORE_ERROR);
    AUTO(last_push) *push = catalogue ? last_push_read(catalogue) : NULL;
    json_object *entry = json_append_object(list);

    json_add_text(entry, "name", virDomainGetName(domain));
    FOR_EACH (const struct halite_checkpoint, checkpoint,
              catalogue ? catalogue->checkpoints : NULL) {
        if (!checkpoint->is_deleted) {
            add_age(entry, "checkpoint_age_seconds", checkpoint->created_us);
        }
    }
    if (push) {
        add_age(entry, "push_age_seconds", push->pushed_us);
    }
}

bool status_add_histories(json_object *status, const char *uri, char **names,
                          struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect_local(uri, err);
    g_autoptr(GPtrArray) domains = connection ? virt_list_domains(connection, err) : NULL;
    g_autofree char *root = domains ? halite_catalogue_root(virt_is_session(connection)) : NULL;
    json_object *list = json_add_array(status, "histories");

    FOR_EACH (virDomain, domain, domains) {
        if (!*names || g_strv_contains((const char *const *)names, virDomainGetName(domain)) ||
            g_strv_contains((const char *const *)names, virt_uuid(domain).text)) {
            add_history(list, root, domain);
        }
    }
    return domains;
}

static bool fail_over(json_object *entry, const char *what, const char *why,
                      struct halite_error *err)
{
    return halite_fail(err, HALITE_CORRUPT, "the restore of '%s' %s: %s", json_text(entry, "name"),
                       what, why);
}

bool status_check(json_object *status, struct halite_error *err)
{
    JSON_FOR_EACH (entry, status, "domains") {
        json_object *restore = json_object_object_get(entry, "restore");

        if (json_is(restore, "status", "failed") || json_count(restore, "lost-blocks")) {
            return fail_over(entry, "has failed", json_text(restore, "cause"), err);
        }
        if (*json_text(restore, "waiting")) {
            return fail_over(entry, "keeps the guest waiting", json_text(restore, "waiting"), err);
        }
    }
    JSON_FOR_EACH (entry, status, "parked") {
        const char *error = json_text(json_object_object_get(entry, "parking"), "error");

        if (*error) {
            return halite_fail(err, HALITE_IO, "'%s' is parked: %s", json_text(entry, "name"),
                               error);
        }
    }
    JSON_FOR_EACH (disk, status, "disks") {
        if (*json_text(disk, "cause")) {
            return halite_fail(err, HALITE_IO,
                               "disk %s of %s cannot be fetched for now; it is tried again, and "
                               "'halite pull URL' gives it other credentials or another copy",
                               json_text(disk, "target"), json_text(disk, "checkpoint"));
        }
    }
    json_object *stopped = json_item(json_object_object_get(status, "stopped"), 0);

    return stopped ? fail_over(stopped, "has failed", json_text(stopped, "cause"), err)
                   : schedule_check(status, err);
}
