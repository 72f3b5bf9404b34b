/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/activity.h"

#include <glob.h>

#include "halite/virt/monitor.h"

enum {
    IDLE_CPU_PERCENT = 5, /* Of one processor, for all vCPUs together. */
    IDLE_REQUESTS_PER_S = 2,
    IDLE_BYTES_PER_S = 64 * 1024
};

#define CONSOLES "/domain/devices/*[self::serial or self::console]"

/* QEMU's own time is left out: it decompresses memory while the guest is idle. */
bool activity_sample(virDomain *domain, struct activity *sample, struct halite_error *err)
{
    virDomainStatsRecord **records;

    if (virDomainListGetStats((virDomain *[]){ domain, NULL },
                              VIR_DOMAIN_STATS_VCPU | VIR_DOMAIN_STATS_BLOCK, &records, 0) < 0) {
        return virt_fail(err, "cannot read the domain's statistics");
    }
    *sample = (struct activity){ .at_us = g_get_monotonic_time() };
    for (int i = 0; *records && i < (*records)->nparams; i++) {
        const virTypedParameter *figure = &(*records)->params[i];

        if (g_pattern_match_simple("vcpu.*.time", figure->field)) {
            sample->vcpu_ns += figure->value.ul;
        } else if (g_pattern_match_simple("block.*.reqs", figure->field)) {
            sample->disk_requests += figure->value.ul;
        } else if (g_pattern_match_simple("block.*.bytes", figure->field)) {
            sample->disk_bytes += figure->value.ul;
        }
    }
    virDomainStatsRecordListFree(records);
    return true;
}

/* A counter that has gone back, as with a new QEMU, looks very busy. */
bool activity_is_low(const struct activity *before, const struct activity *after)
{
    double seconds = (double)(after->at_us - before->at_us) / G_USEC_PER_SEC;

    return (double)(after->vcpu_ns - before->vcpu_ns) <= seconds * 1e7 * IDLE_CPU_PERCENT &&
           (double)(after->disk_requests - before->disk_requests) <=
               seconds * IDLE_REQUESTS_PER_S &&
           (double)(after->disk_bytes - before->disk_bytes) <= seconds * IDLE_BYTES_PER_S;
}

/* QEMU holds only the other end, so this is libvirtd for 'virsh console', or a terminal program. */
static bool has_open_terminal(xmlDoc *live)
{
    g_autoptr(GHashTable) terminals = string_set_new();
    bool is_open = false;
    glob_t fds;

    XML_FOR_EACH (console, live, CONSOLES "[@type = 'pty'][source/@path]") {
        g_hash_table_add(terminals, xml_text(console, "source/@path"));
    }
    if (g_hash_table_size(terminals) && glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, NULL, &fds) == 0) {
        for (size_t i = 0; !is_open && i < fds.gl_pathc; i++) {
            g_autofree char *file = g_file_read_link(fds.gl_pathv[i], NULL);

            is_open = file && g_hash_table_contains(terminals, file);
        }
        globfree(&fds);
    }
    return is_open;
}

static json_object *ask(virDomain *domain, const char *command)
{
    return monitor_call(domain, command, NULL, -1, IGNORE_ERROR);
}

/* One that QEMU connects to, as for a log, is always connected. */
static bool has_connected_socket(virDomain *domain)
{
    g_autoptr(json_object) devices = ask(domain, "query-chardev");

    for (size_t i = 0; i < json_length(devices); i++) {
        json_object *device = json_item(devices, i);

        if (g_regex_match_simple("^char(serial|console)", json_text(device, "label"), 0, 0) &&
            g_regex_match_simple("^(?!disconnected:).*,server", json_text(device, "filename"),
                                 G_REGEX_RAW, 0)) {
            return true;
        }
    }
    return false;
}

static bool has_viewer(virDomain *domain, xmlDoc *live)
{
    bool has_display = xml_find(live, "/domain/devices/graphics");
    g_autoptr(json_object) vnc = has_display ? ask(domain, "query-vnc") : NULL;
    g_autoptr(json_object) spice = has_display ? ask(domain, "query-spice") : NULL;

    return json_length(json_object_object_get(vnc, "clients")) ||
           json_length(json_object_object_get(spice, "channels"));
}

bool activity_has_job(virDomain *domain)
{
    virDomainJobInfo job;

    return virDomainGetJobInfo(domain, &job) < 0 || job.type != VIR_DOMAIN_JOB_NONE;
}

const char *activity_find_user(virDomain *domain, xmlDoc *live)
{
    if (activity_has_job(domain)) {
        return "libvirt is running a job on it";
    }
    g_autoptr(json_object) block_jobs = ask(domain, "query-block-jobs");
    g_autoptr(json_object) save = monitor_query_save(domain, IGNORE_ERROR);

    if (!block_jobs || json_length(block_jobs)) {
        return "a block job is running on it";
    }
    if (json_is(save, "status", "active")) {
        return "it is being checkpointed or traced";
    }
    if (has_open_terminal(live) || has_connected_socket(domain) || has_viewer(domain, live)) {
        return "its console is open";
    }
    return NULL;
}
