/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Runs each registered test in a process of its own, as Criterion does. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/tsan/criterion/criterion.h"

enum {
    MAX_TESTS = 64,
    EXIT_SKIPPED = 77
};

static struct {
    const char *name;
    void (*run)(void);
} tests[MAX_TESTS];
static size_t test_count;

void test_register(const char *name, void (*run)(void))
{
    cr_assert_lt(test_count, MAX_TESTS);
    tests[test_count].name = name;
    tests[test_count++].run = run;
}

void test_fail(const char *file, int line, const char *what)
{
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
    _exit(EXIT_FAILURE);
}

void cr_skip_test(const char *why)
{
    fprintf(stderr, "skipped: %s\n", why);
    _exit(EXIT_SKIPPED);
}

int main(void)
{
    size_t failed = 0, skipped = 0;

    for (size_t i = 0; i < test_count; i++) {
        pid_t child = fork();
        int status;

        if (child == 0) {
            if (&test_suite) {
                test_suite.init();
                atexit(test_suite.fini);
            }
            tests[i].run();
            return EXIT_SUCCESS;
        }
        cr_assert(child > 0 && waitpid(child, &status, 0) == child);
        if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIPPED) {
            skipped++;
        } else if (status) {
            fprintf(stderr, "FAIL: %s\n", tests[i].name);
            failed++;
        }
    }
    printf("%zu passed, %zu failed, %zu skipped\n", test_count - failed - skipped, failed, skipped);
    return failed ? EXIT_FAILURE : skipped == test_count ? EXIT_SKIPPED : EXIT_SUCCESS;
}
