/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The command line of the domain commands. An option means the same in each that takes it. */
#ifndef HALITE_DOMAIN_OPTIONS_H
#define HALITE_DOMAIN_OPTIONS_H

#include <stdint.h>

#include "halite/cli/cli.h"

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
};

struct domain_request {
    const char *uri, *emulator, *codec, *restore, *overlay_dir; /* NULL unless given. */
    bool force, json, paused, running, trust_disks, no_verify, keep_clock, pid;
    uint32_t trace_ms;
    char **operands; /* Ends with NULL. */
};

struct domain_syntax {
    unsigned options;     /* Beyond --connect and --help. */
    const char *operands; /* As the usage line names them. */
    int min_operands, max_operands;
    bool guarded; /* Whether to run under interrupt_guard(). */
    bool (*run)(const struct domain_request *request, struct halite_error *err);
};

/* Parses the command line, runs the command and reports its failure. Returns the exit status. */
int run_domain_command(const struct command *command, const struct domain_syntax *syntax, int argc,
                       char **argv);

#define HELP_CONNECT                                                                               \
    "  -c, --connect URI      the libvirt to use (default: LIBVIRT_DEFAULT_URI, as virsh)\n"       \
    "  -h, --help             show this help\n"

#endif
