/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Nothing is deleted, at either end, unless this run has found the remote to have the newest
 * checkpoint. So however long runs have been failing, the last good one is still there.
 */
#include "halite/ops/schedule/run.h"

#include <errno.h>

#include "halite/job/interrupt.h"
#include "halite/ops/catalogue/delete.h"
#include "halite/ops/checkpoint/checkpoint.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/saved.h"
#include "halite/ops/image/verify.h"
#include "halite/ops/park/request.h"
#include "halite/ops/restore/old-state.h"
#include "halite/ops/schedule/last-run.h"
#include "halite/ops/schedule/manage.h"
#include "halite/ops/transfer/location.h"
#include "halite/ops/transfer/push-domain.h"
#include "halite/remote/storage/bandwidth.h"
#include "halite/text/times.h"

#define PATTERN SCHEDULE_PREFIX "*"

struct run {
    const struct schedule *schedule;
    const char *root, *uuid;
    struct last_run state;
    json_object *result;
    struct halite_error *failure; /* The first. Its code is HALITE_OK until then. */
    bool is_postponed;
    bool keeps_all; /* The rules would prefer a checkpoint that may be worse. */

    /* Once the domain has been found. */
    char *domain, *host;
    char *newest; /* The name of the schedule's newest checkpoint, or NULL. */
};

/* The run goes on with whatever is still worth doing. */
static bool note_failure(struct run *run, const struct halite_error *err)
{
    if (run->failure->code == HALITE_OK) {
        *run->failure = *err;
    } else if (err->code != HALITE_CANCELLED) {
        progress_note("%s", err->message);
    }
    return false;
}

/* A checkpoint of the user's own does not stand in for one that is to be pushed. */
static bool is_unchanged(const struct run *run, const struct history *h)
{
    const struct halite_checkpoint *current =
        halite_catalogue_find(h->catalogue, h->catalogue->current);

    return !h->live && old_state_is_unchanged(h, run->schedule->skip_disks) &&
           (!run->schedule->url || g_str_has_prefix(current->name, SCHEDULE_PREFIX));
}

/* Domains of one name, on other hosts, may push to the same remote in the same second. */
static char *choose_name(const struct run *run, const struct history *h)
{
    g_autofree char *source = g_strconcat(run->uuid, run->host, NULL);
    g_autofree char *suffix = g_strdup_printf("-%06x", g_str_hash(source) & 0xffffff);

    return history_name_from_time(h, SCHEDULE_PREFIX, g_get_real_time(),
                                  run->schedule->url ? suffix : "");
}

static bool take(struct run *run, const struct history *h, struct halite_error *err)
{
    const struct schedule *schedule = run->schedule;
    g_autofree char *name = choose_name(run, h);
    g_autoptr(virDomain) active = NULL;
    struct checkpoint_request request = { schedule->uri,
                                          run->uuid,
                                          .name = name,
                                          .skip_disks = schedule->skip_disks,
                                          .trace_ms = schedule->trace_ms,
                                          .disks_only = schedule->disks_only,
                                          .no_quiesce = schedule->no_quiesce };

    g_autoptr(json_object) report = checkpoint_take(&request, &active, err);

    /* A backup that is only crash-consistent is better than none, but someone has to be told. */
    if (!report && h->live && request.disks_only && !request.no_quiesce &&
        err->code != HALITE_CANCELLED) {
        note_failure(run, err);
        request.no_quiesce = true;
        request.description = "not quiesced";
        if ((report = checkpoint_take(&request, &active, err))) {
            halite_error_prefix(run->failure, "its disks were taken without quiescing");
            run->keeps_all = true;
        }
    }
    if (!report) {
        return halite_fail_prefix(err, "no checkpoint was taken");
    }
    json_add_text(run->result, "checkpoint", name);
    g_free(run->newest);
    run->newest = g_steal_pointer(&name);
    return true;
}

/* Else a guest that is parked every night would never be backed up. */
static bool wake_and_take(struct run *run, struct history *h, struct halite_error *err)
{
    g_autoptr(json_object) woken = domain_wake(run->schedule->uri, run->uuid, err);
    struct halite_error later;

    if (!woken) {
        return false;
    }
    bool is_taken = history_refresh(h, err) && take(run, h, err);

    if (!park_again(h->domain, &later)) {
        progress_note("the guest was woken for its checkpoint, and runs on: %s", later.message);
    }
    return is_taken;
}

/* All later checkpoints are dated after that one, so the rules would see them in one period. */
static void check_dates(struct run *run, const struct halite_checkpoint *checkpoint)
{
    g_autofree char *date = format_utc_time(checkpoint->created_us);
    struct halite_error err;

    if (!run->keeps_all &&
        checkpoint->created_us > (uint64_t)g_get_real_time() + G_TIME_SPAN_HOUR) {
        halite_error_set(&err, HALITE_INVALID,
                         "nothing is deleted, since %s@%s is dated %s; correct this host's clock, "
                         "or delete the checkpoints that are dated in the future",
                         run->domain, checkpoint->name, date);
        note_failure(run, &err);
        run->keeps_all = true;
    }
}

static bool checkpoint_if_due(struct run *run, struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect_local(run->schedule->uri, err);
    AUTO(history) *h = connection ? history_open_uuid(connection, run->uuid, run->schedule->domain,
                                                      HALITE_PEEK, err)
                                  : NULL;

    if (!h) {
        return false;
    }
    run->domain = g_strdup(h->catalogue->domain);
    run->host = push_identify_host(connection);
    json_add_text(run->result, "domain", run->domain);
    FOR_EACH (const struct halite_checkpoint, checkpoint, h->catalogue->checkpoints) {
        check_dates(run, checkpoint);
        if (!checkpoint->is_deleted && g_str_has_prefix(checkpoint->name, SCHEDULE_PREFIX)) {
            g_free(run->newest);
            run->newest = g_strdup(checkpoint->name);
        }
    }
    if (!h->domain) {
        return halite_fail(err, HALITE_INVALID,
                           "libvirt no longer knows '%s'; if it has gone for good, use 'halite "
                           "schedule --remove'",
                           run->domain);
    }
    if (is_unchanged(run, h)) {
        return true;
    }
    g_autoptr(json_object) parking = h->live ? NULL : park_describe(h->domain);

    if (json_flag(parking, "parked")) {
        return wake_and_take(run, h, err);
    }
    run->is_postponed = history_is_saved(h);
    return run->is_postponed || take(run, h, err);
}

/* Else a push would fill the directory beneath a missing mount, and count as a backup. */
static bool check_remote_is_there(const struct run *run, const char *url, struct halite_error *err)
{
    AUTO(location) *location = location_open(url, run->schedule->key_file, false, err);
    g_autoptr(GPtrArray) names = location ? location_list(location, err) : NULL;

    return names && (names->len || !(run->state.pushed_us || run->schedule->had_checkpoints) ||
                     halite_fail(err, HALITE_IO,
                                 "%s has none of the checkpoints that were pushed there; mount it, "
                                 "or if it was emptied on purpose, set the schedule again",
                                 run->schedule->url));
}

static bool push(struct run *run, const char *url, struct halite_error *err)
{
    const struct schedule *schedule = run->schedule;
    struct push_request request = { run->uuid, url, schedule->uri, .key_file = schedule->key_file };
    struct push_selection selection = { PATTERN, .keep = schedule->remote_keep };
    json_object *result = NULL;
    bool is_pushed =
        check_remote_is_there(run, url, err) && push_domain(&request, &selection, &result, err);

    json_object_object_add(run->result, "push", result);
    if (is_pushed) {
        run->state.pushed_us = g_get_real_time();
    }
    return is_pushed &&
           (!selection.is_newest_expired ||
            halite_fail(err, HALITE_INVALID,
                        "nothing is deleted, since %s has checkpoints of '%s' that are dated after "
                        "its newest here; correct this host's clock, or delete those",
                        schedule->url, run->domain));
}

/* Damage to an older checkpoint fails the run, but must not keep that from expiring. */
static bool verify_newest_is_intact(struct run *run, const char *url)
{
    const struct schedule *schedule = run->schedule;
    struct verify_request request = { schedule->uri, schedule->key_file, .domain = run->domain,
                                      .share_percent = schedule->verify_percent };
    g_autofree char *newest = g_strconcat("/", run->domain, "@", run->newest, NULL);
    bool is_intact = false;
    struct halite_error err;

    verify_run(&request, url, json_add_array(run->result, "verify"));
    if (!interrupt_check(&err)) {
        return note_failure(run, &err);
    }
    JSON_FOR_EACH (result, run->result, "verify") {
        if (json_flag(result, "intact")) {
            is_intact |= g_str_has_suffix(json_text(result, "name"), newest);
        } else if (run->failure->code == HALITE_OK) {
            halite_error_set(run->failure, HALITE_CORRUPT, "%s", json_text(result, "error"));
        }
    }
    return is_intact;
}

/* Rules that the user has replaced or removed during a long push delete nothing. */
static bool is_still_set(const struct run *run)
{
    AUTO(schedule) *now = schedule_read(run->root, run->uuid, IGNORE_ERROR);

    return now && now->set_us == run->schedule->set_us;
}

static bool prune(struct run *run, const char *key, const char *place, const uint32_t *keep,
                  struct halite_error *err)
{
    const struct schedule *schedule = run->schedule;
    struct delete_request request = { schedule->uri, schedule->key_file, .uuid = run->uuid,
                                      .host = run->host };
    g_autofree char *operand = g_strconcat(place, "@" PATTERN, NULL);
    json_object *result = NULL;

    if (!halite_retention_has_rule(keep) || (schedule->record && !is_still_set(run))) {
        return true;
    }
    bool is_done = prune_checkpoints(&request, operand, keep, &result, err);

    json_object_object_add(run->result, key, result);
    return is_done;
}

static bool prune_remote(struct run *run, const char *url, struct halite_error *err)
{
    g_autoptr(GString) place = g_string_new(url);

    for (const char *at = run->domain; *at; at++) {
        g_string_append_printf(place, "%s%c", strchr("\\*?[", *at) ? "\\" : "", *at);
    }
    return prune(run, "remote_prune", place->str, run->schedule->remote_keep, err);
}

static void take_steps(struct run *run, bool was_postponed)
{
    const struct schedule *schedule = run->schedule;
    /* With the slash, a last folder that has an '@' is not taken for a checkpoint. */
    g_autofree char *url = schedule->url ? g_strconcat(schedule->url, "/", NULL) : NULL;
    struct halite_error err;

    /* The rest goes on, since a checkpoint may fail for want of the room that it frees. */
    if (!checkpoint_if_due(run, &err)) {
        note_failure(run, &err);
    }
    if (!run->newest || (run->is_postponed && was_postponed) ||
        !(interrupt_check(&err) || note_failure(run, &err))) {
        return;
    }
    bool is_safe = !run->keeps_all;

    if (url) {
        is_safe &= (push(run, url, &err) || note_failure(run, &err)) &&
                   (!schedule->verify_percent || verify_newest_is_intact(run, url));
    }
    if (is_safe && url && !prune_remote(run, url, &err)) {
        note_failure(run, &err);
    }
    if (is_safe &&
        !(interrupt_check(&err) && prune(run, "prune", run->uuid, schedule->keep, &err))) {
        note_failure(run, &err);
    }
}

static void conclude(struct run *run)
{
    struct last_run *state = &run->state;
    bool has_failed = run->failure->code != HALITE_OK;

    state->ended_us = g_get_real_time();
    state->outcome = has_failed ? (interrupt_check(IGNORE_ERROR) ? RUN_FAILED : RUN_INTERRUPTED)
                     : run->is_postponed ? RUN_POSTPONED
                                         : RUN_SUCCEEDED;
    g_strlcpy(state->message,
              has_failed          ? run->failure->message
              : run->is_postponed ? "the guest is saved, and cannot be checkpointed until it runs"
                                  : "",
              sizeof(state->message));
    if (state->outcome == RUN_SUCCEEDED) {
        state->succeeded_us = state->ended_us;
    }
    json_add_text(run->result, "outcome", run_outcome_names[state->outcome]);
    json_add_text(run->result, "message", *state->message ? state->message : NULL);
    g_free(run->domain);
    g_free(run->host);
    g_free(run->newest);
}

/* A UUID needs no libvirt, so that a run which cannot reach that is on record too. */
static char *find_uuid(const struct schedule *fallback, char **root, struct halite_error *err)
{
    if (g_uuid_string_is_valid(fallback->domain)) {
        *root = halite_catalogue_own_root();
        return g_ascii_strdown(fallback->domain, -1);
    }
    g_autoptr(virDomain) domain = virt_open_domain(fallback->uri, fallback->domain, err);

    *root = domain ? halite_catalogue_root(virt_is_session(virDomainGetConnect(domain))) : NULL;
    return domain ? g_strdup(virt_uuid(domain).text) : NULL;
}

bool schedule_run(const struct schedule *fallback, json_object **result, struct halite_error *err)
{
    g_autofree char *root = NULL, *uuid = find_uuid(fallback, &root, err);
    AUTO(schedule) *stored = uuid ? schedule_read(root, uuid, err) : NULL;
    AUTO_CLOSE int lock = stored ? last_run_lock(root, uuid, err) : -1;
    struct halite_error later;

    if (stored ? lock < 0 : !uuid || err->os_errno != ENOENT) {
        return false;
    }
    struct run run = { stored ?: fallback, root, uuid, .failure = err };

    if (stored && !is_still_set(&run)) {
        return halite_fail(err, HALITE_CANCELLED, "the schedule has just been changed; try again");
    }
    if (stored) {
        run.state = last_run_read(root, uuid, stored);
    }
    bool was_postponed = run.state.outcome == RUN_POSTPONED;

    run.state =
        (struct last_run){ RUN_RUNNING, g_get_real_time(), .succeeded_us = run.state.succeeded_us,
                           .pushed_us = run.state.pushed_us };
    if (stored && !last_run_write(root, uuid, stored, &run.state, err) && err->os_errno != ENOSPC) {
        return false;
    }
    *err = (struct halite_error){ .code = HALITE_OK };
    *result = run.result = json_pair("domain", json_object_new_string(run.schedule->domain));
    json_add_text(run.result, "uuid", uuid);
    json_add_null(run.result, "checkpoint");
    halite_bandwidth_limit = run.schedule->bwlimit_bytes;
    schedule_use_variables(run.schedule);
    take_steps(&run, was_postponed);
    conclude(&run);
    if (stored && is_still_set(&run) && !last_run_write(root, uuid, stored, &run.state, &later)) {
        note_failure(&run, &later);
    }
    return err->code == HALITE_OK;
}
