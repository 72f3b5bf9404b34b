/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite status */
#include "halite/ops/domain/status.h"

#include <inttypes.h>

#include "halite/cli/command.h"
#include "halite/cli/prometheus.h"
#include "halite/cli/schedule.h"
#include "halite/text/times.h"

static bool waits, is_for_prometheus;

static unsigned percent(uint64_t part, uint64_t whole)
{
    return whole ? (unsigned)(100.0 * (double)part / (double)whole) : 0;
}

static void print_details(json_object *part)
{
    if (json_count(part, "faults")) {
        say("    %" PRIu64 " page faults, answered in %" PRIu64 " us on average, %" PRIu64
            " us at worst",
            json_count(part, "faults"), json_count(part, "fault-mean-us"),
            json_count(part, "fault-max-us"));
    }
    if (json_count(part, "lost-blocks")) {
        say("    %" PRIu64 " blocks of the image are lost, and are being tried again",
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

static void print_parking(json_object *parking)
{
    static const char *const notes[] = { "waiting", "warning", "error", "lost" };
    json_object *last = json_object_object_get(parking, "last_wake");
    g_autofree char *after = format_duration(json_count(parking, "after_seconds"));
    g_autofree char *woken = format_local_time(json_text(last, "time"));

    if (json_count(parking, "after_seconds")) {
        say("  parks when idle for %s", after);
    }
    if (*json_text(parking, "ports")) {
        say("  wakes only for port %s", json_text(parking, "ports"));
    }
    if (woken) {
        say("  last woken at %s by %s, in %" PRIu64 " ms", woken, json_text(last, "cause"),
            json_count(last, "elapsed_ms"));
    }
    for (size_t i = 0; i < ARRAY_COUNT(notes); i++) {
        if (*json_text(parking, notes[i])) {
            say("  %s: %s", notes[i], json_text(parking, notes[i]));
        }
    }
}

static void print_parked(json_object *entry)
{
    json_object *parking = json_object_object_get(entry, "parking");
    g_autofree char *since = format_local_time(json_text(parking, "since"));
    g_autoptr(GString) addresses = g_string_new(NULL);

    JSON_FOR_EACH (address, parking, "addresses") {
        g_string_append_printf(addresses, " %s", json_object_get_string(address));
    }
    say("%s: parked%s%s, %.1f MiB", json_text(entry, "name"), since ? " since " : "", since ?: "",
        json_mib(parking, "image_bytes"));
    if (addresses->len) {
        say("  addresses:%s", addresses->str);
    }
    print_parking(parking);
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
    print_parking(json_object_object_get(entry, "parking"));
}

static void print_status(json_object *status)
{
    if (!json_length(json_object_object_get(status, "domains")) &&
        !json_object_object_get(status, "parked") && !json_object_object_get(status, "stopped") &&
        !json_object_object_get(status, "schedules")) {
        say("No domain is running with Halite.");
    }
    JSON_FOR_EACH (entry, status, "domains") {
        print_domain(entry);
    }
    JSON_FOR_EACH (entry, status, "parked") {
        print_parked(entry);
    }
    JSON_FOR_EACH (entry, status, "stopped") {
        say("%s: shut off, because its restore failed", json_text(entry, "name"));
        print_details(entry);
    }
    JSON_FOR_EACH (disk, status, "disks") {
        say("%s: disk %s is being fetched from %s, %u%% of %.1f MiB", json_text(disk, "checkpoint"),
            json_text(disk, "target"), json_text(disk, "url"),
            percent(json_count(disk, "fetched-bytes"), json_count(disk, "total-bytes")),
            json_mib(disk, "total-bytes"));
        print_details(disk);
    }
    JSON_FOR_EACH (entry, status, "schedules") {
        print_schedule_state(entry);
    }
}

static const char *find_misuse(G_GNUC_UNUSED char **operands)
{
    return is_for_prometheus && common.json ? "give either --json or --prometheus" : NULL;
}

static bool run(char **operands, struct halite_error *err)
{
    g_autoptr(json_object) status = status_query(common.uri, operands, waits, err);

    if (is_for_prometheus) {
        return status && status_add_histories(status, common.uri, operands, err) &&
               command_print(json_object_get(status), prometheus_print);
    }
    return command_print(json_object_get(status), print_status) && status_check(status, err);
}

static const struct command_option options[] = {
    WAIT_OPTION(&waits),
    { "prometheus", .help = "print metrics in Prometheus's text format",
      .flag = &is_for_prometheus },
    { 0 },
};

const struct command status_command = {
    .summary = "show saves, restores and parked domains",
    .operands = "[DOMAIN...]",
    .description =
        "Shows the latest save and restore of these domains, or of all that run with Halite:\n"
        "progress, page faults, and how long those waited. Exits 1 if a restore has failed,\n"
        "cannot read part of its image or keeps its guest waiting, and gives the cause.\n"
        "It shows schedules too, and exits 1 if the last run of one has failed.\n"
        "It lists parked domains with what last woke each, and exits 1 if one cannot be woken.",
    .examples = "  watch halite status",
    .options = options,
    .find_misuse = find_misuse,
    .run = run,
};
