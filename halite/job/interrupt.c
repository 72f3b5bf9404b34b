/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The signals stay blocked and are noticed as pending, so that no system call is ever cut short. */
#include "halite/job/interrupt.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "halite/base/util.h"

static sigset_t ending_signals(void)
{
    sigset_t set;

    sigemptyset(&set);
    sigaddset(&set, SIGHUP);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGQUIT);
    sigaddset(&set, SIGTERM);
    /* A blocked signal is kept even if it is ignored, which would defeat nohup. */
    for (int number = SIGHUP; number <= SIGQUIT; number++) {
        struct sigaction action;

        if (sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN) {
            sigdelset(&set, number);
        }
    }
    return set;
}

static _Noreturn void follow(pid_t child, const sigset_t *signals)
{
    int status;

    while (waitpid(child, &status, WNOHANG) != child) {
        int number = sigwaitinfo(signals, NULL);

        if (number > 0 && number != SIGCHLD) {
            kill(child, number);
        }
    }
    _exit(WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_FAILURE);
}

bool interrupt_guard(struct halite_error *err)
{
    sigset_t signals = ending_signals();
    pid_t parent = getpid();

    sigaddset(&signals, SIGCHLD);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    pid_t child = fork();

    if (child < 0) {
        return halite_fail_errno(err, errno, "cannot fork");
    }
    if (child > 0) {
        follow(child, &signals);
    }
    /* None of these may strike while the guest is paused. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGTSTP, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    return getppid() == parent || halite_fail(err, HALITE_CANCELLED, "interrupted");
}

bool interrupt_check(struct halite_error *err)
{
    sigset_t signals = ending_signals(), pending;

    sigpending(&pending);
    for (int number = SIGHUP; number <= SIGTERM; number++) {
        if (sigismember(&signals, number) && sigismember(&pending, number)) {
            return halite_fail(err, HALITE_CANCELLED, "interrupted");
        }
    }
    return true;
}

bool interrupt_wait(int fd, int timeout_ms, struct halite_error *err)
{
    sigset_t signals = ending_signals();
    /* It is never read, so the signal stays pending for every thread to see. */
    AUTO_CLOSE int signal_fd = signalfd(-1, &signals, SFD_CLOEXEC);
    struct pollfd fds[] = { { signal_fd, POLLIN, 0 }, { fd, POLLIN, 0 } };

    while (poll(fds, 2, timeout_ms) < 0 && errno == EINTR) {
    }
    return interrupt_check(err);
}
