/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/domain/findings.h"

void add_finding(struct doctor *d, const char *check, enum harm harm, const char *format, ...)
{
    json_object *entry = json_append_object(d->checks);
    va_list args;

    va_start(args, format);
    g_autofree char *detail = g_strdup_vprintf(format, args);
    va_end(args);
    json_add_text(entry, "check", check);
    json_add_text(entry, "result", harm == FINE ? "ok" : harm == WARNING ? "warning" : "problem");
    json_add_text(entry, "detail", detail);
    d->harm |= harm;
}
