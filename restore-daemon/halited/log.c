/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/halited/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

void log_line(const char *format, ...)
{
    char text[768];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    for (char *at = text; *at; at++) {
        if (*at < ' ' || *at > '~') {
            *at = '?';
        }
    }
    fprintf(stderr, "halited[%d]: %s\n", getpid(), text);
}
