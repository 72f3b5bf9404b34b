/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Errors. A function that can fail returns false or NULL and fills in its last argument.
 * Programs branch on the code; people read the message. The library never prints.
 */
#ifndef HALITE_ERROR_H
#define HALITE_ERROR_H

#include <stdbool.h>

enum halite_code {
    HALITE_OK,
    HALITE_IO,          /* A system call failed; see os_errno. */
    HALITE_CORRUPT,     /* The input is cut or damaged. */
    HALITE_FOREIGN,     /* The input is not of the expected kind at all. */
    HALITE_UNSUPPORTED, /* Well formed, but beyond this version, this host or a limit. */
    HALITE_INVALID,     /* A bad argument. */
    HALITE_CANCELLED,
};

struct halite_error {
    enum halite_code code;
    int os_errno; /* 0 unless a system call failed. */
    char message[512];
};

#define HALITE_PRINTF(at) __attribute__((format(printf, at, (at) + 1)))

void halite_error_set(struct halite_error *err, enum halite_code code, const char *format, ...)
    HALITE_PRINTF(3);

/* Sets HALITE_IO, and appends the text of os_errno to the message. */
void halite_error_set_errno(struct halite_error *err, int os_errno, const char *format, ...)
    HALITE_PRINTF(3);

/* Puts context, and a colon, before the message. */
void halite_error_prefix(struct halite_error *err, const char *format, ...) HALITE_PRINTF(2);

/* Puts a semicolon, and a remedy, after the message. */
void halite_error_advise(struct halite_error *err, const char *remedy);

/* The same, for `return halite_fail(...)`. Macros, so that analysers see the false. */
static inline bool halite_false(void)
{
    return false;
}
#define halite_fail(...) (halite_error_set(__VA_ARGS__), halite_false())
#define halite_fail_errno(...) (halite_error_set_errno(__VA_ARGS__), halite_false())
#define halite_fail_prefix(...) (halite_error_prefix(__VA_ARGS__), halite_false())
#define halite_fail_advise(...) (halite_error_advise(__VA_ARGS__), halite_false())

/* And for a function that returns a pointer, or an fd. */
#define halite_fail_null(...) (halite_error_set(__VA_ARGS__), (void *)0)
#define halite_fail_errno_null(...) (halite_error_set_errno(__VA_ARGS__), (void *)0)
#define halite_fail_prefix_null(...) (halite_error_prefix(__VA_ARGS__), (void *)0)
#define halite_fail_fd(...) (halite_error_set(__VA_ARGS__), -1)
#define halite_fail_errno_fd(...) (halite_error_set_errno(__VA_ARGS__), -1)

/* Goes after x_free(), so that an error may return past a `struct x *` that is declared AUTO(x). */
#define DEFINE_AUTO(type)                                                                          \
    __attribute__((unused)) static inline void type##_auto(struct type **object)                   \
    {                                                                                              \
        type##_free(*object);                                                                      \
    }

#endif
