/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Whoever has the listening socket is the service. The directory's flock is held to make one. */
#include "halite/job/service-socket.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "halite/base/fds.h"
#include "halite/host/daemon.h"

#define SOCKET "socket"
#define SOCKET_TYPE (SOCK_STREAM | SOCK_NONBLOCK)
/* What libvirt needs, and no credentials: the service outlives the command that has those. */
#define INHERITED "^(PATH|HOME|LANG|LD_LIBRARY_PATH|(LC|XDG|LIBVIRT)_\\w+)="

enum {
    ANSWER_MS = 30000,
    CALL_ATTEMPTS = 3 /* A service that is just ending hangs up. */
};

char *service_directory(const char *root)
{
    g_autofree char *hash = g_compute_checksum_for_string(G_CHECKSUM_SHA256, root, -1);

    return g_strdup_printf("%s/halite-serve/%.16s",
                           geteuid() == 0 ? "/run" : g_get_user_runtime_dir(),
                           g_str_equal(root, HALITE_DEFAULT_ROOT) ? "default" : hash);
}

int service_open_directory(const char *root, struct halite_error *err)
{
    g_autofree char *path = service_directory(root);
    AUTO_CLOSE int fd =
        g_mkdir_with_parents(path, 0700) < 0 ? -1 : open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct stat status;

    if (fd < 0 || fstat(fd, &status) < 0) {
        halite_error_set_errno(err, errno, "cannot make %s for 'halite serve'", path);
    } else if (status.st_uid != geteuid() || status.st_mode & (S_IRWXG | S_IRWXO)) {
        halite_error_set(err, HALITE_INVALID,
                         "other users have access to %s; give it to this user, with mode 0700",
                         path);
    } else {
        return take_fd(&fd);
    }
    return -1;
}

/* Through the fd, since the path may be too long for a socket's address. */
static struct halite_address address_in(int directory)
{
    struct halite_address address = { { .sun_family = AF_UNIX }, sizeof(address.un) };

    g_snprintf(address.un.sun_path, sizeof(address.un.sun_path), "/proc/self/fd/%d/" SOCKET,
               directory);
    return address;
}

/* Returns a connection, or -1. If nothing listened, *listener is the new socket that it goes to. */
static int connect_or_listen(int directory, int *listener, struct halite_error *err)
{
    int fd = flock(directory, LOCK_EX) < 0
                 ? -1
                 : halite_socket_connect(address_in(directory), SOCKET_TYPE);

    if (fd < 0 && (errno == ENOENT || errno == ECONNREFUSED)) {
        unlinkat(directory, SOCKET, 0);
        if ((*listener = halite_socket_listen(address_in(directory), SOCKET_TYPE)) >= 0) {
            fd = halite_socket_connect(address_in(directory), SOCKET_TYPE);
        }
    }
    if (fd < 0) {
        halite_error_set_errno(err, errno, "cannot reach the socket of 'halite serve'");
    }
    flock(directory, LOCK_UN);
    return fd;
}

int service_listen(const char *root, struct halite_error *err)
{
    AUTO_CLOSE int directory = service_open_directory(root, err), listener = -1;
    AUTO_CLOSE int call = directory < 0 ? -1 : connect_or_listen(directory, &listener, err);

    if (call >= 0 && listener < 0) {
        halite_error_set(
            err, HALITE_INVALID,
            "'halite serve' is running already for %s, or systemd starts it when it is needed",
            root);
    }
    return call < 0 ? -1 : take_fd(&listener);
}

static void detach(G_GNUC_UNUSED void *opaque)
{
    sigset_t none;

    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    setsid();
}

static bool spawn(const char *root, int directory, int listener, struct halite_error *err)
{
    static const char *const argv[] = { "/proc/self/exe", "halite", "serve", NULL };
    g_autoptr(GStrvBuilder) builder = g_strv_builder_new();
    g_autofree char *catalogue = g_strconcat("HALITE_CATALOGUE=", root, NULL);
    AUTO_CLOSE int log = openat(directory, "log", O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    g_autoptr(GError) error = NULL;

    for (char **variable = environ; *variable; variable++) {
        if (g_regex_match_simple(INHERITED, *variable, G_REGEX_RAW, 0)) {
            g_strv_builder_add(builder, *variable);
        }
    }
    g_strv_builder_add_many(builder, catalogue, "LISTEN_FDS=1", NULL);
    g_auto(GStrv) variables = g_strv_builder_end(builder);

    if (log < 0) {
        return halite_fail_errno(err, errno, "cannot open the log of 'halite serve'");
    }
    return g_spawn_async_with_pipes_and_fds("/", argv, (const char *const *)variables,
                                            G_SPAWN_FILE_AND_ARGV_ZERO, detach, NULL, -1, log, log,
                                            &listener, &(int){ SERVICE_LISTENER_FD }, 1, NULL, NULL,
                                            NULL, NULL, &error) ||
           halite_fail(err, HALITE_IO, "cannot start 'halite serve': %s", error->message);
}

bool service_call(const char *root, bool waits, struct halite_error *err)
{
    AUTO_CLOSE int directory = service_open_directory(root, err);

    for (unsigned i = 0; i < CALL_ATTEMPTS; i++) {
        AUTO_CLOSE int listener = -1;
        AUTO_CLOSE int call = directory < 0 ? -1 : connect_or_listen(directory, &listener, err);
        char answer;

        if (call < 0 || (listener >= 0 && !spawn(root, directory, listener, err))) {
            return false;
        }
        close_fd(&listener);
        if (waits && poll(&(struct pollfd){ call, POLLIN, 0 }, 1, ANSWER_MS) == 0) {
            break;
        }
        if (!waits || read(call, &answer, 1) == 1) {
            return true;
        }
    }
    g_autofree char *path = service_directory(root);

    return halite_fail(
        err, HALITE_IO,
        "'halite serve' does not answer; see 'journalctl -u halite-serve', or %s/log", path);
}

void service_answer(int listener, void (*look)(void))
{
    AUTO_CLOSE int call = accept4(listener, NULL, NULL, SOCK_CLOEXEC);

    if (call >= 0 && halite_socket_peer(call).uid == geteuid()) {
        look();
        send(call, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
}
