/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/job/program.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "halite/job/interrupt.h"

static bool fail_to_start(const char *program, const GError *error, struct halite_error *err)
{
    return halite_fail(err, HALITE_IO, "%s%s", error->message,
                       g_str_equal(program, "qemu-img") ? "; install qemu-utils" : "");
}

static bool check_status(const char *program, int status, char *complaint, struct halite_error *err)
{
    if (WIFSIGNALED(status)) {
        return halite_fail(err, HALITE_IO, "%s: %s", program, g_strsignal(WTERMSIG(status)));
    }
    return status == 0 || halite_fail(err, HALITE_UNSUPPORTED, "%s",
                                      g_strdelimit(g_strstrip(complaint), "\n", ' '));
}

bool program_run(const char *const *argv, char **output, struct halite_error *err)
{
    g_autofree char *said = NULL, *complaint = NULL;
    g_autoptr(GError) error = NULL;
    int status;

    if (!g_spawn_sync(NULL, (char **)argv, NULL, G_SPAWN_SEARCH_PATH, NULL, NULL, &said, &complaint,
                      &status, &error)) {
        return fail_to_start(argv[0], error, err);
    }
    if (!check_status(argv[0], status, complaint, err)) {
        return false;
    }
    if (output) {
        *output = g_steal_pointer(&said);
    }
    return true;
}

static bool read_to_end(int fd, GString *text, struct halite_error *err)
{
    char buffer[1024];

    while (interrupt_wait(fd, -1, err)) {
        ssize_t count = read(fd, buffer, sizeof(buffer));

        if (count <= 0) {
            return count == 0 || halite_fail_errno(err, errno, "cannot read from a pipe");
        }
        g_string_append_len(text, buffer, count);
    }
    return false;
}

bool program_run_long(const char *const *argv, struct halite_error *err)
{
    GSpawnFlags flags =
        G_SPAWN_SEARCH_PATH | G_SPAWN_DO_NOT_REAP_CHILD | G_SPAWN_STDOUT_TO_DEV_NULL;
    g_autoptr(GString) complaint = g_string_new(NULL);
    g_autoptr(GError) error = NULL;
    AUTO_CLOSE int fd = -1;
    GPid pid;
    int status;

    if (!g_spawn_async_with_pipes(NULL, (char **)argv, NULL, flags, NULL, NULL, &pid, NULL, NULL,
                                  &fd, &error)) {
        return fail_to_start(argv[0], error, err);
    }
    bool has_ended = read_to_end(fd, complaint, err);

    /* It has inherited our mask, which blocks the gentler signals. */
    if (!has_ended) {
        kill(pid, SIGKILL);
    }
    if (waitpid(pid, &status, 0) < 0) {
        return halite_fail_errno(err, errno, "cannot wait for %s", argv[0]);
    }
    g_spawn_close_pid(pid);
    return has_ended && check_status(argv[0], status, complaint->str, err);
}

static void tie_to_parent(G_GNUC_UNUSED void *opaque)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

pid_t program_start_server(const char *const *argv, const int *fds, unsigned count,
                           struct halite_error *err)
{
    static const int targets[] = { 3, 4, 5 };
    g_autoptr(GStrvBuilder) builder = g_strv_builder_new();
    g_autofree char *path = g_strconcat("PATH=", g_getenv("PATH") ?: "/usr/bin:/bin", NULL);
    g_autoptr(GError) error = NULL;
    GPid pid = 0;

    g_assert(count <= ARRAY_COUNT(targets));
    /* Only the child knows its id. */
    g_strv_builder_add_many(builder, "/bin/sh", "-c", "LISTEN_PID=$$ exec \"$@\"", "sh", NULL);
    g_strv_builder_addv(builder, (const char **)argv);
    g_auto(GStrv) words = g_strv_builder_end(builder);

    if (!g_spawn_async_with_pipes_and_fds(
            NULL, (const char *const *)words, (const char *[]){ path, "LISTEN_FDS=1", NULL },
            G_SPAWN_DO_NOT_REAP_CHILD, tie_to_parent, NULL, -1, -1, -1, fds, targets, count, &pid,
            NULL, NULL, NULL, &error)) {
        fail_to_start(argv[0], error, err);
    }
    return pid;
}
