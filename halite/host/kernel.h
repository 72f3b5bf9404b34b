/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The running kernel's release, for changes in its behaviour that cannot be probed. */
#ifndef HALITE_KERNEL_H
#define HALITE_KERNEL_H

#include <stdbool.h>
#include <string.h>
#include <sys/utsname.h>

static inline bool halite_kernel_is_at_least(const char *release)
{
    struct utsname host;

    return uname(&host) == 0 && strverscmp(host.release, release) >= 0;
}

#endif
