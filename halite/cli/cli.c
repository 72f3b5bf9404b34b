/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/cli.h"

#include <getopt.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

void print_text(FILE *stream, const char *text)
{
    for (size_t left = strlen(text), length; left; text += length, left -= length) {
        mbstate_t state = { 0 };
        wchar_t character;

        length = mbrtowc(&character, text, left, &state);
        if (length <= left && iswprint((wint_t)character)) {
            fwrite(text, 1, length, stream);
        } else {
            fprintf(stream, "\\x%02x", (unsigned char)*text);
            length = 1;
        }
    }
}

int report_failure(const struct halite_error *err)
{
    fputs("halite: ", stderr);
    print_text(stderr, err->message);
    fputc('\n', stderr);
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

int finish_options(const struct command *command, int option, char **argv)
{
    if (option == 'h') {
        fputs(command->help, stdout);
        return EXIT_SUCCESS;
    }
    if (option == ':') {
        return report_misuse(command, "%s needs a value", argv[optind - 1]);
    }
    /* Within a word of several letters, optind has not moved past that word yet. */
    const char *last = argv[optind - 1];

    if (strncmp(last, "--", 2) != 0 || (optopt && !strchr(last, '='))) {
        return report_misuse(command, "unknown option -%c", optopt);
    }
    return report_misuse(command, "unknown option %s", last);
}
