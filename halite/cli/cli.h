/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What the commands of the halite program share. */
#ifndef HALITE_CLI_H
#define HALITE_CLI_H

#include <getopt.h>
#include <stdio.h>

#include "halite/cli/command.h"

enum {
    EXIT_MISUSE = 2
};

/* These print to stderr and return the exit status. */
int report_failure(const struct halite_error *err);
int report_misuse(const struct command *command, const char *format, ...) HALITE_PRINTF(2);

/*
 * Takes any --connect from before the command's name, as virsh does, and makes it libvirt's
 * default. Returns how many words that was, or -1 after reporting misuse.
 */
int take_connection(int argc, char **argv);

/*
 * For what getopt_long() returns that the command does not handle itself: 'h' prints the help,
 * and anything else is misuse. The option string must start with ':'.
 */
int finish_options(const struct command *command, const struct option *options, int option,
                   char **argv);

#endif
