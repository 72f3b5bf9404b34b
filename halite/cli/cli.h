/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What the commands of the halite program share. */
#ifndef HALITE_CLI_H
#define HALITE_CLI_H

#include <getopt.h>
#include <stdio.h>

#include "halite/base/error.h"

enum {
    EXIT_MISUSE = 2
};

struct command {
    const char *name;
    const char *summary; /* One line, for `halite --help`. */
    const char *help;    /* Usage, options and examples, for `halite NAME --help`. */
    /* argv[0] is the command's name. Returns the exit status. */
    int (*run)(const struct command *command, int argc, char **argv);
};

/* Prints text that came from a file or a user, with control characters and bad UTF-8 escaped. */
void print_text(FILE *stream, const char *text);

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
