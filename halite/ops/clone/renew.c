/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/clone/renew.h"

#include <errno.h>
#include <sodium.h>
#include <sys/random.h>

#include "halite/virt/agent.h"

enum {
    SEED_BYTES = 64,
    INSPECT_TIMEOUT_S = 60,
    MAX_TEXT_CHARACTERS = 160, /* Of the guest's, in a message. */
};

static const char script_text[] = {
#include "halite/ops/renew-script.inc"
};

static const char *const step_names[STEP_COUNT] = {
    [STEP_ENTROPY] = "entropy",
    [STEP_HOST_NAME] = "hostname",
    [STEP_MACHINE_ID] = "machine-id",
    [STEP_SSH_KEYS] = "ssh-keys",
    [STEP_MAC] = "mac",
    [STEP_SERVICES] = "services",
    [STEP_CLOCK] = "clock",
    [STEP_LEASE] = "lease",
    [STEP_HOOK] = "hook",
};

const char *clone_step_name(enum clone_step step)
{
    return step_names[step];
}

static char *shorten(const char *text)
{
    return g_utf8_substring(text, 0, MIN(g_utf8_strlen(text, -1), MAX_TEXT_CHARACTERS));
}

static void read_step(struct renew_report *report, const char *name, const char *complaint)
{
    for (size_t i = 0; i < STEP_COUNT; i++) {
        if (!g_str_equal(name, step_names[i])) {
            continue;
        }
        if (!complaint) {
            report->is_done[i] = true;
        } else if (!report->failures[i]) {
            report->failures[i] = shorten(*complaint ? complaint : "the guest gave no reason");
        }
    }
}

static void read_line(struct renew_report *report, const char *line, const char *complaint)
{
    g_auto(GStrv) words = g_strsplit(line, " ", 3);
    const char *word = words[0];
    guint count = g_strv_length(words);

    if (count == 2 && g_str_equal(word, "@done")) {
        read_step(report, words[1], NULL);
    } else if (count == 2 && g_str_equal(word, "@failed")) {
        read_step(report, words[1], complaint);
    } else if (count == 3 && g_str_equal(word, "@nic")) {
        unsigned version = *words[2] == '4' ? 4 : *words[2] == '6' ? 6 : 0;

        g_hash_table_insert(report->nics, g_strdup(words[1]), GUINT_TO_POINTER(version));
    } else if (count == 3 && g_str_equal(word, "@static")) {
        g_ptr_array_add(report->static_addresses, shorten(words[1]));
        report->static_file = report->static_file ?: shorten(words[2]);
    }
    report->unused_nics += g_str_equal(word, "@unused");
    report->has_pending |= g_str_equal(word, "@pending");
    report->has_hook |= g_str_equal(word, "@hook");
}

static struct renew_report *read_report(const char *output)
{
    struct renew_report *report = g_new0(struct renew_report, 1);
    g_auto(GStrv) lines = g_strsplit(output, "\n", -1);
    const char *complaint = "";

    report->nics = string_set_new();
    report->static_addresses = g_ptr_array_new_with_free_func(g_free);
    for (char **line = lines; *line; line++) {
        if (**line == '@') {
            read_line(report, *line, complaint);
            complaint = "";
        } else if (**line) {
            complaint = *line;
        }
    }
    return report;
}

struct renew_report *renew_run(virDomain *domain, const char *const *words, unsigned timeout_s,
                               struct halite_error *err)
{
    uint8_t seed[SEED_BYTES];
    char hex[2 * SEED_BYTES + 1];
    g_autofree char *output = NULL;

    if (getrandom(seed, sizeof(seed), 0) != sizeof(seed)) {
        return halite_fail_errno_null(err, errno, "cannot get random bytes");
    }
    g_autofree char *text = g_strdup_printf(
        "SEED=%s\n%s", sodium_bin2hex(hex, sizeof(hex), seed, sizeof(seed)), script_text);
    struct agent_script script = { text, words, timeout_s };

    return agent_run(domain, &script, &output, err) ? read_report(output) : NULL;
}

void renew_report_free(struct renew_report *report)
{
    if (report) {
        for (size_t i = 0; i < STEP_COUNT; i++) {
            g_free(report->failures[i]);
        }
        g_hash_table_unref(report->nics);
        g_ptr_array_unref(report->static_addresses);
        g_free(report->static_file);
        g_free(report);
    }
}

bool renew_check_static(const struct renew_report *report, xmlDoc *live, struct halite_error *err)
{
    return !report->static_file || !xml_find(live, "/domain/devices/interface[@type != 'user']") ||
           halite_fail(err, HALITE_UNSUPPORTED,
                       "%s sets the template's address, %s; use DHCP, or replace the address "
                       "in " CLONE_HOOK,
                       report->static_file, (char *)report->static_addresses->pdata[0]);
}

bool renew_inspect(virDomain *domain, xmlDoc *live, struct halite_error *err)
{
    AUTO(renew_report) *report =
        renew_run(domain, (const char *[]){ "inspect", NULL }, INSPECT_TIMEOUT_S, err);

    if (report && report->failures[STEP_ENTROPY]) {
        return halite_fail(err, HALITE_UNSUPPORTED, "%s", report->failures[STEP_ENTROPY]);
    }
    return report && (report->has_hook || renew_check_static(report, live, err));
}
