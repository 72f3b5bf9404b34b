/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The command line of the domain commands. An option means the same in each that takes it. */
#ifndef HALITE_CLI_OPTIONS_H
#define HALITE_CLI_OPTIONS_H

#include <stdint.h>

#include "halite/cli/cli.h"
#include "halite/ops/history/request.h"

enum domain_option {
    OPTION_FORCE = 1 << 0,
    OPTION_JSON = 1 << 1,
    OPTION_TRACE_MS = 1 << 2,
    OPTION_EMULATOR = 1 << 3,
    OPTION_CODEC = 1 << 4,
    OPTION_RESTORE = 1 << 5,
    OPTION_OVERLAY_DIR = 1 << 6,
    OPTION_PAUSED = 1 << 7,
    OPTION_RUNNING = 1 << 8,
    OPTION_TRUST_DISKS = 1 << 9,
    OPTION_NO_VERIFY = 1 << 10,
    OPTION_KEEP_CLOCK = 1 << 11,
    OPTION_PID = 1 << 12,
    OPTION_WAIT = 1 << 13,
    OPTION_NAME = 1 << 14,
    OPTION_DESCRIPTION = 1 << 15,
    OPTION_DRY_RUN = 1 << 16,
    OPTION_SKIP_DISK = 1 << 17,
    OPTION_NO_DIGEST = 1 << 18,
    OPTION_KEEP = 1 << 19, /* All of enum keep_rule. */
    OPTION_DISK_DIR = 1 << 20,
    OPTION_TRUST_DEFINITION = 1 << 21,
    OPTION_MOVE = 1 << 22,
    OPTION_CLONE = 1 << 23, /* --count, --ephemeral, --private, --finish and --watch. */
    OPTION_KEY_FILE = 1 << 24,
};

enum {
    MAX_CLONES = 1000 /* Of one command. */
};

/* For a command that pulls. */
#define OPTIONS_OF_PULL (OPTION_DISK_DIR | OPTION_TRUST_DEFINITION | OPTION_KEY_FILE)

struct domain_syntax {
    unsigned options;     /* Beyond --connect, --json and --help. */
    const char *operands; /* As the usage line names them. */
    int min_operands, max_operands;
    bool guarded; /* Whether to run under interrupt_guard(). */
    bool (*run)(const struct domain_request *request, struct halite_error *err);
    /* Optional: what is wrong with the options and operands together, or NULL. */
    const char *(*find_misuse)(const struct domain_request *request);
};

/* Parses the command line, runs the command and reports its failure. Returns the exit status. */
int run_domain_command(const struct command *command, const struct domain_syntax *syntax, int argc,
                       char **argv);

#define HELP_JSON "  --json                 print JSON, the stable form for scripts\n"
#define HELP_WAIT "  --wait                 return only when all lazy work is over\n"
#define HELP_KEY_FILE                                                                              \
    "  --key-file FILE        the key that the checkpoints at URL are encrypted with\n"
#define HELP_PULL                                                                                  \
    "  --disk-dir DIR         where disks from URL go (default: in the catalogue)\n"               \
    "  --trust-definition     accept a domain from URL that uses files, devices or QEMU\n"         \
    "                         arguments of this host\n" HELP_KEY_FILE
#define HELP_CONNECT                                                                               \
    "  -c, --connect URI      the libvirt to use (default: LIBVIRT_DEFAULT_URI, as virsh)\n"       \
    "  -h, --help             show this help\n"

#endif
