/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A command of the halite program: its syntax as data, and a function that calls and prints. */
#ifndef HALITE_CLI_COMMAND_H
#define HALITE_CLI_COMMAND_H

#include "halite/cli/print.h"
#include "halite/remote/storage/bandwidth.h"

/* One of the pointers is set. What it points to keeps its value unless the option is given. */
struct command_option {
    const char *name;
    const char *value_name; /* As in "--name=NAME". */
    const char *help;       /* One short line. */
    bool *flag;
    const char **text;
    const char *const **texts; /* May be repeated. They end with NULL. */
    uint32_t *number;
    uint64_t *size;
    uint32_t least, most; /* Of a number. A size has only the first. */
    const char *choices;  /* Such as "auto, lazy, eager". A number gets the index. */
    char letter;
};

/* What every command takes. */
extern struct common_options {
    const char *uri; /* Or NULL. */
    bool json;
} common;

struct command {
    const char *summary;  /* One line, for `halite --help`. */
    const char *operands; /* As in the usage line: "[NAME]" is optional, and "NAME..." repeats. */
    const char *description, *examples;
    const struct command_option *options; /* They end with one of zeros. May be NULL. */

    /* It changes a domain or a store, and an interrupt has it finish or undo that. */
    bool is_job;

    /* Optional: what is wrong with the options and operands together, or NULL. */
    const char *(*find_misuse)(char **operands);

    /* If it fails with HALITE_OK, what it has printed says why. */
    bool (*run)(char **operands, struct halite_error *err);
};

/* Options that mean the same in several commands. Each takes a pointer. */
#define WAIT_OPTION(to)                                                                            \
    {                                                                                              \
        "wait", .help = "return only when all lazy work is over", .flag = (to)                     \
    }
#define KEY_FILE_OPTION(to)                                                                        \
    {                                                                                              \
        "key-file", "FILE", "the key that the checkpoints at URL are encrypted with", .text = (to) \
    }

#define BWLIMIT_OPTION                                                                             \
    {                                                                                              \
        "bwlimit", "SIZE", "move at most so many bytes per second to or from URL, such as 10M",    \
            .size = &halite_bandwidth_limit, .least = HALITE_LEAST_BANDWIDTH                       \
    }

/* For a struct pull_options. */
/* clang-format off */
#define PULL_OPTIONS(to)                                                                           \
    { "disk-dir", "DIR", "where disks from URL go (default: in the catalogue)",                    \
      .text = &(to)->disk_dir },                                                                   \
    { "trust-definition", .help = "accept a domain from URL that uses host files or devices",      \
      .flag = &(to)->trust_definition },                                                           \
    KEY_FILE_OPTION(&(to)->key_file)

/* For the counts of halite_retention_expired(). */
#define KEEP_RULE(to, index) .number = &(to)[index], .most = 1000 * 1000
#define KEEP_OPTIONS(name, to, keep)                                                               \
    { name "-last", "N", keep " the newest N", KEEP_RULE(to, 0) },                                 \
    { name "-hourly", "N", keep " the newest of each of the last N hours that have one",           \
      KEEP_RULE(to, 1) },                                                                          \
    { name "-daily", "N", "the same for days", KEEP_RULE(to, 2) },                                 \
    { name "-weekly", "N", "the same for weeks", KEEP_RULE(to, 3) },                               \
    { name "-monthly", "N", "the same for months", KEEP_RULE(to, 4) },                             \
    { name "-yearly", "N", "the same for years", KEEP_RULE(to, 5) }

/* For a struct checkpoint_request, or a struct schedule. */
#define DISKS_OPTIONS(to)                                                                          \
    { "skip-disk", "TARGET", "leave this disk out, so that a restore keeps it as it is",           \
      .texts = &(to)->skip_disks },                                                                \
    { "disks-only", .help = "leave out memory, and have the guest agent quiesce the disks",        \
      .flag = &(to)->disks_only },                                                                 \
    { "no-quiesce", .help = "with --disks-only, do without the agent", .flag = &(to)->no_quiesce }

/* For a command that starts a guest. */
#define LAZY_DISKS_OPTION(to)                                                                      \
    { "disks", "HOW", "auto, lazy or pull: whether disks from URL arrive after the start",         \
      .number = &(to)->disks, .choices = "auto, lazy, pull" }
/* clang-format on */

#define DEFAULT_TRACE_MS 2000
#define TRACE_MS_OPTION(to)                                                                        \
    {                                                                                              \
        "trace-ms", "N", "how long to trace the guest's accesses (default: 2000)",                 \
            .number = (to), .most = 3600 * 1000                                                    \
    }

/* Prints a result, as JSON if that was asked for, and releases it. Fails if it is NULL. */
bool command_print(json_object *result, void (*print)(json_object *result));

/* argv[0] is the command's name. Returns the exit status. */
int command_main(const struct command *command, char **argv);

/* Prints the complaint, and where to find help. Returns the exit status. */
int command_misuse(const char *format, ...) HALITE_PRINTF(1);

#endif
