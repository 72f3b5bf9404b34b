/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The order matters. Entropy comes before anything that is made at random, and the machine id
 * before the NICs return, because DHCP clients derive from it the name that they are known by.
 */
#include "halite/ops/clone/finish.h"

#include <errno.h>
#include <string.h>
#include <sys/random.h>

#include "halite/job/interrupt.h"
#include "halite/virt/agent.h"
#include "halite/virt/clone-metadata.h"
#include "halite/virt/nics.h"

enum {
    SEED_BYTES = 64,
    MAX_HOST_NAME_BYTES = 63,
    STEP_TIMEOUT_S = 120,
    HOOK_TIMEOUT_S = 600,
    /* An agent shows that there is a system to answer. Without one, libvirt's own wait has to do.
     */
    UNPLUG_TIMEOUT_S = 60,
    BLIND_UNPLUG_TIMEOUT_S = 5,
};

/* Written bytes reach the generator only when it is reseeded, which RNDRESEEDCRNG asks for. */
static const char seed_script[] =
    "cat >/dev/urandom || exit\n"
    "if command -v perl >/dev/null; then\n"
    "    perl -e 'open(F, \">/dev/urandom\") && ioctl(F, 0x5207, 0) or die \"$!\\n\"'\n"
    "elif command -v python3 >/dev/null; then\n"
    "    python3 -c 'import fcntl; fcntl.ioctl(open(\"/dev/urandom\", \"w\"), 0x5207)'\n"
    "else\n"
    "    echo 'reseeding at once takes perl or python3 in the guest' >&2; exit 1\n"
    "fi";

static const char host_name_script[] =
    "read -r old </proc/sys/kernel/hostname\n"
    "echo \"$1\" >/proc/sys/kernel/hostname && echo \"$1\" >/etc/hostname || exit\n"
    "[ -f /etc/hosts ] && [ \"$old\" != localhost ] || exit 0\n"
    "hosts=$(awk -v old=\"$old\" -v new=\"$1\" '$1 ~ /^127\\./ {\n"
    "    for (i = 2; i <= NF; i++) if ($i == old) $i = new } 1' /etc/hosts) &&\n"
    "    printf '%s\\n' \"$hosts\" >/etc/hosts";

/* journald would go on writing under the old id, where journalctl no longer looks. */
static const char machine_id_script[] =
    "echo \"$1\" >/etc/machine-id || exit\n"
    "dbus=/var/lib/dbus/machine-id\n"
    "[ -L $dbus ] || [ ! -f $dbus ] || echo \"$1\" >$dbus\n"
    "[ ! -d /run/systemd/system ] || systemctl try-restart systemd-journald";

/* Prints the NICs' addresses, which are still the template's. */
static const char addresses_script[] =
    "ip -4 -o address show scope global | while read -r _ device _ address _; do\n"
    "    [ ! -e \"/sys/class/net/$device/device\" ] || echo \"${address%/*}\"\n"
    "done";

/* These have read the old machine id. */
static const char managers_script[] =
    "[ -d /run/systemd/system ] || exit 0\n"
    "for unit in systemd-networkd NetworkManager; do\n"
    "    ! systemctl -q is-active $unit || systemctl restart $unit || exit\n"
    "done";

/* A network manager sees the new NIC by itself; anything else has to be told. Prints its address.
 */
static const char lease_script[] =
    "await() { n=300; until \"$@\"; do [ $((n -= 1)) -gt 0 ] || return; sleep 0.1; done; }\n"
    "find_nic() {\n"
    "    for path in /sys/class/net/*; do\n"
    "        read -r mac <\"$path/address\" && [ \"$mac\" = \"$1\" ] && device=${path##*/} &&\n"
    "            return\n"
    "    done 2>/dev/null\n"
    "    false\n"
    "}\n"
    "find_address() {\n"
    "    find_nic \"$1\" && set -- $(ip -4 -o address show dev \"$device\" scope global) &&\n"
    "        [ $# -gt 0 ] && echo \"${4%/*}\"\n"
    "}\n"
    "has() { command -v \"$1\" >/dev/null; }\n"
    "runs() { [ -d /run/systemd/system ] && systemctl -q is-active \"$1\"; }\n"
    "await find_nic \"$1\" || { echo 'the guest has not found it' >&2; exit 1; }\n"
    "! has udevadm || udevadm settle --timeout=10\n"
    "find_nic \"$1\"\n"
    "if has ifquery && ifquery \"$device\"; then ifdown --force \"$device\"; ifup \"$device\"\n"
    "elif runs systemd-networkd || runs NetworkManager; then :\n"
    "elif ! ip link set \"$device\" up; then :\n"
    "elif has dhcpcd; then dhcpcd -n \"$device\"\n"
    "elif has dhclient; then dhclient -1 \"$device\"\n"
    "elif has udhcpc; then udhcpc -n -t 10 -i \"$device\"\n"
    "fi </dev/null >/dev/null 2>&1\n"
    "await find_address \"$1\" || { echo \"$device has no IPv4 address\" >&2; exit 1; }";

/* Through a file, since the agent would wait for any daemon that the hook leaves its output to. */
static const char hook_script[] = "[ -e " CLONE_HOOK " ] || exit 0\n"
                                  "log=/run/halite-clone-hook.log\n" CLONE_HOOK
                                  " \"$@\" </dev/null >$log 2>&1 && echo ran && exit\n"
                                  "echo \"it exited with $?: $(tail -n 1 $log)\" >&2; exit 1";

struct finishing {
    virDomain *domain;
    xmlDoc *live;
    struct finish *result;
    bool has_shell; /* As far as is known. */
};

void finish_init(struct finish *finish)
{
    finish->renewed = g_ptr_array_new_with_free_func(g_free);
    finish->addresses = g_ptr_array_new_with_free_func(g_free);
    finish->notes = g_ptr_array_new_with_free_func(g_free);
}

void finish_clear(struct finish *finish)
{
    g_clear_pointer(&finish->renewed, g_ptr_array_unref);
    g_clear_pointer(&finish->addresses, g_ptr_array_unref);
    g_clear_pointer(&finish->notes, g_ptr_array_unref);
}

#define note(f, ...) lines_add((f)->result->notes, __VA_ARGS__)

static void renewed(const struct finishing *f, const char *what)
{
    if (!g_ptr_array_find_with_equal_func(f->result->renewed, what, g_str_equal, NULL)) {
        g_ptr_array_add(f->result->renewed, g_strdup(what));
    }
}

static bool run(const struct finishing *f, const char *text, const char *argument, char **output,
                struct halite_error *err)
{
    struct agent_script script = { text, (const char *[]){ argument, NULL },
                                   .timeout_s = STEP_TIMEOUT_S };

    return agent_run(f->domain, &script, output, err);
}

static void note_no_shell(struct finishing *f, const char *why)
{
    f->has_shell = false;
    note(f, "its host name, machine id and addresses are the template's, and no hook has run: %s",
         why);
}

static void renew_entropy(struct finishing *f)
{
    uint8_t seed[SEED_BYTES];
    struct agent_script script = { seed_script, NULL, seed, sizeof(seed), STEP_TIMEOUT_S };
    struct halite_error err = { HALITE_UNSUPPORTED, 0, "no guest agent is running in it" };

    if (f->has_shell && getrandom(seed, sizeof(seed), 0) != sizeof(seed)) {
        halite_error_set_errno(&err, errno, "cannot get random bytes");
    } else if (f->has_shell && agent_run(f->domain, &script, NULL, &err)) {
        renewed(f, "entropy");
        return;
    }
    if (xml_find(f->live, "/domain/genid")) {
        note(f, "only its new generation id reseeds it, which takes Windows or Linux 5.18: %s",
             err.message);
    } else {
        note(f,
             "WARNING: it has not been reseeded, and draws the same random numbers as every "
             "other clone: %s; give the template <genid/> or a guest agent",
             err.message);
    }
    if (err.code == HALITE_UNSUPPORTED) {
        note_no_shell(f, err.message);
    }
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

static void renew_names(const struct finishing *f, const char *uuid)
{
    g_autofree char *host_name = host_name_of(f->domain, uuid);
    g_auto(GStrv) parts = g_strsplit(uuid, "-", -1);
    /* As systemd makes it on a KVM guest's first boot. */
    g_autofree char *machine_id = g_strjoinv("", parts);
    struct halite_error err;

    if (run(f, host_name_script, host_name, NULL, &err)) {
        renewed(f, "hostname");
    } else {
        note(f, "its host name may be the template's: %s", err.message);
    }
    if (run(f, machine_id_script, machine_id, NULL, &err)) {
        renewed(f, "machine-id");
    } else {
        note(f, "its machine id may be the template's: %s", err.message);
    }
}

static void renew_lease(const struct finishing *f, const char *mac, char **old_addresses)
{
    g_autofree char *address = NULL;
    struct halite_error err;

    if (!run(f, lease_script, mac, &address, &err)) {
        note(f, "NIC %s has no lease: %s", mac, err.message);
    } else if (!g_hostname_is_ip_address(address)) {
        note(f, "NIC %s has no lease: the guest names no address", mac);
    } else {
        bool is_own_network = !xml_find(f->live, "/domain/devices/interface[@type != 'user']");

        if (!is_own_network && g_strv_contains((const char *const *)old_addresses, address)) {
            note(f, "its address %s is the template's; use DHCP, or set one in " CLONE_HOOK,
                 address);
        } else {
            renewed(f, "lease");
        }
        g_ptr_array_add(f->result->addresses, g_steal_pointer(&address));
    }
}

/* Leaves in `nics` those that are out. */
static void unplug_all(const struct finishing *f, GPtrArray *nics)
{
    unsigned timeout_s = agent_is_connected(f->live) ? UNPLUG_TIMEOUT_S : BLIND_UNPLUG_TIMEOUT_S;
    struct halite_error err;

    for (guint i = nics->len; i-- > 0;) {
        g_autofree char *mac = xml_text(nics->pdata[i], "mac/@address");

        if (!nic_unplug(f->domain, nics->pdata[i], timeout_s, &err)) {
            note(f,
                 "NIC %s is cut off, since the guest still has the template's MAC: %s; shut the "
                 "clone down and start it",
                 mac, err.message);
            g_ptr_array_remove_index(nics, i);
        }
    }
}

static bool renew_nics(const struct finishing *f, struct halite_error *err)
{
    g_autoptr(GPtrArray) nics = mark_find_links(f->live);
    g_autofree char *listed = NULL;
    guint count = nics->len;

    if (count && f->has_shell) {
        run(f, addresses_script, NULL, &listed, err);
    }
    g_auto(GStrv) old_addresses = g_strsplit(listed ?: "", "\n", -1);

    unplug_all(f, nics);
    if (nics->len && f->has_shell && !run(f, managers_script, NULL, NULL, err)) {
        note(f, "it may ask for the template's lease: %s", err->message);
    }
    FOR_EACH (xmlNode, nic, nics) {
        if (!nic_plug(f->domain, nic, err)) {
            return false;
        }
    }
    if (count && nics->len == count) {
        renewed(f, "mac");
    }
    /* A guest that had no address is not waited for. */
    for (guint i = 0; *old_addresses && i < nics->len; i++) {
        g_autofree char *mac = xml_text(nics->pdata[i], "mac/@address");

        renew_lease(f, mac, old_addresses);
    }
    return true;
}

static bool run_hook(const struct finishing *f, const char *uuid, struct halite_error *err)
{
    g_autofree char *label = xml_text(f->live, CLONE_MARK "/@template"), *output = NULL;
    struct agent_script script = {
        hook_script, (const char *[]){ virDomainGetName(f->domain), uuid, label, NULL },
        .timeout_s = HOOK_TIMEOUT_S
    };

    if (!agent_run(f->domain, &script, &output, err)) {
        return halite_fail_prefix(err, "its " CLONE_HOOK " failed");
    }
    if (*output) {
        renewed(f, "hook");
    }
    return true;
}

bool finish_clone(virDomain *domain, bool keeps_clock, struct finish *finish,
                  struct halite_error *err)
{
    g_autoptr(xmlDoc) live = agent_await(domain, err);
    struct finishing f = { domain, live, finish, live && agent_is_connected(live) };
    struct virt_uuid uuid = virt_uuid(domain);

    if (!live) {
        return false;
    }
    renew_entropy(&f);
    if (!keeps_clock && agent_set_clock(domain, err)) {
        renewed(&f, "clock");
    } else if (!keeps_clock) {
        note(&f, "its clock is behind: %s", err->message);
    }
    if (f.has_shell) {
        renew_names(&f, uuid.text);
    }
    return interrupt_check(err) && renew_nics(&f, err) &&
           (!f.has_shell || run_hook(&f, uuid.text, err)) && interrupt_check(err) &&
           (virt_is_active(domain) || halite_fail(err, HALITE_IO, "it has stopped"));
}
