/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/options.h"

#include <getopt.h>
#include <string.h>

#include "halite/job/interrupt.h"
#include "halite/virt/connection.h"

enum {
    MAX_TRACE_MS = 3600 * 1000,
    MAX_KEEP = 1000 * 1000,
    GO_ON = -1
};

/* Keeps the values of long options apart from the letters of short ones. */
#define LONG(option) ((__builtin_ctz(option) + 1) << 8)
#define OPTION_OF(value) (1U << (((value) >> 8) - 1))
#define LONG_KEEP(rule) (LONG(OPTION_KEEP) + (rule))

enum {
    LONG_COUNT = LONG(OPTION_CLONE),
    LONG_EPHEMERAL,
    LONG_PRIVATE,
    LONG_FINISH,
};

static const struct option all_options[] = {
    { "connect", required_argument, NULL, 'c' },
    { "help", no_argument, NULL, 'h' },
    { "force", no_argument, NULL, LONG(OPTION_FORCE) },
    { "json", no_argument, NULL, LONG(OPTION_JSON) },
    { "trace-ms", required_argument, NULL, LONG(OPTION_TRACE_MS) },
    { "emulator", required_argument, NULL, LONG(OPTION_EMULATOR) },
    { "codec", required_argument, NULL, LONG(OPTION_CODEC) },
    { "restore", required_argument, NULL, LONG(OPTION_RESTORE) },
    { "overlay-dir", required_argument, NULL, LONG(OPTION_OVERLAY_DIR) },
    { "paused", no_argument, NULL, LONG(OPTION_PAUSED) },
    { "running", no_argument, NULL, LONG(OPTION_RUNNING) },
    { "trust-disks", no_argument, NULL, LONG(OPTION_TRUST_DISKS) },
    { "no-verify", no_argument, NULL, LONG(OPTION_NO_VERIFY) },
    { "keep-clock", no_argument, NULL, LONG(OPTION_KEEP_CLOCK) },
    { "pid", no_argument, NULL, LONG(OPTION_PID) },
    { "wait", no_argument, NULL, LONG(OPTION_WAIT) },
    { "name", required_argument, NULL, LONG(OPTION_NAME) },
    { "description", required_argument, NULL, LONG(OPTION_DESCRIPTION) },
    { "dry-run", no_argument, NULL, LONG(OPTION_DRY_RUN) },
    { "skip-disk", required_argument, NULL, LONG(OPTION_SKIP_DISK) },
    { "no-digest", no_argument, NULL, LONG(OPTION_NO_DIGEST) },
    { "keep-last", required_argument, NULL, LONG_KEEP(KEEP_LAST) },
    { "keep-hourly", required_argument, NULL, LONG_KEEP(KEEP_HOURLY) },
    { "keep-daily", required_argument, NULL, LONG_KEEP(KEEP_DAILY) },
    { "keep-weekly", required_argument, NULL, LONG_KEEP(KEEP_WEEKLY) },
    { "keep-monthly", required_argument, NULL, LONG_KEEP(KEEP_MONTHLY) },
    { "keep-yearly", required_argument, NULL, LONG_KEEP(KEEP_YEARLY) },
    { "move", no_argument, NULL, LONG(OPTION_MOVE) },
    { "disk-dir", required_argument, NULL, LONG(OPTION_DISK_DIR) },
    { "trust-definition", no_argument, NULL, LONG(OPTION_TRUST_DEFINITION) },
    { "count", required_argument, NULL, LONG_COUNT },
    { "ephemeral", no_argument, NULL, LONG_EPHEMERAL },
    { "private", no_argument, NULL, LONG_PRIVATE },
    { "finish", no_argument, NULL, LONG_FINISH },
    { "key-file", required_argument, NULL, LONG(OPTION_KEY_FILE) },
};

static int take_choice(const struct command *command, const char *option, const char *choices,
                       const char **value)
{
    g_auto(GStrv) words = g_strsplit(choices, ", ", -1);

    if (!g_strv_contains((const char *const *)words, optarg)) {
        return report_misuse(command, "%s takes one of %s, not '%s'", option, choices, optarg);
    }
    *value = optarg;
    return GO_ON;
}

static int take_number(const struct command *command, const char *what, unsigned least,
                       unsigned most, uint32_t *number)
{
    g_autofree char *text = g_strstrip(g_strdup(optarg));
    guint64 value;

    if (!g_ascii_string_to_unsigned(text, 10, least, most, &value, NULL)) {
        return report_misuse(command, "%s from %u to %u, not '%s'", what, least, most, optarg);
    }
    *number = value;
    return GO_ON;
}

static int take_option(const struct command *command, const struct option *options, int option,
                       char **argv, struct domain_request *request)
{
    switch (option) {
    case 'c':
        request->uri = optarg;
        break;
    case LONG(OPTION_FORCE):
        request->force = true;
        break;
    case LONG(OPTION_JSON):
        request->json = true;
        break;
    case LONG(OPTION_PAUSED):
        request->paused = true;
        break;
    case LONG(OPTION_RUNNING):
        request->running = true;
        break;
    case LONG(OPTION_TRUST_DISKS):
        request->trust_disks = true;
        break;
    case LONG(OPTION_NO_VERIFY):
        request->no_verify = true;
        break;
    case LONG(OPTION_KEEP_CLOCK):
        request->keep_clock = true;
        break;
    case LONG(OPTION_PID):
        request->pid = true;
        break;
    case LONG(OPTION_WAIT):
        request->wait = true;
        break;
    case LONG(OPTION_DRY_RUN):
        request->dry_run = true;
        break;
    case LONG(OPTION_NO_DIGEST):
        request->no_digest = true;
        break;
    case LONG(OPTION_TRUST_DEFINITION):
        request->trust_definition = true;
        break;
    case LONG(OPTION_MOVE):
        request->move = true;
        break;
    case LONG_EPHEMERAL:
        request->ephemeral = true;
        break;
    case LONG_PRIVATE:
        request->is_private = true;
        break;
    case LONG_FINISH:
        request->finish = true;
        break;
    case LONG_COUNT:
        return take_number(command, "--count takes a whole number", 1, MAX_CLONES, &request->count);
    case LONG(OPTION_NAME):
        request->name = optarg;
        break;
    case LONG(OPTION_DESCRIPTION):
        request->description = optarg;
        break;
    case LONG(OPTION_KEY_FILE):
        request->key_file = optarg;
        break;
    case LONG(OPTION_DISK_DIR):
        request->disk_dir = optarg;
        break;
    case LONG(OPTION_SKIP_DISK):
        request->skip_disks[g_strv_length((char **)request->skip_disks)] = optarg;
        break;
    case LONG(OPTION_EMULATOR):
        request->emulator = optarg;
        break;
    case LONG(OPTION_OVERLAY_DIR):
        request->overlay_dir = optarg;
        break;
    case LONG(OPTION_TRACE_MS):
        return take_number(command, "--trace-ms takes whole milliseconds", 0, MAX_TRACE_MS,
                           &request->trace_ms);
    case LONG_KEEP(KEEP_LAST)... LONG_KEEP(KEEP_YEARLY):
        return take_number(command, "the --keep options take a whole number", 0, MAX_KEEP,
                           &request->keep[option - LONG_KEEP(KEEP_LAST)]);
    case LONG(OPTION_CODEC):
        return take_choice(command, "--codec", "auto, lz4, zlib, zstd, none", &request->codec);
    case LONG(OPTION_RESTORE):
        return take_choice(command, "--restore", "auto, lazy, eager", &request->restore);
    default:
        return finish_options(command, options, option, argv);
    }
    return GO_ON;
}

static int take_operands(const struct command *command, const struct domain_syntax *syntax,
                         int count, char **operands)
{
    if (count < syntax->min_operands) {
        return report_misuse(command, "%s needs %s", command->name, syntax->operands);
    }
    if (count > syntax->max_operands) {
        return report_misuse(command, "unexpected argument '%s'", operands[syntax->max_operands]);
    }
    if (g_strv_contains((const char *const *)operands, "")) {
        return report_misuse(command, "an argument is empty");
    }
    return GO_ON;
}

static int parse(const struct command *command, const struct domain_syntax *syntax, int argc,
                 char **argv, struct domain_request *request)
{
    struct option options[G_N_ELEMENTS(all_options) + 1] = { 0 };
    unsigned taken = syntax->options | OPTION_JSON;
    int option;

    for (size_t i = 0, count = 0; i < G_N_ELEMENTS(all_options); i++) {
        if (all_options[i].val < LONG(1) || OPTION_OF(all_options[i].val) & taken) {
            options[count++] = all_options[i];
        }
    }
    while ((option = getopt_long(argc, argv, ":c:h", options, NULL)) != -1) {
        int status = take_option(command, options, option, argv, request);

        if (status != GO_ON) {
            return status;
        }
    }
    if (request->paused && request->running) {
        return report_misuse(command, "--paused and --running exclude each other");
    }
    request->operands = argv + optind;
    int status = take_operands(command, syntax, argc - optind, request->operands);
    const char *misuse =
        status == GO_ON && syntax->find_misuse ? syntax->find_misuse(request) : NULL;

    return misuse ? report_misuse(command, "%s", misuse) : status;
}

int run_domain_command(const struct command *command, const struct domain_syntax *syntax, int argc,
                       char **argv)
{
    g_autofree const char **skip_disks = g_new0(const char *, argc);
    struct domain_request request = { .trace_ms = DEFAULT_TRACE_MS, .skip_disks = skip_disks };
    struct halite_error err;
    int status = parse(command, syntax, argc, argv, &request);

    if (status != GO_ON) {
        return status;
    }
    if ((syntax->guarded && !interrupt_guard(&err)) || !syntax->run(&request, &err)) {
        return report_failure(&err);
    }
    return EXIT_SUCCESS;
}
