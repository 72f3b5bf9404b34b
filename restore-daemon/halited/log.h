/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* One event, one line, on stderr. Guest memory never appears. */
#ifndef HALITED_LOG_H
#define HALITED_LOG_H

#include "halite/base/error.h"

/*
 * From now on, this process and those that it forks log only so many lines a second between them,
 * since clients can cause lines at will. The next that gets through counts those that did not.
 */
bool log_limit_rate(struct halite_error *err);

/* Bytes that are not printable ASCII become '?'. */
void log_line(const char *format, ...) HALITE_PRINTF(1);

#endif
