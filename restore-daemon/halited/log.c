/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/halited/log.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "halite/base/util.h"

#define LINE_US UINT64_C(100000)
#define BURST_LINES 100

/* Shared with workers. One that abuses it can cost lines, and nothing else. */
static struct budget {
    _Atomic uint64_t paid_up_us; /* When the lines so far would be out, at the steady rate. */
    _Atomic uint64_t dropped;
} * budget;

bool log_limit_rate(struct halite_error *err)
{
    void *shared =
        mmap(NULL, sizeof(*budget), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    if (shared == MAP_FAILED) {
        return halite_fail_errno(err, errno, "cannot map shared memory for the log");
    }
    budget = shared;
    return true;
}

static bool may_log(void)
{
    uint64_t now_us = halite_now_us(), paid_up_us = budget->paid_up_us;

    do {
        if (paid_up_us > now_us + BURST_LINES * LINE_US) {
            budget->dropped++;
            return false;
        }
    } while (!atomic_compare_exchange_weak(&budget->paid_up_us, &paid_up_us,
                                           MAX(paid_up_us, now_us) + LINE_US));
    return true;
}

/* The journal names the program and the process itself. */
static bool logs_to_journal(void)
{
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;
    char ours[48];

    if (!stream || fstat(STDERR_FILENO, &status) < 0) {
        return false;
    }
    snprintf(ours, sizeof(ours), "%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
    return strcmp(stream, ours) == 0;
}

static void put_line(const char *text)
{
    if (logs_to_journal()) {
        fprintf(stderr, "%s\n", text);
    } else {
        fprintf(stderr, "halited[%d]: %s\n", getpid(), text);
    }
}

void log_line(const char *format, ...)
{
    char text[768];
    va_list args;

    if (budget && !may_log()) {
        return;
    }
    uint64_t dropped = budget ? atomic_exchange(&budget->dropped, 0) : 0;

    if (dropped) {
        snprintf(text, sizeof(text), "too much to log: dropped_lines=%" PRIu64, dropped);
        put_line(text);
    }
    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    for (char *at = text; *at; at++) {
        if (*at < ' ' || *at > '~') {
            *at = '?';
        }
    }
    put_line(text);
}
