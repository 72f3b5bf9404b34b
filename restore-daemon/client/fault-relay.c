/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/client/fault-relay.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "halite/base/util.h"
#include "halite/host/memfile.h"
#include "halite/host/uffd.h"

#define FAULT_BATCH 16u
#define RETRY_WAIT_US 10000

/* Constant while the thread runs. */
struct halite_fault_relay {
    int uffd, stop_fd;
    pthread_t thread;
    bool has_thread;
    size_t count;
    struct halite_shared_range ranges[];
};
DEFINE_AUTO(halite_fault_relay)

/* If this line of /proc/PID/maps has the file's `bytes` up to `file_end`: their end. Else 0. */
static uint64_t end_of_mapping(char *line, const struct stat *file, uint64_t file_end,
                               uint64_t bytes)
{
    uint64_t start = strtoull(line, &line, 16), end = strtoull(line + 1, &line, 16);
    uint64_t offset = strtoull(line + strlen(" rw-s "), &line, 16);
    uint64_t device_major = strtoull(line, &line, 16), device_minor = strtoull(line + 1, &line, 16);
    bool is_file = device_major == major(file->st_dev) && device_minor == minor(file->st_dev) &&
                   strtoull(line, NULL, 10) == file->st_ino;

    /* Some map the file from its start, so only the end tells one part from another. */
    return is_file && offset + (end - start) == file_end && end - start >= bytes ? end : 0;
}

bool halite_fault_relay_locate(pid_t pid, int fd, uint64_t offset, uint64_t bytes,
                               uint64_t *address, struct halite_error *err)
{
    AUTO_FREE char *line = NULL;
    size_t capacity = 0, found = 0;
    struct stat file;
    char path[32];

    snprintf(path, sizeof(path), "/proc/%d/maps", pid);
    FILE *maps = fstat(fd, &file) == 0 ? fopen(path, "re") : NULL;

    if (!maps) {
        return halite_fail_errno(err, errno, "cannot read %s", path);
    }
    while (getline(&line, &capacity, maps) > 0) {
        uint64_t end = end_of_mapping(line, &file, offset + bytes, bytes);

        if (end) {
            *address = end - bytes;
            found++;
        }
    }
    fclose(maps);
    return found == 1 ||
           halite_fail(err, HALITE_UNSUPPORTED,
                       "%s shows guest RAM mapped in %zu places instead of one", path, found);
}

static void answer(const struct halite_fault_relay *relay, const struct halite_shared_range *range,
                   uint64_t address)
{
    size_t bytes = range->hugetlb ? HALITE_HUGE_BYTES : HALITE_PAGE_BYTES;

    address -= address % bytes;
    /* This waits for the engine as a plain read would, but cannot end in a signal. */
    if (madvise(range->ours + (address - range->theirs), bytes, MADV_POPULATE_READ) < 0) {
        usleep(RETRY_WAIT_US);
    } else if (range->hugetlb) {
        halite_memfile_map(relay->uffd, address, bytes, true);
    }
    halite_uffd_wake(relay->uffd, address, bytes);
}

static void *serve(void *opaque)
{
    const struct halite_fault_relay *relay = opaque;
    struct pollfd fds[] = { { relay->uffd, POLLIN, 0 }, { relay->stop_fd, POLLIN, 0 } };
    struct halite_fault faults[FAULT_BATCH];
    struct halite_error ignored; /* That process is left waiting, which harms no byte. */
    int count = 0;

    while (count >= 0 && (poll(fds, ARRAY_COUNT(fds), -1) < 0 || !fds[1].revents)) {
        count = halite_uffd_read(relay->uffd, faults, FAULT_BATCH, &ignored);
        for (int i = 0; i < count; i++) {
            for (size_t at = 0; at < relay->count; at++) {
                if (faults[i].address - relay->ranges[at].theirs < relay->ranges[at].bytes) {
                    answer(relay, &relay->ranges[at], faults[i].address);
                }
            }
        }
    }
    return NULL;
}

struct halite_fault_relay *halite_fault_relay_new(int uffd,
                                                  const struct halite_shared_range *ranges,
                                                  size_t count, struct halite_error *err)
{
    AUTO(halite_fault_relay) *relay =
        halite_alloc(1, sizeof(*relay) + count * sizeof(*ranges), err);

    if (!relay) {
        return NULL;
    }
    relay->stop_fd = -1;
    relay->count = count;
    memcpy(relay->ranges, ranges, count * sizeof(*ranges));
    if ((relay->uffd = fcntl(uffd, F_DUPFD_CLOEXEC, 0)) < 0) {
        return halite_fail_errno_null(err, errno, "cannot keep its userfaultfd");
    }
    /* A hugetlb page is in its file long before it is complete, so it is never missing. */
    for (size_t i = 0; i < count; i++) {
        if (ranges[i].hugetlb &&
            !halite_uffd_register_minor(uffd, ranges[i].theirs, ranges[i].bytes, err)) {
            return NULL;
        }
    }
    relay->has_thread = (relay->stop_fd = halite_event_new(err)) >= 0 &&
                        halite_thread_start(&relay->thread, "halite-relay", serve, relay, err);
    return relay->has_thread ? TAKE(relay) : NULL;
}

void halite_fault_relay_free(struct halite_fault_relay *relay)
{
    if (!relay) {
        return;
    }
    /* Not left to the last close, which is that process's to make. */
    for (size_t i = 0; relay->has_thread && i < relay->count; i++) {
        halite_uffd_unregister(relay->uffd, relay->ranges[i].theirs, relay->ranges[i].bytes);
    }
    if (relay->has_thread) {
        halite_event_signal(relay->stop_fd);
        pthread_join(relay->thread, NULL);
    }
    close_fd(&relay->uffd);
    close_fd(&relay->stop_fd);
    free(relay);
}
