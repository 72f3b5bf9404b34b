/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Holds each MADV_COLLAPSE for as long as the file $GATE exists, and adds a byte to it for each. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MADV_COLLAPSE 25

int madvise(void *start, size_t length, int advice);

int madvise(void *start, size_t length, int advice)
{
    const char *path = advice == MADV_COLLAPSE ? getenv("GATE") : NULL;
    int gate = path ? open(path, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;

    if (gate >= 0) {
        for (ssize_t noted = write(gate, "+", 1); noted > 0 && access(path, F_OK) == 0;) {
            usleep(1000);
        }
        close(gate);
    }
    return (int)syscall(SYS_madvise, start, length, advice);
}
