/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void append(struct halite_error *err, const char *separator, const char *text)
{
    size_t used = strlen(err->message);

    snprintf(err->message + used, sizeof(err->message) - used, "%s%s", separator, text);
}

void halite_error_set(struct halite_error *err, enum halite_code code, const char *format, ...)
{
    va_list args;

    err->code = code;
    err->os_errno = 0;
    va_start(args, format);
    vsnprintf(err->message, sizeof(err->message), format, args);
    va_end(args);
}

void halite_error_set_errno(struct halite_error *err, int os_errno, const char *format, ...)
{
    char text[128];
    va_list args;

    err->code = HALITE_IO;
    err->os_errno = os_errno;
    va_start(args, format);
    vsnprintf(err->message, sizeof(err->message), format, args);
    va_end(args);
    append(err, ": ", strerror_r(os_errno, text, sizeof(text)));
}

void halite_error_prefix(struct halite_error *err, const char *format, ...)
{
    struct halite_error inner = *err;
    va_list args;

    va_start(args, format);
    vsnprintf(err->message, sizeof(err->message), format, args);
    va_end(args);
    append(err, ": ", inner.message);
}

void halite_error_advise(struct halite_error *err, const char *remedy)
{
    append(err, "; ", remedy);
}
