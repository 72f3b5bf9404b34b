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

enum role {
    WORKER = 1,
    TEMPLATE = 2,
    BLOCKER = 4,
    LEASELESS = 8,
    HOLDER = 16
};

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

/* Allows the calls to processes that have one of the roles, if the conditions hold. */
struct rule {
    unsigned roles;
    const int *calls;
    size_t call_count;
    struct scmp_arg_cmp conditions[2];
};
#define CALLS(...) (const int[]){ __VA_ARGS__ }, .call_count = ARRAY_COUNT(((int[]){ __VA_ARGS__ }))
#define CALL_IF(name, ...)                                                                         \
    CALLS(SCMP_SYS(name)),                                                                         \
    {                                                                                              \
        __VA_ARGS__                                                                                \
    }

static int add_rules(scmp_filter_ctx filter, unsigned roles)
{
    const struct rule rules[] = {
        { WORKER | BLOCKER | HOLDER, CALLS(SCMP_SYS(close), SCMP_SYS(exit_group), SCMP_SYS(poll),
                                           SCMP_SYS(ppoll), SCMP_SYS(restart_syscall)) },
        { WORKER | BLOCKER, CALLS(SCMP_SYS(clock_gettime), SCMP_SYS(read), SCMP_SYS(write)) },
        { WORKER | HOLDER, CALLS(SCMP_SYS(pread64)) },
        { WORKER | HOLDER, CALL_IF(ioctl, SCMP_A1(SCMP_CMP_EQ, UFFDIO_WAKE, 0)) },
        { WORKER,
          CALLS(SCMP_SYS(brk), SCMP_SYS(clock_nanosleep), SCMP_SYS(eventfd2), SCMP_SYS(exit),
                SCMP_SYS(fstat), SCMP_SYS(futex), SCMP_SYS(getpid), SCMP_SYS(getrandom),
                SCMP_SYS(gettid), SCMP_SYS(io_uring_enter), SCMP_SYS(madvise), SCMP_SYS(mremap),
                SCMP_SYS(munmap), SCMP_SYS(recvmsg), SCMP_SYS(rseq), SCMP_SYS(rt_sigaction),
                SCMP_SYS(rt_sigprocmask), SCMP_SYS(rt_sigreturn), SCMP_SYS(sched_getaffinity),
                SCMP_SYS(sched_yield), SCMP_SYS(sendmsg), SCMP_SYS(set_robust_list)) },
        { WORKER, CALL_IF(clone, SCMP_A0(SCMP_CMP_MASKED_EQ, CLONE_THREAD, CLONE_THREAD)) },
        { WORKER, CALL_IF(ioctl, SCMP_A1(SCMP_CMP_EQ, UFFDIO_COPY, 0)) },
        { WORKER, CALL_IF(ioctl, SCMP_A1(SCMP_CMP_EQ, UFFDIO_ZEROPAGE, 0)) },
        { WORKER, CALL_IF(mmap, SCMP_A2(SCMP_CMP_MASKED_EQ, PROT_EXEC, 0)) },
        { WORKER, CALL_IF(mprotect, SCMP_A2(SCMP_CMP_MASKED_EQ, PROT_EXEC, 0)) },
        { WORKER, CALL_IF(prctl, SCMP_A0(SCMP_CMP_EQ, PR_SET_NAME, 0)) },
        /* glibc's fstat(). It can name a path too, but that tells no file's contents. */
        { WORKER, CALL_IF(newfstatat, SCMP_A3(SCMP_CMP_EQ, AT_EMPTY_PATH, 0)) },
        { WORKER,
          CALL_IF(setpriority, SCMP_A0(SCMP_CMP_EQ, PRIO_PROCESS, 0), SCMP_A1(SCMP_CMP_EQ, 0, 0)) },
        { TEMPLATE,
          CALLS(SCMP_SYS(accept4), SCMP_SYS(getsockopt), SCMP_SYS(sendto), SCMP_SYS(shutdown)) },
        { BLOCKER, CALLS(SCMP_SYS(fcntl), SCMP_SYS(sendto)) },
        { LEASELESS, CALL_IF(openat, SCMP_A2(SCMP_CMP_EQ, O_RDONLY | O_CLOEXEC, 0)) },
        { HOLDER, CALL_IF(ioctl, SCMP_A1(SCMP_CMP_EQ, UFFDIO_UNREGISTER, 0)) },
    };
    /* Its arguments are beyond the filter's sight; this answer makes glibc use clone(). */
    int status =
        roles & WORKER ? seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOSYS), SCMP_SYS(clone3), 0) : 0;

    for (const struct rule *rule = rules; rule < rules + ARRAY_COUNT(rules); rule++) {
        unsigned count = !!rule->conditions[0].op + !!rule->conditions[1].op;

        for (size_t i = 0; !status && (rule->roles & roles) && i < rule->call_count; i++) {
            status = seccomp_rule_add_array(filter, SCMP_ACT_ALLOW, rule->calls[i], count,
                                            rule->conditions);
        }
    }
    return status;
}

static bool seal(unsigned roles, rlim_t fd_limit, struct halite_error *err)
{
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ERRNO(EPERM));
    int status = filter && limit(RLIMIT_NOFILE, fd_limit) ? add_rules(filter, roles) : -ENOMEM;

    if (!status && !(status = seccomp_attr_set(filter, SCMP_FLTATR_CTL_TSYNC, 1))) {
        status = seccomp_load(filter);
    }
    seccomp_release(filter);
    return !status || halite_fail_errno(err, -status, "cannot install the seccomp filter");
}

bool sandbox_seal_worker(struct halite_error *err)
{
    return seal(WORKER, FD_LIMIT, err);
}

bool sandbox_seal_template(struct halite_error *err)
{
    return seal(WORKER | TEMPLATE, FD_LIMIT + SANDBOX_MAX_CLONES, err);
}

bool sandbox_seal_uffd_holder(struct halite_error *err)
{
    return seal(HOLDER, FD_LIMIT, err);
}

bool sandbox_seal_open_blocker(bool has_leases, struct halite_error *err)
{
    uint32_t to_see_openers = CAP_TO_MASK(CAP_SYS_PTRACE) | CAP_TO_MASK(CAP_DAC_READ_SEARCH);

    if (!drop_capabilities(CAP_TO_MASK(CAP_LEASE) | (has_leases ? 0 : to_see_openers)) ||
        prctl(PR_SET_DUMPABLE, 0) < 0) {
        return halite_fail_errno(err, errno, "cannot drop privileges");
    }
    return seal(has_leases ? BLOCKER : BLOCKER | LEASELESS, FD_LIMIT, err);
}
