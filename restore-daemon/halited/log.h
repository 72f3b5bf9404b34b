/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* One event, one line, on stderr. Guest memory never appears. */
#ifndef HALITED_LOG_H
#define HALITED_LOG_H

#include "halite/base/error.h"

/* Bytes that are not printable ASCII become '?'. */
void log_line(const char *format, ...) HALITE_PRINTF(1);

#endif
