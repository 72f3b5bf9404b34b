/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Gives bytes to code that reads files. */
#ifndef HALITE_TESTS_MEMORY_FILE_H
#define HALITE_TESTS_MEMORY_FILE_H

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Its position is 0. */
static inline int memory_file(const void *bytes, size_t length)
{
    int fd = memfd_create("test", MFD_CLOEXEC);

    if (fd < 0 || (length && pwrite(fd, bytes, length, 0) != (ssize_t)length)) {
        abort();
    }
    return fd;
}

#endif
