/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/agent.h"

#include <libvirt/libvirt-qemu.h>
#include <string.h>

#include "halite/job/interrupt.h"
#include "halite/virt/events.h"
#include "halite/virt/monitor.h"

#define CHANNEL "/domain/devices/channel[target/@name = 'org.qemu.guest_agent.0']"
#define PROBED "halite-agent"

enum {
    /* Many clones that start at once leave each little of the processors. */
    ANSWER_TIMEOUT_S = 60,
    PROBE_TIMEOUT_S = 2,
    MIN_POLL_MS = 20,
    SLOW_POLL_MS = 150,
    MAX_POLL_MS = 500,
};

static const struct {
    const char *name, *obstacle;
} kinds[] = {
    [AGENT_USABLE] = { "usable", NULL },
    [AGENT_NO_CHANNEL] = { "no-channel",
                           "it has no guest agent; add the channel org.qemu.guest_agent.0 to the "
                           "domain, and install qemu-guest-agent in the guest" },
    [AGENT_STOPPED] = { "stopped",
                        "its guest agent is not running; install and start qemu-guest-agent" },
    [AGENT_NO_EXEC] = { "no-exec",
                        "its guest agent refuses guest-exec or guest-exec-status; allow them (on "
                        "RHEL, in /etc/sysconfig/qemu-ga), and leave its file systems thawed" },
    [AGENT_WINDOWS] = { "windows", "it runs Windows, which has no /bin/sh" },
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

json_object *agent_call(virDomain *domain, const char *command, json_object *arguments,
                        int timeout_s, struct halite_error *err)
{
    g_autoptr(json_object) request = json_pair("arguments", arguments ?: json_object_new_object());

    json_add_text(request, "execute", command);
    g_autofree char *text =
        virDomainQemuAgentCommand(domain, json_format(request, false), timeout_s, 0);
    g_autoptr(json_object) reply = text ? json_tokener_parse(text) : NULL;
    json_object *result = NULL;

    if (!text) {
        virt_error_set(err, "the guest agent's %s failed", command);
        err->code = HALITE_UNSUPPORTED;
    } else if (!(result = json_object_object_get(reply, "return"))) {
        halite_error_set(err, HALITE_UNSUPPORTED, "the guest agent's answer is malformed");
    }
    return json_object_get(result);
}

enum agent_kind agent_kind_of(xmlDoc *doc)
{
    g_autofree char *probed = xml_text(doc, "/domain/processing-instruction('" PROBED "')");

    if (!agent_has_channel(doc)) {
        return AGENT_NO_CHANNEL;
    }
    return xml_find(doc, CHANNEL "/target[@state = 'disconnected']") ? AGENT_STOPPED
                                                                     : agent_kind_named(probed);
}

static bool allows(json_object *info, const char *name)
{
    JSON_FOR_EACH (command, info, "supported_commands") {
        if (json_is(command, "name", name)) {
            return json_flag(command, "enabled");
        }
    }
    return false;
}

enum agent_kind agent_probe(virDomain *domain, xmlDoc *live)
{
    g_autoptr(json_object) info =
        agent_is_connected(live) && virt_state(domain) == VIR_DOMAIN_RUNNING
            ? agent_call(domain, "guest-info", NULL, PROBE_TIMEOUT_S, IGNORE_ERROR)
            : NULL;

    if (!info) {
        return agent_kind_of(live);
    }
    /* No other system's agent has this command. */
    if (allows(info, "guest-get-devices")) {
        return AGENT_WINDOWS;
    }
    return allows(info, "guest-exec") && allows(info, "guest-exec-status") ? AGENT_USABLE
                                                                           : AGENT_NO_EXEC;
}

void agent_note_kind(xmlDoc *doc, enum agent_kind kind)
{
    if (kind != agent_kind_of(doc)) {
        xmlAddChild(xmlDocGetRootElement(doc),
                    xmlNewDocPI(doc, BAD_CAST PROBED, BAD_CAST kinds[kind].name));
    }
}

const char *agent_kind_name(enum agent_kind kind)
{
    return kinds[kind].name;
}

enum agent_kind agent_kind_named(const char *name)
{
    for (size_t i = 0; i < G_N_ELEMENTS(kinds); i++) {
        if (g_strcmp0(name, kinds[i].name) == 0) {
            return (enum agent_kind)i;
        }
    }
    return AGENT_USABLE;
}

bool agent_check_kind(enum agent_kind kind, struct halite_error *err)
{
    return !kinds[kind].obstacle ||
           halite_fail(err, HALITE_UNSUPPORTED, "%s", kinds[kind].obstacle);
}

/* Each question takes the guest's time, so the longer the wait has been, the fewer are asked. */
static bool pause_polling(int64_t since_us, int64_t least_ms, unsigned timeout_s,
                          struct halite_error *err)
{
    int64_t waited_ms = (g_get_monotonic_time() - since_us) / 1000;

    return waited_ms <= (int64_t)timeout_s * 1000
               ? interrupt_wait(-1, (int)CLAMP(waited_ms / 10, least_ms, MAX_POLL_MS), err)
               : halite_fail(err, HALITE_IO, "the guest took more than %u s", timeout_s);
}

/*
 * Whatever a command's timeout, libvirt gives the agent 5 s for the handshake before the first. A
 * guest whose memory is still arriving can need longer, and guest-exec is not safe to repeat.
 */
bool agent_await_handshake(virDomain *domain, struct halite_error *err)
{
    int64_t since_us = g_get_monotonic_time();

    do {
        int64_t asked_us = g_get_monotonic_time();
        g_autoptr(json_object) reply =
            agent_call(domain, "guest-ping", NULL, ANSWER_TIMEOUT_S, err);

        /* A failure that comes at once is no timeout, and the next command will report it. */
        if (reply || g_get_monotonic_time() - asked_us < G_USEC_PER_SEC) {
            return true;
        }
    } while (pause_polling(since_us, MIN_POLL_MS, ANSWER_TIMEOUT_S, err));
    return halite_fail_prefix(err, "the guest agent does not answer");
}

static json_object *launch(virDomain *domain, const struct agent_script *script,
                           struct halite_error *err)
{
    json_object *arguments = json_pair("path", json_object_new_string("/bin/sh"));
    json_object *words = json_add_array(arguments, "arg");
    g_autofree char *text =
        g_strconcat("PATH=$PATH:/usr/sbin:/usr/bin:/sbin:/bin\n", script->text, NULL);
    g_autofree char *input = g_base64_encode((const guchar *)text, strlen(text));

    /* As the shell's input, since the agent logs the arguments. */
    json_add_text(arguments, "input-data", input);
    json_object_array_add(words, json_object_new_string("-s"));
    json_object_array_add(words, json_object_new_string("--"));
    for (const char *const *word = script->arguments; word && *word; word++) {
        json_object_array_add(words, json_object_new_string(*word));
    }
    json_add_flag(arguments, "capture-output", true);
    return agent_call(domain, "guest-exec", arguments, ANSWER_TIMEOUT_S, err);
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
    int64_t asked_us = g_get_monotonic_time();
    g_autoptr(json_object) process =
        agent_await_handshake(domain, err) ? launch(domain, script, err) : NULL;
    int64_t since_us = g_get_monotonic_time();
    /* The agent logs each question, which a guest that is slow to answer feels the more. */
    int64_t least_ms = CLAMP((since_us - asked_us) / 1000 * 2, MIN_POLL_MS, SLOW_POLL_MS);

    while (process && pause_polling(since_us, least_ms, script->timeout_s, err)) {
        json_object *pid = json_object_new_uint64(json_count(process, "pid"));
        g_autoptr(json_object) status =
            agent_call(domain, "guest-exec-status", json_pair("pid", pid), ANSWER_TIMEOUT_S, err);

        if (!status) {
            err->code = HALITE_IO;
            return false;
        }
        if (json_flag(status, "exited")) {
            return conclude(status, output, err);
        }
    }
    return false;
}

bool agent_find_addresses(virDomain *domain, struct mac mac, int timeout_s,
                          struct ip_set *addresses, struct halite_error *err)
{
    g_autoptr(json_object) interfaces =
        agent_call(domain, "guest-network-get-interfaces", NULL, timeout_s, err);

    for (size_t i = 0; i < json_length(interfaces); i++) {
        json_object *interface = json_item(interfaces, i);

        JSON_FOR_EACH (entry, interface, "ip-addresses") {
            /* Windows adds the zone to a link-local address. */
            const char *text = json_text(entry, "ip-address");
            g_autofree char *address = g_strndup(text, strcspn(text, "%"));

            if (mac_equal(mac_parse(json_text(interface, "hardware-address")), mac)) {
                ip_set_add(addresses, ip_parse(address));
            }
        }
    }
    return interfaces;
}

bool agent_await_addresses(virDomain *domain, const char *mac, unsigned version, unsigned timeout_s,
                           GPtrArray *addresses, struct halite_error *err)
{
    int64_t since_us = g_get_monotonic_time();
    guint before = addresses->len;

    do {
        struct ip_set found = { 0 };

        if (!agent_find_addresses(domain, mac_parse(mac), ANSWER_TIMEOUT_S, &found, err)) {
            return false;
        }
        for (unsigned i = 0; i < found.count; i++) {
            struct ip_address address = found.addresses[i];

            if (address.length == (version == 4 ? 4 : 16) && !ip_is_link_local(address)) {
                g_ptr_array_add(addresses, g_strdup(ip_format(address).text));
            }
        }
    } while (addresses->len == before && pause_polling(since_us, MIN_POLL_MS, timeout_s, err));
    return addresses->len > before;
}
