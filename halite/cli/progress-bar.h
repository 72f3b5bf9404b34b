/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A progress bar on stderr, drawn only if that is a terminal. For any thread. */
#ifndef HALITE_CLI_PROGRESS_BAR_H
#define HALITE_CLI_PROGRESS_BAR_H

#include "halite/convert/progress.h"

halite_progress_fn progress_bar_draw;

/* Call this before printing anything else. */
void progress_bar_clear(void);

#endif
