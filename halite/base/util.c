/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/base/util.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

void *halite_alloc(size_t count, size_t size, struct halite_error *err)
{
    void *memory = calloc(MAX(count, 1), size);

    if (!memory) {
        halite_error_set_errno(err, ENOMEM, "cannot allocate %zu times %zu bytes", count, size);
    }
    return memory;
}

uint64_t *halite_bitmap_new(uint64_t bit_count, struct halite_error *err)
{
    return halite_alloc(DIV_UP(bit_count, 64), sizeof(uint64_t), err);
}

uint8_t *halite_alloc_pages(size_t count, struct halite_error *err)
{
    void *pages =
        mmap(NULL, count * 4 * KIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (pages == MAP_FAILED) {
        return halite_fail_errno_null(err, errno, "cannot allocate %zu pages", count);
    }
    return pages;
}

void halite_free_pages(uint8_t *pages, size_t count)
{
    if (pages) {
        munmap(pages, count * 4 * KIB);
    }
}

bool halite_grow(void *slot, size_t *capacity, size_t count, size_t size, struct halite_error *err)
{
    if (count <= *capacity) {
        return true;
    }
    size_t wanted = MAX(count, *capacity + *capacity / 2 + 16);
    void *grown = reallocarray(*(void **)slot, wanted, size);

    if (!grown) {
        return halite_fail_errno(err, ENOMEM, "cannot allocate %zu times %zu bytes", wanted, size);
    }
    *(void **)slot = grown;
    *capacity = wanted;
    return true;
}

uint64_t halite_now_us(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

void halite_raise_fd_limit(void)
{
    struct rlimit files;

    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

unsigned halite_cpu_count(void)
{
    cpu_set_t cpus;

    if (sched_getaffinity(0, sizeof(cpus), &cpus) < 0) {
        return (unsigned)MAX(sysconf(_SC_NPROCESSORS_ONLN), 1);
    }
    return (unsigned)CPU_COUNT(&cpus);
}

struct thread_start {
    const char *name;
    void *(*run)(void *);
    void *opaque;
};

/* A thread names itself, because naming another takes /proc, which a sandbox may not allow. */
static void *run_thread(void *opaque)
{
    struct thread_start start = *(struct thread_start *)opaque;

    free(opaque);
    pthread_setname_np(pthread_self(), start.name);
    return start.run(start.opaque);
}

bool halite_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *opaque,
                         struct halite_error *err)
{
    struct thread_start *start = halite_alloc(1, sizeof(*start), err);
    sigset_t blocked, old;

    if (!start) {
        return false;
    }
    *start = (struct thread_start){ name, run, opaque };
    /* Blocking SIGPIPE also turns a vanished reader into EPIPE. Faults cannot be blocked. */
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGSYS);
    pthread_sigmask(SIG_SETMASK, &blocked, &old);
    int status = pthread_create(thread, NULL, run_thread, start);
    pthread_sigmask(SIG_SETMASK, &old, NULL);

    if (status) {
        free(start);
        return halite_fail_errno(err, status, "cannot start the thread %s", name);
    }
    return true;
}

void halite_thread_demote(void)
{
    /* Not SCHED_IDLE: a thread that starves while it holds a lock can stall faults for a second. */
    setpriority(PRIO_PROCESS, 0, 19);
}

int halite_event_new(struct halite_error *err)
{
    int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

    if (fd < 0) {
        halite_error_set_errno(err, errno, "cannot create an eventfd");
    }
    return fd;
}

void halite_event_signal(int fd)
{
    eventfd_write(fd, 1);
}

void halite_event_clear(int fd)
{
    eventfd_t count;

    eventfd_read(fd, &count);
}
