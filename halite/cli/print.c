/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/print.h"

#include <string.h>
#include <wchar.h>
#include <wctype.h>

#include "halite/cli/progress-bar.h"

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

static void print_line(FILE *stream, const char *prefix, const char *line)
{
    progress_bar_clear();
    flockfile(stream);
    fputs(prefix, stream);
    print_text(stream, line);
    fputc('\n', stream);
    funlockfile(stream);
}

static void print_note(const char *message)
{
    fflush(stdout);
    print_line(stderr, "halite: ", message);
}

const struct progress_observer terminal_observer = { progress_bar_draw, print_note };

void say(const char *format, ...)
{
    va_list args;

    va_start(args, format);
    g_autofree char *line = g_strdup_vprintf(format, args);
    va_end(args);
    print_line(stdout, "", line);
}

void say_each(const GPtrArray *lines)
{
    FOR_EACH (char, line, lines) {
        print_line(stdout, "", line);
    }
}

void json_print(json_object *object)
{
    progress_bar_clear();
    puts(json_format(object, true));
}
