/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/read/source.h"

#include <fcntl.h>
#include <stddef.h>

struct halite_source *halite_source_new(int fd, uint64_t base, bool io_uring,
                                        struct halite_error *err)
{
    struct halite_source *source = io_uring ? halite_source_new_uring(fd, base, err) : NULL;

    /* The engine sizes its own reads. */
    posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
    return source ? source : halite_source_new_threads(fd, base, err);
}

void halite_source_free(struct halite_source *source)
{
    if (source) {
        source->destroy(source);
    }
}
