/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * When the service dies, the process lingers, so that its ports stay on their bridges: a new one
 * would have to wait for STP. The next service opens the same taps and takes a lock, at which this
 * one ends. Without a successor it ends too, since a guest's frames may still be diverted to it.
 */
#include "halite/service/stand-ins.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <seccomp.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/pidfd.h>

#include "halite/base/fds.h"
#include "halite/catalogue/catalogue.h"
#include "halite/job/service-socket.h"
#include "halite/service/work.h"

enum {
    CONTROL_FD = STDIN_FILENO,
    SEND_TIMEOUT_MS = 10000,
    LINGER_US = 10 * G_USEC_PER_SEC,
    HANDOVER_US = 500 * 1000,
    LOCK_POLL_US = 100 * 1000,
    REST_US = 100 * 1000, /* The kernel drops most of a busy guest's frames meanwhile. */
    BATCH_FRAMES = 64,
    QUEUE_FRAMES = 1000,
    MAX_FRAME_BYTES = 66 * 1024,
    FDS_PER_SLOT = 3
};

struct slot {
    struct stand_in stand_in; /* First. */
    int channel, sides[2];    /* Or -1. */
    int64_t told_wanted_us;
    unsigned told_lost;
    int64_t closed_us; /* When the channel was, or 0. */
};

static GMutex mutex;
static int process = -1; /* A pidfd. Under the mutex. */

static int open_lock(struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_root(false);
    AUTO_CLOSE int directory = service_open_directory(root, err);
    int fd = directory < 0
                 ? -1
                 : openat(directory, "stand-in.lock", O_RDONLY | O_CREAT | O_CLOEXEC, 0600);

    if (directory >= 0 && fd < 0) {
        halite_error_set_errno(err, errno, "cannot open a lock file of 'halite serve'");
    }
    return fd;
}

static bool make_pair(int *ours, int *theirs, struct halite_error *err)
{
    int pair[2];

    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair) < 0) {
        return halite_fail_errno(err, errno, "cannot make a socket");
    }
    *ours = pair[0];
    *theirs = pair[1];
    return true;
}

static bool spawn(int *control, struct halite_error *err)
{
    static int lock = -1;
    AUTO_CLOSE int theirs = -1;

    if (lock < 0 && (lock = open_lock(err)) < 0) {
        return false;
    }
    flock(lock, LOCK_EX);
    close_fd(control);
    close_fd(&process);
    pid_t pid = make_pair(control, &theirs, err)
                    ? work_start("park", "00000000-0000-0000-0000-000000000000", theirs, err)
                    : 0;

    process = pid ? work_await_process(pid) : -1;
    return pid;
}

void stand_ins_kill(void)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&mutex);

    if (process >= 0 && pidfd_send_signal(process, SIGKILL, NULL, 0) == 0) {
        poll(&(struct pollfd){ process, POLLIN, 0 }, 1, SEND_TIMEOUT_MS);
    }
}

int stand_ins_connect(struct halite_error *err)
{
    static int control = -1;
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&mutex);
    HALITE_AUTO_FDS theirs = { { -1 }, 1 };
    AUTO_CLOSE int ours = -1;

    return make_pair(&ours, &theirs.fds[0], err) &&
                   ((control >= 0 &&
                     halite_packet_send(control, "", 1, &theirs, SEND_TIMEOUT_MS, err)) ||
                    (spawn(&control, err) &&
                     halite_packet_send(control, "", 1, &theirs, SEND_TIMEOUT_MS, err)))
               ? take_fd(&ours)
               : -1;
}

/* Above all it cannot name another device to its packet sockets, as sendto() and bind() could. */
static bool seal(struct halite_error *err)
{
    static const int calls[] = {
        SCMP_SYS(brk),   SCMP_SYS(clock_gettime),   SCMP_SYS(close),  SCMP_SYS(exit_group),
        SCMP_SYS(flock), SCMP_SYS(futex),           SCMP_SYS(mremap), SCMP_SYS(munmap),
        SCMP_SYS(poll),  SCMP_SYS(ppoll),           SCMP_SYS(read),   SCMP_SYS(recvmsg),
        SCMP_SYS(write), SCMP_SYS(restart_syscall),
    };
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ERRNO(EPERM));
    int status = filter ? seccomp_rule_add(filter, SCMP_ACT_ALLOW, SCMP_SYS(mmap), 1,
                                           SCMP_A2(SCMP_CMP_MASKED_EQ, PROT_EXEC, 0))
                        : -ENOMEM;

    for (size_t i = 0; !status && i < ARRAY_COUNT(calls); i++) {
        status = seccomp_rule_add(filter, SCMP_ACT_ALLOW, calls[i], 0);
    }
    status = status ?: seccomp_load(filter);
    seccomp_release(filter);
    return !status || halite_fail_errno(err, -status, "cannot install the seccomp filter");
}

/* As on any network, a frame that cannot be sent is lost. */
static void send_frame(struct stand_in *stand_in, enum stand_in_side to, const uint8_t *frame,
                       size_t length)
{
    G_GNUC_UNUSED ssize_t count = write(((struct slot *)stand_in)->sides[to], frame, length);
}

static void slot_free(void *opaque)
{
    struct slot *slot = opaque;

    stand_in_clear(&slot->stand_in);
    close_fd(&slot->sides[SIDE_BRIDGE]);
    close_fd(&slot->sides[SIDE_GUEST]);
    close_fd(&slot->channel);
    g_free(slot);
}

static void read_frames(struct slot *slot, enum stand_in_side side, unsigned most)
{
    static uint8_t frame[MAX_FRAME_BYTES];

    for (unsigned i = 0; i < most && slot->sides[side] >= 0; i++) {
        ssize_t length = read(slot->sides[side], frame, sizeof(frame));

        if (length >= 0) {
            stand_in_receive(&slot->stand_in, side, frame, length, g_get_monotonic_time());
        } else if (errno == EAGAIN) {
            return;
        } else if (errno != EINVAL) { /* That is one frame which its header cannot describe. */
            close_fd(&slot->sides[side]);
        }
    }
}

static void tell(struct slot *slot, bool is_answer)
{
    struct stand_in_message message = { is_answer, slot->stand_in.report };

    if ((is_answer || message.report.wanted_us != slot->told_wanted_us ||
         message.report.lost.count != slot->told_lost) &&
        write(slot->channel, &message, sizeof(message)) > 0) {
        slot->told_wanted_us = message.report.wanted_us;
        slot->told_lost = message.report.lost.count;
    }
}

/* Returns whether the slot goes on. */
static bool obey(struct slot *slot)
{
    struct stand_in_order order;
    HALITE_AUTO_FDS fds = { .count = 0 };
    size_t length = sizeof(order);

    if (!halite_packet_receive(slot->channel, &order, &length, &fds, 0, IGNORE_ERROR)) {
        close_fd(&slot->channel);
        slot->closed_us = g_get_monotonic_time();
        return true;
    }
    for (unsigned side = 0, next = 0; side < ARRAY_COUNT(slot->sides); side++) {
        read_frames(slot, side, QUEUE_FRAMES);
        close_fd(&slot->sides[side]);
        if (order.has_side[side] && next < fds.count) {
            slot->sides[side] = take_fd(&fds.fds[next++]);
        }
    }
    stand_in_configure(&slot->stand_in, &order.config, g_get_monotonic_time());
    tell(slot, true);
    return !order.is_last;
}

/* Returns whether the service is still there. */
static bool accept_channel(GPtrArray *slots)
{
    HALITE_AUTO_FDS fds = { .count = 0 };
    char byte;

    if (!halite_packet_receive(CONTROL_FD, &byte, &(size_t){ 1 }, &fds, 0, IGNORE_ERROR)) {
        return false;
    }
    struct slot slot = { { .send = send_frame },
                         fds.count ? take_fd(fds.fds) : -1,
                         .sides = { -1, -1 } };

    g_ptr_array_add(slots, g_memdup2(&slot, sizeof(slot)));
    return true;
}

/* Adds the slot's fds. Returns the earlier of `due_us` and the time when it has something to do. */
static int64_t prepare(const struct slot *slot, GArray *fds, int64_t now_us, int64_t due_us)
{
    const struct stand_in *s = &slot->stand_in;
    int64_t rested_us = s->config.mode == STAND_IN_WATCH ? s->report.traffic_us + REST_US : 0;
    struct pollfd own[FDS_PER_SLOT] = {
        { slot->sides[SIDE_BRIDGE], POLLIN, 0 },
        { rested_us > now_us ? -1 : slot->sides[SIDE_GUEST], POLLIN, 0 },
        { slot->channel, POLLIN, 0 },
    };

    g_array_append_vals(fds, own, FDS_PER_SLOT);
    due_us = rested_us > now_us ? MIN(due_us, rested_us) : due_us;
    due_us = slot->closed_us ? MIN(due_us, now_us + LOCK_POLL_US) : due_us;
    return s->renewal_us ? MIN(due_us, s->renewal_us) : due_us;
}

/* Returns whether the slot goes on. */
static bool attend(struct slot *slot, const struct pollfd *fds)
{
    int64_t now_us = g_get_monotonic_time();

    for (unsigned side = 0; side < ARRAY_COUNT(slot->sides); side++) {
        read_frames(slot, side, fds[side].revents ? BATCH_FRAMES : 0);
    }
    if (slot->stand_in.renewal_us && slot->stand_in.renewal_us <= now_us) {
        stand_in_renew(&slot->stand_in, now_us);
    }
    tell(slot, false);
    return !fds[2].revents || obey(slot);
}

bool stand_ins_run(G_GNUC_UNUSED const char *path, struct halite_error *err)
{
    g_autoptr(GPtrArray) slots = g_ptr_array_new_with_free_func(slot_free);
    g_autoptr(GArray) fds = g_array_new(false, false, sizeof(struct pollfd));
    AUTO_CLOSE int lock = open_lock(err);
    int64_t end_us = INT64_MAX, orphaned_us = 0;

    if (lock < 0 || !work_drop_privileges(err) || !seal(err)) {
        return false;
    }
    for (int64_t now_us; (now_us = g_get_monotonic_time()) < end_us; g_array_set_size(fds, 0)) {
        int64_t due_us = orphaned_us ? now_us + LOCK_POLL_US : INT64_MAX;
        struct pollfd control = { orphaned_us ? -1 : CONTROL_FD, POLLIN, 0 };

        FOR_EACH (const struct slot, slot, slots) {
            due_us = prepare(slot, fds, now_us, due_us);
        }
        g_array_append_val(fds, control);
        struct pollfd *ready = &g_array_index(fds, struct pollfd, 0);

        poll(ready, fds->len, (int)CLAMP((due_us - now_us) / 1000 + 1, 0, INT_MAX));
        for (guint i = slots->len; i > 0; i--) {
            struct slot *slot = slots->pdata[i - 1];

            /* A channel that closes by itself was given up, and not lost with the service. */
            if (!attend(slot, ready + (i - 1) * FDS_PER_SLOT) ||
                (slot->closed_us && !orphaned_us && now_us > slot->closed_us + HANDOVER_US)) {
                g_ptr_array_remove_index(slots, i - 1);
            }
        }
        if (ready[fds->len - 1].revents && !accept_channel(slots)) {
            orphaned_us = g_get_monotonic_time();
            end_us = orphaned_us + (slots->len ? LINGER_US : 0);
        } else if (orphaned_us && now_us > orphaned_us + LOCK_POLL_US &&
                   (flock(lock, LOCK_SH | LOCK_NB) < 0 || flock(lock, LOCK_UN) < 0)) {
            end_us = MIN(end_us, now_us + HANDOVER_US);
        }
    }
    return true;
}
