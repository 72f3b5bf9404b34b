/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A clone's links are down until one script has replaced all that its guest could be known by on
 * the network. So whatever the guest sends in the template's name, a DHCPRELEASE for one, is lost.
 */
#include "halite/ops/clone/finish.h"

#include <inttypes.h>

#include "halite/job/interrupt.h"
#include "halite/virt/agent.h"
#include "halite/virt/clock.h"
#include "halite/virt/clone-metadata.h"
#include "halite/virt/interfaces.h"
#include "halite/virt/nics.h"

enum {
    MAX_HOST_NAME_BYTES = 63,
    SCRIPT_TIMEOUT_S = 600,
    /* Enough for a DHCP client that has backed off to a minute to try twice more. */
    LEASE_TIMEOUT_S = 180,
    /* An agent shows that there is a system to answer. */
    UNPLUG_TIMEOUT_S = 60,
    BLIND_UNPLUG_TIMEOUT_S = 5,
    CLOCK_TOLERANCE_US = 100 * 1000,
};

static const char *const consequences[STEP_COUNT] = {
    [STEP_ENTROPY] = "it may draw the same random numbers as other clones",
    [STEP_HOST_NAME] = "its host name may be the template's",
    [STEP_MACHINE_ID] = "its machine id may be the template's",
    [STEP_SSH_KEYS] = "its SSH host keys may be the template's",
    [STEP_MAC] = "it has not taken its own MAC addresses",
    [STEP_SERVICES] = "its services may still use the template's keys and DHCP client id",
    [STEP_CLOCK] = "its clock is behind",
    [STEP_LEASE] = "it has no address of its own",
    [STEP_HOOK] = ("its " CLONE_HOOK " failed"),
};

struct finishing {
    virDomain *domain;
    xmlDoc *live;
    const struct clone_options *options;
    struct finish *result;
    GHashTable *reservations; /* By MAC. */
};

void finish_init(struct finish *finish)
{
    finish->renewed = g_ptr_array_new_with_free_func(g_free);
    finish->failed = g_ptr_array_new_with_free_func(g_free);
    finish->addresses = g_ptr_array_new_with_free_func(g_free);
    finish->notes = g_ptr_array_new_with_free_func(g_free);
}

void finish_clear(struct finish *finish)
{
    g_clear_pointer(&finish->renewed, g_ptr_array_unref);
    g_clear_pointer(&finish->failed, g_ptr_array_unref);
    g_clear_pointer(&finish->addresses, g_ptr_array_unref);
    g_clear_pointer(&finish->notes, g_ptr_array_unref);
}

bool finish_check_template(const struct clone_template *t, const struct clone_options *options,
                           struct halite_error *err)
{
    enum agent_kind agent =
        t->file ? agent_kind_of(t->file->doc) : agent_probe(t->history->domain, t->history->live);
    struct halite_error why;

    return options->paused || options->allows_duplicates || agent_check_kind(agent, &why) ||
           halite_fail(err, HALITE_UNSUPPORTED,
                       "clones of %s would share its keys and random numbers: %s. %s "
                       "--" ALLOW_DUPLICATES,
                       t->label, why.message,
                       agent == AGENT_WINDOWS ? "To accept that, use"
                       : t->file              ? "Then take a new checkpoint; or use"
                                              : "Or use");
}

static enum agent_kind agent_of_template(xmlDoc *live)
{
    g_autofree char *name = xml_text(live, CLONE_MARK "/@agent");

    return agent_has_channel(live) ? agent_kind_named(name) : AGENT_NO_CHANNEL;
}

bool finish_check_paused(xmlDoc *live, const struct clone_options *options,
                         struct halite_error *err)
{
    struct halite_error why;

    return options->allows_duplicates || agent_check_kind(agent_of_template(live), &why) ||
           halite_fail(err, HALITE_UNSUPPORTED,
                       "it stays paused, since it would share its template's keys and random "
                       "numbers: %s. To resume it as it is, use --" ALLOW_DUPLICATES,
                       why.message);
}

/* A step that has failed once has failed. */
static void record(const struct finishing *f, enum clone_step step, bool is_done)
{
    const char *name = clone_step_name(step);
    guint at;

    if (g_ptr_array_find_with_equal_func(f->result->failed, name, g_str_equal, NULL)) {
        return;
    }
    if (g_ptr_array_find_with_equal_func(f->result->renewed, name, g_str_equal, &at)) {
        g_ptr_array_remove_index(f->result->renewed, at);
    }
    g_ptr_array_add(is_done ? f->result->renewed : f->result->failed, g_strdup(name));
}

/* Returns whether the clone goes on without that step. `why` may be in `err`. */
static bool tolerate(const struct finishing *f, enum clone_step step, const char *why,
                     struct halite_error *err)
{
    g_autofree char *text = g_strdup_printf("%s: %s", consequences[step], why);

    record(f, step, false);
    if (!interrupt_check(err)) {
        return false;
    }
    if (step == STEP_HOOK) {
        return halite_fail(err, HALITE_IO, "%s", text);
    }
    if (step != STEP_CLOCK && !f->options->allows_duplicates) {
        return halite_fail(err, HALITE_IO, "%s (--" ALLOW_DUPLICATES " accepts such a clone)",
                           text);
    }
    g_ptr_array_add(f->result->notes, g_steal_pointer(&text));
    return true;
}

/* All the steps are recorded, whichever fails the clone. */
static bool take_report(const struct finishing *f, const struct renew_report *report,
                        struct halite_error *err)
{
    bool goes_on = true;

    for (enum clone_step step = 0; step < STEP_COUNT; step++) {
        if (report->failures[step]) {
            goes_on &= tolerate(f, step, report->failures[step], goes_on ? err : IGNORE_ERROR);
        } else if (report->is_done[step]) {
            record(f, step, true);
        }
    }
    return goes_on;
}

static bool run_step(const struct finishing *f, enum clone_step step, const char *const *words,
                     struct halite_error *err)
{
    AUTO(renew_report) *report = renew_run(f->domain, words, SCRIPT_TIMEOUT_S, err);

    return report ? take_report(f, report, err) : tolerate(f, step, err->message, err);
}

/* One label of a DNS name. */
static char *host_name_of(virDomain *domain, const char *uuid)
{
    g_autofree char *ascii = g_str_to_ascii(virDomainGetName(domain), "C");
    GString *name = g_string_new(NULL);

    for (const char *at = ascii; *at && name->len < MAX_HOST_NAME_BYTES; at++) {
        if (g_ascii_isalnum(*at) || (name->len && name->str[name->len - 1] != '-')) {
            g_string_append_c(name, g_ascii_isalnum(*at) ? g_ascii_tolower(*at) : '-');
        }
    }
    if (name->len && name->str[name->len - 1] == '-') {
        g_string_truncate(name, name->len - 1);
    }
    return g_string_free(name->len ? name : g_string_assign(name, uuid), false);
}

/*
 * The agent's own command also runs hwclock, which waits for the next second. That is needless
 * where the RTC follows the host's clock, as it does by default.
 */
static bool script_sets_clock(const struct finishing *f)
{
    return !f->options->keep_clock &&
           !xml_find(f->live, "/domain/clock/timer[@name = 'rtc']/@track");
}

static struct renew_report *renew_guest(const struct finishing *f, struct halite_error *err)
{
    struct virt_uuid uuid = virt_uuid(f->domain);
    g_autofree char *host_name = host_name_of(f->domain, uuid.text);
    g_auto(GStrv) parts = g_strsplit(uuid.text, "-", -1);
    /* As systemd makes it on a KVM guest's first boot. */
    g_autofree char *machine_id = g_strjoinv("", parts);

    if (!agent_check_kind(agent_kind_of(f->live), err) || !agent_await_handshake(f->domain, err)) {
        return NULL;
    }
    int64_t lag_us = script_sets_clock(f) ? clock_measure_lag(f->domain) : 0;
    g_autofree char *lag = lag_us > 0
                               ? g_strdup_printf("%" PRId64 ".%06" PRId64, lag_us / G_USEC_PER_SEC,
                                                 lag_us % G_USEC_PER_SEC)
                               : NULL;

    return renew_run(f->domain, (const char *[]){ "renew", host_name, machine_id, lag, NULL },
                     SCRIPT_TIMEOUT_S, err);
}

static bool set_clock(const struct finishing *f, struct halite_error *err)
{
    if (f->options->keep_clock) {
        return true;
    }
    if (!clock_set(f->domain, err)) {
        return tolerate(f, STEP_CLOCK, err->message, err);
    }
    record(f, STEP_CLOCK, true);
    return true;
}

static bool run_hook(const struct finishing *f, struct halite_error *err)
{
    g_autofree char *label = xml_text(f->live, CLONE_MARK "/@template");
    struct virt_uuid uuid = virt_uuid(f->domain);

    return run_step(f, STEP_HOOK,
                    (const char *[]){ "hook", virDomainGetName(f->domain), uuid.text, label, NULL },
                    err);
}

/* Not every date takes a relative time. */
static bool check_clock(const struct finishing *f, struct halite_error *err)
{
    int64_t lag_us = script_sets_clock(f) ? clock_measure_lag(f->domain) : INT64_MIN;

    if (lag_us > -CLOCK_TOLERANCE_US && lag_us < CLOCK_TOLERANCE_US) {
        record(f, STEP_CLOCK, true);
        return true;
    }
    return set_clock(f, err);
}

/* Two guests with one address would both be cut off, so the hook's turn comes before the links'. */
static bool replace_static(const struct finishing *f, struct renew_report *report,
                           struct halite_error *err)
{
    if (renew_check_static(report, f->live, err)) {
        return true;
    }
    if (!report->has_hook) {
        return tolerate(f, STEP_LEASE, err->message, err);
    }
    report->has_hook = false;
    if (!run_hook(f, err)) {
        return false;
    }
    g_autoptr(GStrvBuilder) builder = g_strv_builder_new();

    g_strv_builder_add(builder, "check_static");
    FOR_EACH (char, address, report->static_addresses) {
        g_strv_builder_add(builder, address);
    }
    g_auto(GStrv) words = g_strv_builder_end(builder);
    AUTO(renew_report) *after =
        renew_run(f->domain, (const char *const *)words, SCRIPT_TIMEOUT_S, err);

    return (after && renew_check_static(after, f->live, err)) ||
           tolerate(f, STEP_LEASE, err->message, err);
}

static bool has_mac(const struct renew_report *report, xmlNode *nic)
{
    g_autofree char *mac = xml_text(nic, "mac/@address");

    return g_hash_table_contains(report->nics, mac);
}

static void prepare_nics(const struct finishing *f)
{
    g_autoptr(GPtrArray) nics = mark_find_links(f->live);

    FOR_EACH (xmlNode, nic, nics) {
        g_hash_table_insert(f->reservations, xml_text(nic, "mac/@address"),
                            nic_prepare(f->domain, nic));
    }
}

/* libvirt would show a lease that no guest takes up as that guest's address. */
static void request_leases(const struct finishing *f, const struct renew_report *report)
{
    FOR_EACH_KEY (mac, report->static_file ? NULL : f->reservations) {
        const struct reservation *reservation = g_hash_table_lookup(f->reservations, mac);

        if (reservation && GPOINTER_TO_UINT(g_hash_table_lookup(report->nics, mac)) == 4) {
            reservation_request(reservation, mac_parse(mac));
        }
    }
}

static bool connect_nics(const struct finishing *f, const struct renew_report *report,
                         struct halite_error *err)
{
    g_autoptr(GPtrArray) nics = mark_find_links(f->live);
    unsigned missing = 0;

    FOR_EACH (xmlNode, nic, nics) {
        missing += !has_mac(report, nic);
    }
    /* Which NICs have no driver is not known, only how many. */
    bool is_safe = missing <= report->unused_nics;

    if (!is_safe && !tolerate(f, STEP_MAC,
                              "the guest shows no interface with the MAC of one of its NICs, which "
                              "stays cut off until the clone is shut down and started",
                              err)) {
        return false;
    }
    request_leases(f, report);
    FOR_EACH (xmlNode, nic, nics) {
        if ((is_safe || has_mac(report, nic)) && !nic_connect(f->domain, nic, err)) {
            return false;
        }
    }
    return true;
}

static bool await_leases(const struct finishing *f, const struct renew_report *report,
                         struct halite_error *err)
{
    g_autoptr(xmlDoc) live = xml_of_domain(f->domain, 0, err);

    XML_FOR_EACH (nic, live, CONNECTED_INTERFACES) {
        g_autofree char *mac = xml_text(nic, "mac/@address");
        unsigned version = GPOINTER_TO_UINT(g_hash_table_lookup(report->nics, mac));

        if (!version) {
            continue;
        }
        if (agent_await_addresses(f->domain, mac, version, LEASE_TIMEOUT_S, f->result->addresses,
                                  err)) {
            record(f, STEP_LEASE, true);
            continue;
        }
        g_autofree char *why = g_strdup_printf(
            "NIC %s got none (%s); check the network's DHCP server", mac, err->message);

        if (!tolerate(f, STEP_LEASE, why, err)) {
            return false;
        }
    }
    return live;
}

/* Without a script, a guest reads a NIC's MAC only when that is plugged. */
static bool replug_nics(const struct finishing *f, struct halite_error *err)
{
    g_autoptr(GPtrArray) nics = mark_find_links(f->live);
    unsigned timeout_s = agent_is_connected(f->live) ? UNPLUG_TIMEOUT_S : BLIND_UNPLUG_TIMEOUT_S;

    FOR_EACH (xmlNode, nic, nics) {
        if (nic_unplug(f->domain, nic, timeout_s, err)) {
            if (!nic_plug(f->domain, nic, err)) {
                return false;
            }
            record(f, STEP_MAC, true);
            continue;
        }
        g_autofree char *why = g_strdup_printf(
            "%s, so it stays cut off until the clone is shut down and started", err->message);

        if (!tolerate(f, STEP_MAC, why, err)) {
            return false;
        }
    }
    return true;
}

/* `err` says why the script has not run. */
static bool finish_from_outside(const struct finishing *f, struct halite_error *err)
{
    if (!tolerate(f, STEP_ENTROPY, err->message, err)) {
        return false;
    }
    for (enum clone_step step = STEP_HOST_NAME; step <= STEP_SSH_KEYS; step++) {
        record(f, step, false);
    }
    lines_add(f->result->notes,
              "its host name, machine id and keys are the template's, and no hook has run");
    if (xml_find(f->live, "/domain/genid")) {
        lines_add(f->result->notes,
                  "its new generation id reseeds Windows, and Linux only if that has the vmgenid "
                  "driver, which Debian's cloud kernel lacks");
    }
    return set_clock(f, err) && replug_nics(f, err);
}

static bool finish_from_inside(const struct finishing *f, struct renew_report *report,
                               struct halite_error *err)
{
    return take_report(f, report, err) && check_clock(f, err) && replace_static(f, report, err) &&
           connect_nics(f, report, err) &&
           (!report->has_pending ||
            run_step(f, STEP_LEASE, (const char *[]){ "connect", NULL }, err)) &&
           await_leases(f, report, err) && (!report->has_hook || run_hook(f, err));
}

bool finish_clone(virDomain *domain, const struct clone_options *options, struct finish *finish,
                  struct halite_error *err)
{
    g_autoptr(xmlDoc) live = agent_await(domain, err);
    g_autoptr(GHashTable) reservations =
        g_hash_table_new_full(g_str_hash, g_str_equal, g_free, (GDestroyNotify)reservation_free);
    struct finishing f = { domain, live, options, finish, reservations };

    if (!live) {
        return false;
    }
    prepare_nics(&f);
    AUTO(renew_report) *report = renew_guest(&f, err);

    return (report ? finish_from_inside(&f, report, err) : finish_from_outside(&f, err)) &&
           interrupt_check(err) &&
           (virt_is_active(domain) || halite_fail(err, HALITE_IO, "it has stopped"));
}
