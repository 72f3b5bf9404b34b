/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/halited/sandbox.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/userfaultfd.h>
#include <sched.h>
#include <seccomp.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "halite/base/util.h"

/* Mostly thread stacks and index, in address space. Enough for a guest of several TiB. */
#define DATA_LIMIT_BYTES (4 * GIB)
#define FD_LIMIT 64

void sandbox_detach(const char *name)
{
    setsid();
    signal(SIGTERM, SIG_IGN);
    prctl(PR_SET_NAME, name);
}

static bool limit(int resource, rlim_t value)
{
    struct rlimit old;

    if (getrlimit(resource, &old) < 0) {
        return false;
    }
    value = MIN(value, old.rlim_max);
    return setrlimit(resource, &(struct rlimit){ value, value }) == 0;
}

/* Keeps those of the mask that it has. Changing user does not do that for one who is not root. */
static bool drop_capabilities(uint32_t kept)
{
    struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3, 0 };
    struct __user_cap_data_struct old[_LINUX_CAPABILITY_U32S_3];

    if (syscall(SYS_capget, &header, old) < 0) {
        return false;
    }
    struct __user_cap_data_struct new[_LINUX_CAPABILITY_U32S_3] = {
        { .effective = kept & old->permitted, .permitted = kept & old->permitted }
    };

    return syscall(SYS_capset, &header, new) == 0;
}

bool sandbox_drop_privileges(struct identity identity, struct halite_error *err)
{
    bool good = limit(RLIMIT_DATA, DATA_LIMIT_BYTES) && limit(RLIMIT_CORE, 0);

    if (good && geteuid() == 0) {
        good = setgroups(0, NULL) == 0 && setgid(identity.gid) == 0 && setuid(identity.uid) == 0;
    }
    /* Workers share a user, and none may read another's memory. */
    return (good && drop_capabilities(0) && prctl(PR_SET_DUMPABLE, 0) == 0) ||
           halite_fail_errno(err, errno, "cannot drop privileges");
}

static int allow(scmp_filter_ctx filter, const int *calls, size_t count)
{
    int status = 0;

    for (size_t i = 0; !status && i < count; i++) {
        status = seccomp_rule_add(filter, SCMP_ACT_ALLOW, calls[i], 0);
    }
    return status;
}

static int add_open_blocker_rules(scmp_filter_ctx filter)
{
    static const int calls[] = {
        SCMP_SYS(clock_gettime), SCMP_SYS(close), SCMP_SYS(exit_group), SCMP_SYS(fcntl),
        SCMP_SYS(poll),          SCMP_SYS(ppoll), SCMP_SYS(read),       SCMP_SYS(restart_syscall),
        SCMP_SYS(sendto),        SCMP_SYS(write),
    };

    return allow(filter, calls, ARRAY_COUNT(calls));
}

static int add_leaseless_blocker_rules(scmp_filter_ctx filter)
{
    int status = add_open_blocker_rules(filter);

    return status ? status
                  : seccomp_rule_add(filter, SCMP_ACT_ALLOW, SCMP_SYS(openat), 1,
                                     SCMP_A2(SCMP_CMP_EQ, O_RDONLY | O_CLOEXEC, 0));
}

static int add_uffd_holder_rules(scmp_filter_ctx filter)
{
    static const int calls[] = {
        SCMP_SYS(close), SCMP_SYS(exit_group), SCMP_SYS(poll),
        SCMP_SYS(ppoll), SCMP_SYS(pread64),    SCMP_SYS(restart_syscall),
    };
    static const unsigned long requests[] = { UFFDIO_UNREGISTER, UFFDIO_WAKE };
    int status = allow(filter, calls, ARRAY_COUNT(calls));

    for (size_t i = 0; !status && i < ARRAY_COUNT(requests); i++) {
        status = seccomp_rule_add(filter, SCMP_ACT_ALLOW, SCMP_SYS(ioctl), 1,
                                  SCMP_A1(SCMP_CMP_EQ, requests[i], 0));
    }
    return status;
}

static int add_worker_rules(scmp_filter_ctx filter)
{
    static const int plain[] = {
        SCMP_SYS(brk),
        SCMP_SYS(clock_gettime),
        SCMP_SYS(clock_nanosleep),
        SCMP_SYS(close),
        SCMP_SYS(eventfd2),
        SCMP_SYS(exit),
        SCMP_SYS(exit_group),
        SCMP_SYS(fstat),
        SCMP_SYS(futex),
        SCMP_SYS(getpid),
        SCMP_SYS(getrandom),
        SCMP_SYS(gettid),
        SCMP_SYS(io_uring_enter),
        SCMP_SYS(madvise),
        SCMP_SYS(mremap),
        SCMP_SYS(munmap),
        SCMP_SYS(poll),
        SCMP_SYS(ppoll),
        SCMP_SYS(pread64),
        SCMP_SYS(read),
        SCMP_SYS(recvmsg),
        SCMP_SYS(restart_syscall),
        SCMP_SYS(rseq),
        SCMP_SYS(rt_sigaction),
        SCMP_SYS(rt_sigprocmask),
        SCMP_SYS(rt_sigreturn),
        SCMP_SYS(sched_getaffinity),
        SCMP_SYS(sched_yield),
        SCMP_SYS(sendmsg),
        SCMP_SYS(set_robust_list),
        SCMP_SYS(write),
    };
    const struct {
        int call;
        struct scmp_arg_cmp condition;
    } conditional[] = {
        { SCMP_SYS(clone), SCMP_A0(SCMP_CMP_MASKED_EQ, CLONE_THREAD, CLONE_THREAD) },
        { SCMP_SYS(ioctl), SCMP_A1(SCMP_CMP_EQ, UFFDIO_COPY, 0) },
        { SCMP_SYS(ioctl), SCMP_A1(SCMP_CMP_EQ, UFFDIO_WAKE, 0) },
        { SCMP_SYS(ioctl), SCMP_A1(SCMP_CMP_EQ, UFFDIO_ZEROPAGE, 0) },
        { SCMP_SYS(mmap), SCMP_A2(SCMP_CMP_MASKED_EQ, PROT_EXEC, 0) },
        { SCMP_SYS(mprotect), SCMP_A2(SCMP_CMP_MASKED_EQ, PROT_EXEC, 0) },
        { SCMP_SYS(prctl), SCMP_A0(SCMP_CMP_EQ, PR_SET_NAME, 0) },
        /* glibc's fstat(). It can name a path too, but that tells no file's contents. */
        { SCMP_SYS(newfstatat), SCMP_A3(SCMP_CMP_EQ, AT_EMPTY_PATH, 0) },
    };
    /* Its arguments are beyond the filter's sight; this answer makes glibc use clone(). */
    int status = seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOSYS), SCMP_SYS(clone3), 0);

    status = status ? status : allow(filter, plain, ARRAY_COUNT(plain));
    for (size_t i = 0; !status && i < ARRAY_COUNT(conditional); i++) {
        status = seccomp_rule_add_array(filter, SCMP_ACT_ALLOW, conditional[i].call, 1,
                                        &conditional[i].condition);
    }
    return status ? status
                  : seccomp_rule_add(filter, SCMP_ACT_ALLOW, SCMP_SYS(setpriority), 2,
                                     SCMP_A0(SCMP_CMP_EQ, PRIO_PROCESS, 0),
                                     SCMP_A1(SCMP_CMP_EQ, 0, 0));
}

static int add_template_rules(scmp_filter_ctx filter)
{
    static const int calls[] = { SCMP_SYS(accept4), SCMP_SYS(getsockopt) };
    int status = add_worker_rules(filter);

    return status ? status : allow(filter, calls, ARRAY_COUNT(calls));
}

static bool seal(int (*add_rules)(scmp_filter_ctx filter), rlim_t fd_limit,
                 struct halite_error *err)
{
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ERRNO(EPERM));
    int status = filter && limit(RLIMIT_NOFILE, fd_limit) ? add_rules(filter) : -ENOMEM;

    if (!status && !(status = seccomp_attr_set(filter, SCMP_FLTATR_CTL_TSYNC, 1))) {
        status = seccomp_load(filter);
    }
    seccomp_release(filter);
    return !status || halite_fail_errno(err, -status, "cannot install the seccomp filter");
}

bool sandbox_seal_worker(struct halite_error *err)
{
    return seal(add_worker_rules, FD_LIMIT, err);
}

bool sandbox_seal_template(struct halite_error *err)
{
    return seal(add_template_rules, FD_LIMIT + SANDBOX_MAX_CLONES, err);
}

bool sandbox_seal_uffd_holder(struct halite_error *err)
{
    return seal(add_uffd_holder_rules, FD_LIMIT, err);
}

bool sandbox_seal_open_blocker(bool has_leases, struct halite_error *err)
{
    uint32_t to_see_openers = CAP_TO_MASK(CAP_SYS_PTRACE) | CAP_TO_MASK(CAP_DAC_READ_SEARCH);

    if (!drop_capabilities(CAP_TO_MASK(CAP_LEASE) | (has_leases ? 0 : to_see_openers)) ||
        prctl(PR_SET_DUMPABLE, 0) < 0) {
        return halite_fail_errno(err, errno, "cannot drop privileges");
    }
    return seal(has_leases ? add_open_blocker_rules : add_leaseless_blocker_rules, FD_LIMIT, err);
}
