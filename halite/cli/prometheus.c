/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/prometheus.h"

#include <stdio.h>

static const struct metric {
    const char *name, *type, *help; /* Without a type, it is the second part of a summary. */
    const char *pointer;            /* To its value in a domain's entry. */
    double unit;
} metrics[] = {
    { "parked", "gauge", "Whether the domain is parked.", "/parking/parked", 1 },
    { "parked_image_bytes", "gauge", "Size of the parked domain's managed save.",
      "/parking/image_bytes", 1 },
    { "wake_seconds", "summary", "Time from the first packet until it was delivered.",
      "/parking/wake_ms", 1e-3 },
    { "wake_seconds_count", NULL, NULL, "/parking/wakes", 1 },
    { "last_wake_seconds", "gauge", "The same for the latest waking.",
      "/parking/last_wake/elapsed_ms", 1e-3 },
    { "wake_failures_total", "counter", "Attempts to wake the domain that failed.",
      "/parking/failed_wakes", 1 },
    { "restore_faults_total", "counter", "Accesses that waited for a page of the image.",
      "/restore/faults", 1 },
    { "restore_fault_mean_seconds", "gauge", "Mean time that such an access waited.",
      "/restore/fault-mean-us", 1e-6 },
    { "restore_lost_blocks", "gauge", "Blocks of the image that cannot be read.",
      "/restore/lost-blocks", 1 },
    { "packed_bytes", "gauge", "Guest memory that QEMU still holds compressed.",
      "/restore/packed-bytes", 1 },
    { "last_checkpoint_age_seconds", "gauge", "Time since the domain's latest checkpoint.",
      "/checkpoint_age_seconds", 1 },
    { "last_push_age_seconds", "gauge", "Time since a checkpoint of the domain was last pushed.",
      "/push_age_seconds", 1 },
};

static void print_sample(const struct metric *metric, json_object *entry)
{
    g_autoptr(GString) name = g_string_new(json_text(entry, "name"));
    json_object *value;

    if (json_pointer_get(entry, metric->pointer, &value) < 0) {
        return;
    }
    g_string_replace(name, "\\", "\\\\", 0);
    g_string_replace(name, "\"", "\\\"", 0);
    g_string_replace(name, "\n", "\\n", 0);
    printf("halite_%s%s{domain=\"%s\"} %.15g\n", metric->name,
           g_strcmp0(metric->type, "summary") == 0 ? "_sum" : "", name->str,
           json_object_get_double(value) * metric->unit);
}

static void print_heading(const char *name, const char *type, const char *help)
{
    printf("# HELP halite_%s %s\n# TYPE halite_%s %s\n", name, help, name, type);
}

void prometheus_print(json_object *status)
{
    static const char *const lists[] = { "domains", "parked", "histories" };

    print_heading("domains", "gauge", "Domains that run with Halite, or are parked.");
    printf("halite_domains{state=\"running\"} %zu\nhalite_domains{state=\"parked\"} %zu\n",
           json_length(json_object_object_get(status, "domains")),
           json_length(json_object_object_get(status, "parked")));
    for (size_t i = 0; i < ARRAY_COUNT(metrics); i++) {
        if (metrics[i].type) {
            print_heading(metrics[i].name, metrics[i].type, metrics[i].help);
        }
        for (size_t j = 0; j < ARRAY_COUNT(lists); j++) {
            JSON_FOR_EACH (entry, status, lists[j]) {
                print_sample(&metrics[i], entry);
            }
        }
    }
}
