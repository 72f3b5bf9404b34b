/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/agent.h"

#include <libvirt/libvirt-qemu.h>
#include <string.h>

#include "halite/job/interrupt.h"
#include "halite/virt/events.h"
#include "halite/virt/monitor.h"
#include <libvirt/virterror.h>

#define CHANNEL "/domain/devices/channel[target/@name = 'org.qemu.guest_agent.0']"

enum {
    /* Many clones that start at once leave each little of the processors. */
    ANSWER_TIMEOUT_S = 60,
    FIRST_POLL_US = 5 * 1000,
    LAST_POLL_US = 500 * 1000,
    CLOCK_TIMEOUT_S = 10,
    CLOCK_TRIES = 3,
    CLOCK_TOLERANCE_US = 500 * 1000,
};

bool agent_has_channel(xmlDoc *doc)
{
    return xml_find(doc, CHANNEL);
}

bool agent_is_connected(xmlDoc *live)
{
    return xml_find(live, CHANNEL "/target[@state = 'connected']");
}

static bool has_opened_port(virDomain *domain, xmlDoc *live)
{
    g_autofree char *alias = xml_text(live, CHANNEL "/alias/@name");
    g_autofree char *label = g_strconcat("char", alias, NULL);
    struct halite_error ignored; /* Then libvirt's word has to do. */
    g_autoptr(json_object) devices =
        alias ? monitor_call(domain, "query-chardev", NULL, -1, &ignored) : NULL;

    for (size_t i = 0; devices && i < json_object_array_length(devices); i++) {
        json_object *device = json_object_array_get_idx(devices, i);

        if (json_is(device, "label", label)) {
            return json_flag(device, "frontend-open");
        }
    }
    return false;
}

xmlDoc *agent_await(virDomain *domain, struct halite_error *err)
{
    int64_t deadline_us = g_get_monotonic_time() + (int64_t)ANSWER_TIMEOUT_S * G_USEC_PER_SEC;
    AUTO(virt_watch) *watch = virt_watch_new(virDomainGetConnect(domain), domain, VIRT_AGENT);

    do {
        g_autoptr(xmlDoc) live = xml_of_domain(domain, 0, err);

        if (!live || agent_is_connected(live) || g_get_monotonic_time() > deadline_us ||
            !has_opened_port(domain, live)) {
            return g_steal_pointer(&live);
        }
    } while (virt_watch_wait(watch, err));
    return NULL;
}

/* Consumes the arguments. */
static json_object *call(virDomain *domain, const char *command, json_object *arguments,
                         struct halite_error *err)
{
    g_autoptr(json_object) request = json_pair("arguments", arguments);

    json_add_text(request, "execute", command);
    g_autofree char *text =
        virDomainQemuAgentCommand(domain, json_format(request, false), ANSWER_TIMEOUT_S, 0);
    g_autoptr(json_object) reply = text ? json_tokener_parse(text) : NULL;
    json_object *result = NULL;

    if (!text) {
        virt_error_set(err, "the guest agent cannot run /bin/sh");
        err->code = HALITE_UNSUPPORTED;
    } else if (!json_object_object_get_ex(reply, "return", &result) ||
               !json_object_is_type(result, json_type_object)) {
        halite_error_set(err, HALITE_UNSUPPORTED, "the guest agent's answer is malformed");
        result = NULL;
    }
    return json_object_get(result);
}

static json_object *launch(virDomain *domain, const struct agent_script *script,
                           struct halite_error *err)
{
    json_object *arguments = json_pair("path", json_object_new_string("/bin/sh"));
    json_object *words = json_add_array(arguments, "arg");
    g_autofree char *text =
        g_strconcat("PATH=$PATH:/usr/sbin:/usr/bin:/sbin:/bin\n", script->text, NULL);

    json_object_array_add(words, json_object_new_string("-c"));
    json_object_array_add(words, json_object_new_string(text));
    json_object_array_add(words, json_object_new_string("halite"));
    for (const char *const *word = script->arguments; word && *word; word++) {
        json_object_array_add(words, json_object_new_string(*word));
    }
    if (script->input_bytes) {
        g_autofree char *input = g_base64_encode(script->input, script->input_bytes);

        json_add_text(arguments, "input-data", input);
    }
    json_add_flag(arguments, "capture-output", true);
    return call(domain, "guest-exec", arguments, err);
}

static char *decode(json_object *status, const char *key)
{
    gsize length;
    g_autofree char *bytes = (char *)g_base64_decode(json_text(status, key), &length);

    return g_strstrip(g_utf8_make_valid(length ? bytes : "", (gssize)length));
}

static bool conclude(json_object *status, char **output, struct halite_error *err)
{
    g_autofree char *complaint = decode(status, "err-data");
    const char *last_line = strrchr(complaint, '\n');

    if (json_object_object_get(status, "signal") || json_count(status, "exitcode")) {
        return *complaint
                   ? halite_fail(err, HALITE_IO, "%.200s", last_line ? last_line + 1 : complaint)
                   : halite_fail(err, HALITE_IO, "it failed, and printed no reason");
    }
    if (output) {
        *output = decode(status, "out-data");
    }
    return true;
}

bool agent_run(virDomain *domain, const struct agent_script *script, char **output,
               struct halite_error *err)
{
    g_autoptr(json_object) process = launch(domain, script, err);
    int64_t deadline_us = g_get_monotonic_time() + (int64_t)script->timeout_s * G_USEC_PER_SEC;

    for (unsigned wait_us = FIRST_POLL_US; process && interrupt_check(err);
         wait_us = MIN(wait_us * 3 / 2, LAST_POLL_US)) {
        g_usleep(wait_us);
        json_object *pid = json_object_new_uint64(json_count(process, "pid"));
        g_autoptr(json_object) status =
            call(domain, "guest-exec-status", json_pair("pid", pid), err);

        if (!status) {
            err->code = HALITE_IO;
            return false;
        }
        if (json_flag(status, "exited")) {
            return conclude(status, output, err);
        }
        if (g_get_monotonic_time() > deadline_us) {
            return halite_fail(err, HALITE_IO, "it did not end within %u s", script->timeout_s);
        }
    }
    return false;
}

bool agent_has_right_clock(virDomain *domain)
{
    int64_t before_us = g_get_real_time();
    long long seconds;
    unsigned nanoseconds;

    if (virDomainGetTime(domain, &seconds, &nanoseconds, 0) < 0) {
        return false;
    }
    double guest_us = (double)seconds * G_USEC_PER_SEC + nanoseconds / 1000.0;

    return guest_us > (double)(before_us - CLOCK_TOLERANCE_US) &&
           guest_us < (double)(g_get_real_time() + CLOCK_TOLERANCE_US);
}

/*
 * The clock is read back, for two reasons. While the agent's memory is still arriving, the time is
 * stale when it is set. And an agent that cannot run hwclock reports a failure after setting it.
 */
static bool set_and_check(virDomain *domain, struct halite_error *err)
{
    int64_t now_us = g_get_real_time();

    if (virDomainSetTime(domain, now_us / G_USEC_PER_SEC, now_us % G_USEC_PER_SEC * 1000, 0) == 0) {
        halite_error_set(err, HALITE_IO, "the guest agent took too long to set it");
    } else {
        bool is_silent = virGetLastErrorCode() == VIR_ERR_AGENT_UNRESPONSIVE;

        virt_error_set(err, "the guest agent did not set it");
        if (is_silent) {
            return false;
        }
    }
    return agent_has_right_clock(domain);
}

bool agent_set_clock(virDomain *domain, struct halite_error *err)
{
    g_autoptr(xmlDoc) live = xml_of_domain(domain, 0, err);
    bool is_set = false;

    if (!live) {
        return false;
    }
    if (virt_state(domain) != VIR_DOMAIN_RUNNING) {
        return halite_fail(err, HALITE_INVALID, "the guest is paused");
    }
    if (!agent_is_connected(live)) {
        return halite_fail(err, HALITE_UNSUPPORTED, "no guest agent is running in it");
    }
    /* A domain starts with no limit, which a guest could use to hold us for ever. */
    virDomainAgentSetResponseTimeout(domain, CLOCK_TIMEOUT_S, 0);
    for (int i = 0; !is_set && i < CLOCK_TRIES; i++) {
        is_set = set_and_check(domain, err);
    }
    virDomainAgentSetResponseTimeout(domain, VIR_DOMAIN_AGENT_RESPONSE_TIMEOUT_BLOCK, 0);
    return is_set;
}
