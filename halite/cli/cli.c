/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/cli.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

int report_failure(const struct halite_error *err)
{
    progress_note("%s", err->message);
    return EXIT_FAILURE;
}

int report_misuse(const struct command *command, const char *format, ...)
{
    struct halite_error err;
    va_list args;

    va_start(args, format);
    vsnprintf(err.message, sizeof(err.message), format, args);
    va_end(args);
    report_failure(&err);
    fprintf(stderr, "Try 'halite %s%s--help'.\n", command ? command->name : "", command ? " " : "");
    return EXIT_MISUSE;
}

int take_connection(int argc, char **argv)
{
    static const struct option options[] = { { "connect", required_argument, NULL, 'c' }, { 0 } };
    int count = 0, option;

    while ((option = getopt_long(argc, argv, "+:c:", options, NULL)) == 'c') {
        setenv("LIBVIRT_DEFAULT_URI", optarg, 1);
        count = optind - 1;
    }
    if (option == ':') {
        report_misuse(NULL, "%s needs a value", argv[optind - 1]);
        return -1;
    }
    optind = 0; /* The command scans afresh. */
    return count;
}

/* The option that getopt_long() has just refused, if `word` gives it a value and it takes none. */
static const struct option *given_a_value(const struct option *options, const char *word)
{
    const char *equals = strchr(word, '=');

    if (strncmp(word, "--", 2) != 0 || !equals) {
        return NULL;
    }
    for (; options->name; options++) {
        if (options->val == optopt && options->has_arg == no_argument &&
            strncmp(options->name, word + 2, (size_t)(equals - word) - 2) == 0) {
            return options;
        }
    }
    return NULL;
}

int finish_options(const struct command *command, const struct option *options, int option,
                   char **argv)
{
    if (option == 'h') {
        fputs(command->help, stdout);
        return EXIT_SUCCESS;
    }
    if (option == ':') {
        return report_misuse(command, "%s needs a value", argv[optind - 1]);
    }
    if (!optopt) {
        return report_misuse(command, "unknown option %s", argv[optind - 1]);
    }
    /* Within a word of several letters optind has not moved on, so this may be an earlier word. */
    const struct option *flag = given_a_value(options, argv[optind - 1]);

    if (flag) {
        return report_misuse(command, "--%s takes no value", flag->name);
    }
    return report_misuse(command, "unknown option -%c", optopt);
}
