/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Keeps QEMU from asking for huge pages in a mapping of $RAM_BYTES. Where that is a file, Linux
 * would read up to 4 MiB for each fault, whatever the disk's read-ahead.
 */
#define _DEFAULT_SOURCE 1 /* NOLINT(bugprone-reserved-identifier) */
#include <linux/mman.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int madvise(void *start, size_t length, int advice);

int madvise(void *start, size_t length, int advice)
{
    const char *ram_bytes = advice == MADV_HUGEPAGE ? getenv("RAM_BYTES") : NULL;

    if (ram_bytes && length == strtoull(ram_bytes, NULL, 10)) {
        return 0;
    }
    return (int)syscall(SYS_madvise, start, length, advice);
}
