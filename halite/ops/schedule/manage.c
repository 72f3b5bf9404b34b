/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/schedule/manage.h"

#include <errno.h>

#include "halite/catalogue/catalogue.h"
#include "halite/job/service-socket.h"
#include "halite/ops/schedule/last-run.h"
#include "halite/ops/transfer/location.h"
#include "halite/remote/storage/remote.h"
#include "halite/text/times.h"
#include "halite/virt/agent.h"
#include "halite/virt/definition.h"
#include "halite/virt/disks.h"

#define SECRET_VARIABLE "^AWS_\\w*(KEY|KEY_ID|TOKEN)="
#define PROXY_WITH_PASSWORD "^((?i)[a-z]+_proxy=(?:\\w+://)?).*@"
#define PATH_VARIABLE "^AWS_\\w*(FILE|BUNDLE)=[^/~]"

enum {
    OVERDUE_S = 15 * 60,
    STALE_MARGIN_S = 6 * 60 * 60
};

static bool matches(const char *pattern, const char *text)
{
    return g_regex_match_simple(pattern, text, G_REGEX_RAW, 0);
}

static char *strip_password(const char *variable)
{
    g_autoptr(GRegex) regex = g_regex_new(PROXY_WITH_PASSWORD, G_REGEX_RAW, 0, NULL);

    return g_regex_replace(regex, variable, -1, 0, "\\1", 0, NULL);
}

static GStrv collect_variables(const char *url)
{
    g_autoptr(GStrvBuilder) builder = g_strv_builder_new();
    g_auto(GStrv) all = g_get_environ();

    for (char **variable = all; url && *variable; variable++) {
        if (!halite_remote_needs_variable(url, *variable) || matches(SECRET_VARIABLE, *variable)) {
            continue;
        }
        bool is_relative = matches(PATH_VARIABLE, *variable);
        g_autofree char *stripped = strip_password(*variable);
        g_auto(GStrv) parts = g_strsplit(stripped, "=", 2);
        g_autofree char *path = is_relative ? g_canonicalize_filename(parts[1], NULL) : NULL;
        g_autofree char *kept = g_strconcat(parts[0], "=", path ?: parts[1], NULL);

        if (!g_str_equal(stripped, *variable)) {
            progress_note(
                "a schedule does not store the user and password in %s; set that variable "
                "for its runs too, as with 'systemctl edit halite-checkpoint@.service'",
                parts[0]);
        }
        g_strv_builder_add(builder, kept);
    }
    return g_strv_builder_end(builder);
}

void schedule_use_variables(const struct schedule *schedule)
{
    g_auto(GStrv) all = g_get_environ();

    for (char **variable = all; schedule->url && *variable; variable++) {
        g_autofree char *stripped = strip_password(*variable);

        /* One that only adds a password to the stored one is not overwritten below. */
        if (halite_remote_needs_variable(schedule->url, *variable) &&
            !(schedule->variables && g_strv_contains(schedule->variables, stripped))) {
            *strchr(*variable, '=') = '\0';
            g_unsetenv(*variable);
        }
    }
    for (const char *const *variable = schedule->variables; variable && *variable; variable++) {
        g_auto(GStrv) parts = g_strsplit(*variable, "=", 2);

        if (parts[0] && parts[1]) {
            g_setenv(parts[0], parts[1], false);
        }
    }
}

/* Returns its URL as it is from any directory. */
static char *try_remote(struct schedule *schedule, struct halite_error *err)
{
    bool had_keys = halite_is_url(schedule->url) && g_getenv("AWS_ACCESS_KEY_ID");

    schedule_use_variables(schedule);
    AUTO(location) *location = location_open(schedule->url, schedule->key_file, true, err);
    g_autoptr(GPtrArray) names = location ? location_list(location, err) : NULL;

    if (names && halite_key_check(location->plain, location->key, true, err)) {
        schedule->had_checkpoints = names->len;
        return g_strdup(location->plain->url);
    }
    if (had_keys && !location && err->code == HALITE_INVALID) {
        halite_error_prefix(err, "a schedule does not store AWS_ACCESS_KEY_ID and its secret, but "
                                 "reads the profile at each run");
    }
    return NULL;
}

/* What would fail every run is better said now than at night. */
static bool check_domain(virDomain *domain, const struct schedule *schedule,
                         struct halite_error *err)
{
    g_autoptr(xmlDoc) doc = xml_of_domain(domain, 0, err);
    g_autoptr(xmlDoc) next = doc ? xml_of_domain(domain, VIR_DOMAIN_XML_INACTIVE, err) : NULL;
    const char *name = virDomainGetName(domain);

    if (!next) {
        return false;
    }
    if (!definition_has_halite(doc) && !definition_has_halite(next)) {
        return halite_fail(err, HALITE_INVALID, "'%s' does not use Halite; run 'halite enable'",
                           name);
    }
    if (!definition_has_halite(doc)) {
        progress_note("runs will fail until '%s' has been shut down and started again, since it "
                      "was started without Halite",
                      name);
    }
    if (schedule->disks_only && !schedule->no_quiesce && !agent_has_channel(next)) {
        return halite_fail(err, HALITE_INVALID,
                           "'%s' has no channel for qemu-guest-agent, which quiesces its disks; "
                           "add one, or use --no-quiesce",
                           name);
    }
    for (const char *const *target = schedule->skip_disks; target && *target; target++) {
        if (!disk_element(doc, *target)) {
            return halite_fail(err, HALITE_INVALID, "'%s' has no disk '%s'; see 'virsh domblklist'",
                               name, *target);
        }
    }
    g_autoptr(GPtrArray) disks = disks_of_domain(domain, doc, schedule->skip_disks, err);

    return disks;
}

static void add_time(json_object *object, const char *key, uint64_t time_us)
{
    g_autofree char *text = time_us ? format_utc_time(time_us) : NULL;

    json_add_text(object, key, text);
}

static const char *find_error(const struct schedule *schedule, const struct last_run *run,
                              int64_t due_s)
{
    int64_t now_s = g_get_real_time() / G_USEC_PER_SEC;
    int64_t good_s = (int64_t)(MAX(run->succeeded_us, schedule->set_us) / G_USEC_PER_SEC);

    if (run->outcome == RUN_FAILED || run->outcome == RUN_INTERRUPTED) {
        return run->message;
    }
    if (due_s + OVERDUE_S < now_s) {
        return "a run is overdue; see 'journalctl -u halite-serve'";
    }
    if (now_s - good_s <= 2 * (int64_t)schedule->calendar.every_s + STALE_MARGIN_S) {
        return NULL;
    }
    return run->outcome == RUN_POSTPONED
               ? "no run has succeeded for over two periods, since the guest is saved; start it"
               : "no run has succeeded for over two periods; if one is under way, it may hang";
}

static void add_runs(json_object *entry, const char *root, const char *uuid,
                     const struct schedule *schedule)
{
    struct last_run run = last_run_read(root, uuid, schedule);
    int64_t due_s = last_run_due_s(&run, &schedule->calendar);

    add_time(entry, "next_run", due_s * G_USEC_PER_SEC);
    add_time(entry, "last_success", run.succeeded_us);
    add_time(entry, "last_push", run.pushed_us);
    json_add_null(entry, "last_run");
    if (run.outcome) {
        json_object *last = json_add_object(entry, "last_run");

        json_add_text(last, "outcome", run_outcome_names[run.outcome]);
        add_time(last, "started", run.started_us);
        add_time(last, "ended", run.ended_us);
        json_add_text(last, "message", *run.message ? run.message : NULL);
    }
    json_add_text(entry, "error", find_error(schedule, &run, due_s));
}

static void describe(json_object *array, virConnect *connection, const char *root, const char *uuid)
{
    struct halite_error err;
    AUTO(schedule) *schedule = schedule_read(root, uuid, &err);
    g_autoptr(virDomain) domain = virt_find(connection, uuid, NULL);
    json_object *entry = json_append_object(array);

    json_add_text(entry, "name",
                  domain     ? virDomainGetName(domain)
                  : schedule ? schedule->domain
                             : uuid);
    json_add_text(entry, "uuid", uuid);
    if (schedule) {
        schedule_describe(schedule, entry);
        add_runs(entry, root, uuid, schedule);
    } else {
        halite_error_advise(&err, "set the schedule again, with --force");
        json_add_text(entry, "error", err.message);
    }
}

/* `known` is libvirt's domain of that name, or NULL. */
static bool is_named(const char *root, const char *uuid, const char *name, virDomain *known)
{
    if (known) {
        return g_str_equal(virt_uuid(known).text, uuid);
    }
    AUTO(schedule) *schedule = schedule_read(root, uuid, IGNORE_ERROR);

    return g_ascii_strcasecmp(uuid, name) == 0 || (schedule && g_str_equal(schedule->domain, name));
}

static bool describe_all(json_object *array, virConnect *connection, const char *name,
                         struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));
    g_autoptr(GPtrArray) uuids = schedule_list(root, err);
    g_autoptr(virDomain) known =
        name && uuids && uuids->len ? virt_lookup(connection, name, IGNORE_ERROR) : NULL;

    FOR_EACH (const char, uuid, uuids) {
        if (!name || is_named(root, uuid, name, known)) {
            describe(array, connection, root, uuid);
        }
    }
    return uuids;
}

bool schedule_report(virConnect *connection, const char *domain, json_object *array)
{
    size_t count = json_length(array);

    return virt_is_local(connection) && describe_all(array, connection, domain, IGNORE_ERROR) &&
           json_length(array) > count;
}

bool schedule_check(json_object *result, struct halite_error *err)
{
    JSON_FOR_EACH (entry, result, "schedules") {
        if (*json_text(entry, "error")) {
            return halite_fail(err, HALITE_IO, "the schedule of '%s' has failed: %s",
                               json_text(entry, "name"), json_text(entry, "error"));
        }
    }
    return true;
}

static json_object *show(virConnect *connection, const char *domain, struct halite_error *err)
{
    g_autoptr(json_object) result = json_object_new_object();
    json_object *array = json_add_array(result, "schedules");

    if (!describe_all(array, connection, domain, err)) {
        return NULL;
    }
    if (domain && !json_length(array)) {
        return halite_fail_null(err, HALITE_INVALID,
                                "'%s' has no schedule; 'halite schedule' lists all, and --every or "
                                "--at sets one",
                                domain);
    }
    return g_steal_pointer(&result);
}

json_object *schedule_show(const char *uri, const char *domain, struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect_local(uri, err);

    return connection ? show(connection, domain, err) : NULL;
}

json_object *schedule_remove(const char *uri, const char *domain, struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect_local(uri, err);
    g_autoptr(json_object) result = connection ? show(connection, domain, err) : NULL;

    if (!result) {
        return NULL;
    }
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));
    g_autofree char *directory = schedule_directory(root);

    if (json_length(json_object_object_get(result, "schedules")) > 1) {
        return halite_fail_null(err, HALITE_INVALID,
                                "several domains have been called '%s'; name one by its UUID, "
                                "which 'halite schedule --json' shows",
                                domain);
    }
    const char *uuid = json_text(json_item(json_object_object_get(result, "schedules"), 0), "uuid");
    g_autofree char *path = schedule_path(root, uuid, SCHEDULE_SUFFIX);

    if (unlink(path) < 0) {
        return halite_fail_errno_null(err, errno, "cannot remove %s", path);
    }
    last_run_remove(root, uuid);
    service_call(root, true, IGNORE_ERROR);
    return halite_layer_sync(directory, err) ? g_steal_pointer(&result) : NULL;
}

json_object *schedule_set(const struct schedule *wanted, bool replaces, struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect_local(wanted->uri, err);
    g_autoptr(virDomain) domain = connection ? virt_lookup(connection, wanted->domain, err) : NULL;

    if (!domain) {
        return NULL;
    }
    struct virt_uuid uuid = virt_uuid(domain);
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));
    g_autofree char *own_root = halite_catalogue_own_root();
    g_autofree char *path = schedule_path(root, uuid.text, SCHEDULE_SUFFIX);
    g_autofree char *uri = virConnectGetURI(connection), *url = NULL;
    g_autofree char *key_file =
        wanted->key_file ? g_canonicalize_filename(wanted->key_file, NULL) : NULL;
    g_auto(GStrv) variables = collect_variables(wanted->url);
    struct schedule schedule = *wanted;

    /* A user's service looks only there. */
    if (!g_str_equal(root, own_root)) {
        return halite_fail_null(err, HALITE_INVALID, "cannot write to %s; use sudo", root);
    }
    if (!replaces && access(path, F_OK) == 0) {
        return halite_fail_null(err, HALITE_INVALID,
                                "'%s' has a schedule already, which 'halite schedule' shows; "
                                "--force replaces all of its settings",
                                wanted->domain);
    }
    if (key_file && !g_file_test(key_file, G_FILE_TEST_IS_REGULAR)) {
        return halite_fail_null(err, HALITE_INVALID,
                                "%s is not a file, and each run has to read the key", key_file);
    }
    schedule.domain = virDomainGetName(domain);
    schedule.uri = uri;
    schedule.key_file = key_file;
    schedule.variables = (const char *const *)variables;
    if (!check_domain(domain, &schedule, err) ||
        (wanted->url && !(schedule.url = url = try_remote(&schedule, err)))) {
        return NULL;
    }
    if (!g_utf8_validate(url ?: "", -1, NULL) || !g_utf8_validate(key_file ?: "", -1, NULL)) {
        return halite_fail_null(err, HALITE_INVALID,
                                "the paths of a schedule's remote and key must be UTF-8");
    }
    schedule.set_us = g_get_real_time();
    if (!schedule_write(root, uuid.text, &schedule, err)) {
        return NULL;
    }
    if (!service_call(root, true, err)) {
        return halite_fail_prefix_null(err, "the schedule is stored, but may not run");
    }
    return show(connection, uuid.text, err);
}
