/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite schedule */
#include "halite/cli/schedule.h"

#include "halite/cli/command.h"
#include "halite/ops/schedule/manage.h"
#include "halite/ops/schedule/run.h"
#include "halite/text/sizes.h"
#include "halite/text/times.h"

static const uint32_t default_keep[HALITE_RETENTION_RULES] = { 0, 24, 7, 4 };

static struct schedule wanted = { .trace_ms = DEFAULT_TRACE_MS };
static const char *every, *at;
static bool runs, removes, replaces;

static void print_time(const char *what, json_object *object, const char *key, const char *rest)
{
    g_autofree char *time = format_local_time(json_text(object, key));

    if (time) {
        say("  %s: %s%s", what, time, rest);
    }
}

void print_schedule_state(json_object *entry)
{
    json_object *last = json_object_object_get(entry, "last_run");
    g_autofree char *period = format_duration(json_count(entry, "every_s"));
    g_autofree char *outcome = g_strconcat(", ", json_text(last, "outcome"), NULL);
    const char *url = json_text(json_object_object_get(entry, "remote"), "url");
    const char *time = json_text(entry, "at");

    if (!json_count(entry, "every_s")) {
        say("%s: %s", json_text(entry, "name"), json_text(entry, "error"));
        return;
    }
    say("%s: a checkpoint%s every %s%s%.*s%s%s", json_text(entry, "name"),
        json_flag(entry, "disks_only") ? " of its disks" : "", period, *time ? " at " : "",
        g_str_has_suffix(time, ":00") ? 5 : 8, time, *url ? ", pushed to " : "", url);
    print_time("last run", last, "started", outcome);
    if (*json_text(last, "message") || *json_text(entry, "error")) {
        say("    %s",
            *json_text(entry, "error") ? json_text(entry, "error") : json_text(last, "message"));
    }
    if (!json_is(last, "outcome", "succeeded")) {
        print_time("last success", entry, "last_success", "");
    }
    print_time("next run", entry, "next_run", "");
}

static void print_rules(const char *where, json_object *object)
{
    g_autoptr(GString) text = g_string_new(NULL);

    for (size_t i = 0; i < HALITE_RETENTION_RULES; i++) {
        const char *name = halite_retention_names[i];
        unsigned count = json_count(json_object_object_get(object, "keep"), name);

        if (count) {
            g_string_append_printf(text, "%s%u %s", text->len ? ", " : "", count, name);
        }
    }
    say("  keeps %s: %s", where, text->len ? text->str : "all");
}

static void print_remote(json_object *remote)
{
    print_rules("there", remote);
    if (*json_text(remote, "key_file")) {
        say("  encrypts with: %s", json_text(remote, "key_file"));
    }
    if (json_count(remote, "verify_percent")) {
        say("  verifies: %u%% at each run", (unsigned)json_count(remote, "verify_percent"));
    }
    if (json_count(remote, "bwlimit_bytes")) {
        say("  bandwidth: at most %s/s", format_size(json_count(remote, "bwlimit_bytes")).text);
    }
}

static void print_schedules(json_object *result)
{
    if (!json_length(json_object_object_get(result, "schedules"))) {
        say("No domain has a schedule.");
    }
    JSON_FOR_EACH (entry, result, "schedules") {
        if (removes) {
            say("Removed the schedule of '%s'. Its checkpoints stay.", json_text(entry, "name"));
            continue;
        }
        print_schedule_state(entry);
        if (json_count(entry, "every_s")) {
            print_rules("here", entry);
        }
        if (json_object_object_get(entry, "remote")) {
            print_remote(json_object_object_get(entry, "remote"));
        }
        JSON_FOR_EACH (target, entry, "skip_disks") {
            say("  leaves out: %s", json_object_get_string(target));
        }
    }
}

static void print_run(json_object *result)
{
    const char *domain = json_text(result, "domain");
    json_object *push = json_object_object_get(result, "push");
    json_object *remote_prune = json_object_object_get(result, "remote_prune");
    json_object *prune = json_object_object_get(result, "prune");
    size_t verified = 0;

    if (*json_text(result, "checkpoint")) {
        say("Checkpointed %s@%s.", domain, json_text(result, "checkpoint"));
    } else if (json_is(result, "outcome", "succeeded")) {
        say("The disks of '%s' have not changed since its last checkpoint.", domain);
    } else if (json_is(result, "outcome", "postponed")) {
        say("Postponed for '%s': %s.", domain, json_text(result, "message"));
    }
    JSON_FOR_EACH (pushed, push, "checkpoints") {
        say("Pushed %s@%s to %s: %s sent.", domain, json_text(pushed, "name"),
            json_text(pushed, "url"), format_size(json_count(pushed, "sent_bytes")).text);
    }
    JSON_FOR_EACH (checked, result, "verify") {
        verified += json_flag(checked, "intact");
    }
    if (verified) {
        say("Verified a share of each checkpoint there: %zu intact.", verified);
    }
    JSON_FOR_EACH (name, remote_prune, "deleted") {
        say("Deleted %s/%s.", json_text(remote_prune, "url"), json_object_get_string(name));
    }
    JSON_FOR_EACH (name, prune, "deleted") {
        say("Deleted %s@%s.", domain, json_object_get_string(name));
    }
    JSON_FOR_EACH (note, prune, "notes") {
        say("%s", json_object_get_string(note));
    }
}

static bool run(char **operands, struct halite_error *err)
{
    wanted.uri = common.uri;
    wanted.domain = operands[0];
    wanted.bwlimit_bytes = halite_bandwidth_limit;
    if (runs) {
        json_object *result = NULL;
        bool has_worked = schedule_run(&wanted, &result, err);

        return command_print(result, print_run) && has_worked;
    }
    if (!halite_retention_has_rule(wanted.keep)) {
        memcpy(wanted.keep, default_keep, sizeof(default_keep));
    }
    return command_print(every || at ? schedule_set(&wanted, replaces, err)
                         : removes   ? schedule_remove(common.uri, operands[0], err)
                                     : schedule_show(common.uri, operands[0], err),
                         print_schedules);
}

static const char *take_times(void)
{
    struct calendar *calendar = &wanted.calendar;

    calendar->every_s = DAY_SECONDS;
    calendar->has_time = at;
    if (every && !(parse_duration(every, &calendar->every_s) && calendar->every_s)) {
        return "--every takes a length of time with its unit, such as 15m, 6h, 1d or 1w";
    }
    return at && !parse_time_of_day(at, &calendar->time_s)
               ? "--at takes a time of day, such as 02:30 or 11pm"
               : NULL;
}

static const char *find_misuse(char **operands)
{
    bool sets = every || at;
    bool is_for_remote = wanted.key_file || wanted.verify_percent || halite_bandwidth_limit ||
                         halite_retention_has_rule(wanted.remote_keep);

    if (sets + runs + removes > 1) {
        return "give only one of --run, --remove, and a schedule's --every and --at";
    }
    if (!sets &&
        (wanted.url || is_for_remote || wanted.disks_only || wanted.no_quiesce ||
         wanted.skip_disks || replaces || (!runs && halite_retention_has_rule(wanted.keep)))) {
        return "a schedule is set whole: give --every or --at, with all its other options";
    }
    if ((sets || runs || removes) && !operands[0]) {
        return "name the DOMAIN";
    }
    if (wanted.url ? !*wanted.url : is_for_remote) {
        return "give --push the URL that --key-file, --bwlimit, --verify and --remote-keep-* are "
               "for";
    }
    return wanted.no_quiesce && !wanted.disks_only ? "--no-quiesce goes with --disks-only"
                                                   : take_times();
}

static const struct command_option options[] = {
    { "every", "TIME", "how often, such as 15m, 6h or 1w (default: 1d)", .text = &every },
    { "at", "HH:MM", "at this local time of day", .text = &at },
    { "push", "URL", "push each checkpoint to this directory or bucket", .text = &wanted.url },
    { "key-file", "FILE", "encrypt with this key, which each run reads", .text = &wanted.key_file },
    { "verify", "PERCENT", "read back so much of what is at URL at each run",
      .number = &wanted.verify_percent, .least = 1, .most = 100 },
    BWLIMIT_OPTION,
    KEEP_OPTIONS("keep", wanted.keep, "keep"),
    KEEP_OPTIONS("remote-keep", wanted.remote_keep, "at URL, keep"),
    DISKS_OPTIONS(&wanted),
    TRACE_MS_OPTION(&wanted.trace_ms),
    { "force", .help = "replace the schedule that the domain has", .flag = &replaces },
    { "run", .help = "run it now", .flag = &runs },
    { "remove", .help = "remove it, and leave the checkpoints", .flag = &removes },
    { 0 },
};

const struct command schedule_command = {
    .summary = "checkpoint, push and prune a domain at set times",
    .operands = "[DOMAIN]",
    .description =
        "With --every or --at, sets the domain's schedule; otherwise shows it, or all. Each run\n"
        "takes a checkpoint called auto-DATE, pushes it, and then prunes those of that name.\n"
        "Without rules it keeps 24 hourly, 7 daily and 4 weekly ones here, and all at URL.\n"
        "A run that fails deletes nothing, and shows in 'halite status'.",
    .examples = "  halite schedule db --at 02:30 --push s3://fleet/guests --key-file fleet.key \\\n"
                "      --keep-last 2 --remote-keep-daily 7 --remote-keep-weekly 4 --verify 10\n"
                "  halite schedule db --run\n",
    .options = options,
    .is_job = true,
    .find_misuse = find_misuse,
    .run = run,
};
