/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The part of Criterion that the threaded tests use, for ThreadSanitizer builds only. Criterion's
 * own runner maps memory at addresses that the sanitizer has reserved, and cannot start under it.
 */
#ifndef TESTS_TSAN_CRITERION_H
#define TESTS_TSAN_CRITERION_H

#include <stdbool.h>
#include <string.h>

struct test_suite {
    void (*init)(void), (*fini)(void);
};

/* A program has at most one. */
extern const struct test_suite test_suite __attribute__((weak));
#define TestSuite(suite, ...) const struct test_suite test_suite = { __VA_ARGS__ }

void test_register(const char *name, void (*run)(void));
_Noreturn void test_fail(const char *file, int line, const char *what);
_Noreturn void cr_skip_test(const char *why);

#define Test(suite, name)                                                                          \
    static void suite##_##name(void);                                                              \
    __attribute__((constructor)) static void register_##suite##_##name(void)                       \
    {                                                                                              \
        test_register(#suite "::" #name, suite##_##name);                                          \
    }                                                                                              \
    static void suite##_##name(void)

/* Messages are dropped: the ordinary build gives them. */
#define cr_assert(condition, ...)                                                                  \
    ((condition) ? (void)0 : test_fail(__FILE__, __LINE__, #condition))
#define cr_assert_fail(...) cr_assert(false)
#define cr_assert_not(condition, ...) cr_assert(!(condition))
#define cr_assert_not_null(pointer, ...) cr_assert((pointer) != NULL)
#define cr_assert_eq(a, b, ...) cr_assert((a) == (b))
#define cr_assert_lt(a, b, ...) cr_assert((a) < (b))
#define cr_assert_gt(a, b, ...) cr_assert((a) > (b))
#define cr_assert_geq(a, b, ...) cr_assert((a) >= (b))
#define cr_assert_str_eq(a, b, ...) cr_assert(strcmp(a, b) == 0)
#define cr_assert_arr_eq(a, b, size, ...) cr_assert(memcmp(a, b, size) == 0)

#endif
