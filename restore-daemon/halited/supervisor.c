/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/halited/supervisor.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "halite/base/util.h"
#include "restore-daemon/halited/listener.h"
#include "restore-daemon/halited/log.h"
#include "restore-daemon/halited/worker.h"

/* A QEMU needs one. The rest are for those it has just hung up on. */
#define WORKERS_PER_PROCESS 4u
#define HANG_UP_US 1000
#define WORKER_SOCKET 3
#define WORKER_SHARES (WORKER_SOCKET + 1)
#define OUT_OF_FDS_WAIT_US 10000

enum {
    POLL_SIGNALS,
    POLL_LISTENER,
    POLL_CHILDREN
};

struct child {
    pid_t pid;
    struct ucred peer;
};

struct supervisor {
    const struct supervisor_options *options;
    /* A child's entry in `fds` is its connection, kept to see the client hang up. */
    struct pollfd *fds;
    struct child *children;
    unsigned child_count;
    int shares_fd;
};

static void ignore_signal(int number)
{
    (void)number;
}

/*
 * Closing a connection releases the fds that were sent on it and never read, and a lingering TCP
 * socket among them would make that sleep. A signal ends such a sleep.
 */
static void hang_up(int *socket)
{
    setitimer(ITIMER_REAL, &(struct itimerval){ { 0, HANG_UP_US }, { 0, HANG_UP_US } }, NULL);
    close_fd(socket);
    setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL);
}

static bool has_room(const struct supervisor *self, const struct ucred *peer,
                     struct halite_error *err)
{
    unsigned limit = self->options->max_workers, same_process = 0, same_user = 0;

    for (unsigned i = 0; i < self->child_count; i++) {
        /* The pid is 0 for a client in a namespace that we cannot see into. */
        same_process += peer->pid && self->children[i].peer.pid == peer->pid;
        same_user += peer->uid && self->children[i].peer.uid == peer->uid;
    }
    if (same_process >= WORKERS_PER_PROCESS) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "process %d has too many connections to halited", peer->pid);
    }
    /* No user but root can take every place. */
    return (self->child_count < limit && same_user < limit - limit / 4) ||
           halite_fail(err, HALITE_UNSUPPORTED,
                       "all workers are busy; raise halited's --max-workers");
}

static _Noreturn void become_worker(const struct supervisor *self, int socket)
{
    int shares_fd = fcntl(self->shares_fd, F_DUPFD, WORKER_SHARES + 1);
    sigset_t none;

    /* Above all, it must not hold the connections of other guests. */
    if (dup2(socket, WORKER_SOCKET) < 0 || dup2(shares_fd, WORKER_SHARES) < 0 ||
        close_range(WORKER_SHARES + 1, ~0U, 0) < 0) {
        _exit(EXIT_FAILURE);
    }
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    worker_run(WORKER_SOCKET, self->options->worker_identity, WORKER_SHARES);
}

static void accept_client(struct supervisor *self)
{
    int socket = accept4(self->fds[POLL_LISTENER].fd, NULL, NULL, SOCK_CLOEXEC);
    struct child child;
    struct halite_error err;

    if (socket < 0) {
        if (errno == EMFILE || errno == ENFILE) {
            usleep(OUT_OF_FDS_WAIT_US);
        }
        return;
    }
    if (!listener_admits(socket, self->options->group, &child.peer, &err) ||
        !has_room(self, &child.peer, &err) ||
        ((child.pid = fork()) < 0 && !halite_fail_errno(&err, errno, "cannot start a worker"))) {
        worker_refuse(socket, &err);
        hang_up(&socket);
        return;
    }
    if (child.pid == 0) {
        become_worker(self, socket);
    }
    self->fds[POLL_CHILDREN + self->child_count] = (struct pollfd){ socket, POLLRDHUP, 0 };
    self->children[self->child_count++] = child;
}

/* A client that hangs up has died or taken over, and may be waiting for a frozen worker to go. */
static void kill_abandoned(struct supervisor *self)
{
    for (unsigned i = 0; i < self->child_count; i++) {
        if (self->fds[POLL_CHILDREN + i].revents) {
            kill(self->children[i].pid, SIGKILL);
            hang_up(&self->fds[POLL_CHILDREN + i].fd);
        }
    }
}

static void reap(struct supervisor *self)
{
    int status;

    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        for (unsigned i = 0; i < self->child_count; i++) {
            struct pollfd *connection = &self->fds[POLL_CHILDREN + i];

            if (self->children[i].pid != pid) {
                continue;
            }
            if (WIFSIGNALED(status) && connection->fd >= 0) {
                log_line("worker died, and QEMU goes on without it: pid=%d signal=%d", pid,
                         WTERMSIG(status));
            }
            hang_up(&connection->fd);
            self->children[i] = self->children[--self->child_count];
            *connection = self->fds[POLL_CHILDREN + self->child_count];
            break;
        }
    }
}

static int open_signals(void)
{
    sigset_t signals;

    signal(SIGPIPE, SIG_IGN);
    sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore_signal }, NULL);
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    return signalfd(-1, &signals, SFD_CLOEXEC);
}

bool supervisor_run(int listener, const struct supervisor_options *options,
                    struct halite_error *err)
{
    AUTO_FREE struct pollfd *fds =
        halite_alloc(POLL_CHILDREN + options->max_workers, sizeof(*fds), err);
    AUTO_FREE struct child *children = halite_alloc(options->max_workers, sizeof(*children), err);
    AUTO_CLOSE int signals = open_signals();
    AUTO_CLOSE int shares_fd = halite_disk_shares_create(err);
    struct supervisor self = { options, fds, children, 0, shares_fd };
    struct signalfd_siginfo signal = { .ssi_signo = SIGCHLD };

    if (!fds || !children || signals < 0 || shares_fd < 0) {
        return halite_fail_errno(err, errno, "cannot set up the main loop");
    }
    halite_raise_fd_limit();
    fds[POLL_SIGNALS] = (struct pollfd){ signals, POLLIN, 0 };
    fds[POLL_LISTENER] = (struct pollfd){ listener, POLLIN, 0 };
    log_line("listening: version=" HALITE_VERSION " max_workers=%u", options->max_workers);
    while (signal.ssi_signo == SIGCHLD) {
        if (poll(fds, POLL_CHILDREN + self.child_count, -1) < 0) {
            continue;
        }
        kill_abandoned(&self);
        if (fds[POLL_SIGNALS].revents && read(signals, &signal, sizeof(signal)) > 0) {
            reap(&self);
        }
        if (fds[POLL_LISTENER].revents) {
            accept_client(&self);
        }
    }
    return true;
}
