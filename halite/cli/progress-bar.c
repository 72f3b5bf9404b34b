/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/progress-bar.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

#include "halite/base/util.h"
#include "halite/text/sizes.h"

#define ERASE_TO_END "\033[K"

enum {
    REDRAW_US = 100000,
    /* Of stages that run at once, one keeps the bar until it has been silent for this long. */
    HOLD_US = 500000,
    DEFAULT_COLUMNS = 80
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* For the rest. */
static uint64_t drawn_us;
static const char *drawn_stage;
static bool is_drawn;

/* 0 if nothing should be drawn. */
static int terminal_columns(void)
{
    const char *terminal = getenv("TERM");
    struct winsize size;

    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) < 0 || (terminal && !strcmp(terminal, "dumb"))) {
        return 0;
    }
    return size.ws_col ? size.ws_col : DEFAULT_COLUMNS;
}

static void draw_locked(const char *stage, uint64_t done_bytes, uint64_t total_bytes)
{
    static const char full[] = "##############################";
    const int width = sizeof(full) - 1;
    uint64_t now_us = halite_now_us();
    char line[128];

    if (now_us - drawn_us < (is_drawn && stage != drawn_stage ? HOLD_US : REDRAW_US)) {
        return;
    }
    drawn_us = now_us;
    drawn_stage = stage;
    int columns = terminal_columns();
    double share = MIN(share_of(done_bytes, total_bytes), 1);

    if (!columns) {
        return;
    }
    if (total_bytes) {
        snprintf(line, sizeof(line), "%-13s [%-*.*s] %3d%% of %s", stage, width,
                 (int)(share * width), full, (int)(share * 100), format_size(total_bytes).text);
    } else {
        snprintf(line, sizeof(line), "%-13s %s", stage, format_size(done_bytes).text);
    }
    fprintf(stderr, "\r%.*s" ERASE_TO_END, columns - 1, line);
    is_drawn = true;
}

void progress_bar_draw(const char *stage, uint64_t done_bytes, uint64_t total_bytes)
{
    pthread_mutex_lock(&lock);
    draw_locked(stage, done_bytes, total_bytes);
    pthread_mutex_unlock(&lock);
}

void progress_bar_clear(void)
{
    pthread_mutex_lock(&lock);
    if (is_drawn) {
        fputs("\r" ERASE_TO_END, stderr);
    }
    is_drawn = false;
    pthread_mutex_unlock(&lock);
}
