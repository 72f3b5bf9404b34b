/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A progress bar on stderr, drawn only if that is a terminal. For any thread. */
#ifndef HALITE_CLI_PROGRESS_BAR_H
#define HALITE_CLI_PROGRESS_BAR_H

#include <stdint.h>

void progress_bar_draw(const char *stage, uint64_t done_bytes, uint64_t total_bytes);

/* Call this before printing anything else. */
void progress_bar_clear(void);

#endif
