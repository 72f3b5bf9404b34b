/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halited's command line. */
#include <getopt.h>
#include <grp.h>
#include <pwd.h>
#include <stdio.h>

#include "halite/base/util.h"
#include "restore-daemon/common/protocol.h"
#include "restore-daemon/halited/listener.h"
#include "restore-daemon/halited/log.h"
#include "restore-daemon/halited/supervisor.h"

#define EXIT_MISUSE 2
#define DEFAULT_MAX_WORKERS 256
#define WORKER_LIMIT 65536

static const char help[] =
    "Usage: halited [OPTIONS]\n"
    "\n"
    "Serves lazy restores of QEMU guests, with one worker process for each.\n"
    "Stays in the foreground, and logs to stderr.\n"
    "\n"
    "  --socket PATH    listen here, unless systemd passes a socket\n"
    "                   (default: " HALITE_DEFAULT_SOCKET ")\n"
    "  --group GROUP    who may connect, besides root and halited's own user\n"
    "                   (default, for root: kvm, if there is such a group)\n"
    "  --user USER      whom workers run as, if halited is root (default: nobody)\n"
    "  --max-workers N  how many guests to serve at once (default: 256)\n"
    "  --help, --version\n";

struct arguments {
    const char *socket_path, *group, *user;
    unsigned max_workers;
};

/* Returns an exit status, or -1 to go on. */
static int parse(int argc, char **argv, struct arguments *arguments)
{
    static const struct option options[] = {
        { "socket", required_argument, NULL, 's' },
        { "group", required_argument, NULL, 'g' },
        { "user", required_argument, NULL, 'u' },
        { "max-workers", required_argument, NULL, 'n' },
        { "help", no_argument, NULL, 'h' },
        { "version", no_argument, NULL, 'v' },
        { 0 },
    };

    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        char *end;
        long count;

        switch (option) {
        case 's':
            arguments->socket_path = optarg;
            break;
        case 'g':
            arguments->group = optarg;
            break;
        case 'u':
            arguments->user = optarg;
            break;
        case 'n':
            count = strtol(optarg, &end, 10);
            if (*end || count < 1 || count > WORKER_LIMIT) {
                log_line("--max-workers takes a number from 1 to %d", WORKER_LIMIT);
                return EXIT_MISUSE;
            }
            arguments->max_workers = (unsigned)count;
            break;
        case 'h':
        case 'v':
            fputs(option == 'h' ? help : "halited " HALITE_VERSION "\n", stdout);
            return EXIT_SUCCESS;
        default:
            fputs("Try 'halited --help'.\n", stderr);
            return EXIT_MISUSE;
        }
    }
    if (optind < argc) {
        log_line("unexpected argument '%s'; try 'halited --help'", argv[optind]);
        return EXIT_MISUSE;
    }
    return -1;
}

static bool resolve(const struct arguments *arguments, struct supervisor_options *options,
                    struct halite_error *err)
{
    const char *group_name = arguments->group ? arguments->group : geteuid() == 0 ? "kvm" : NULL;
    const struct group *group = group_name ? getgrnam(group_name) : NULL;
    const char *user_name = arguments->user ? arguments->user : "nobody";
    const struct passwd *user = getpwnam(user_name);

    if (arguments->group && !group) {
        return halite_fail(err, HALITE_INVALID, "there is no group '%s'; name QEMU's with --group",
                           arguments->group);
    }
    if (!user || user->pw_uid == 0) {
        return halite_fail(err, HALITE_INVALID,
                           "'%s' is not a user without privileges; name one with --user",
                           user_name);
    }
    *options = (struct supervisor_options){
        .group = group ? group->gr_gid : NO_GROUP,
        .worker_identity = { user->pw_uid, user->pw_gid },
        .max_workers = arguments->max_workers,
    };
    return true;
}

static bool run(const struct arguments *arguments, struct halite_error *err)
{
    struct supervisor_options options;
    AUTO_CLOSE int listener = listener_inherited();
    bool inherited = listener >= 0;

    if (!resolve(arguments, &options, err) || !log_limit_rate(err) ||
        (!inherited &&
         (listener = listener_open(arguments->socket_path, options.group, err)) < 0)) {
        return false;
    }
    bool good = supervisor_run(listener, &options, err);

    if (!inherited) {
        unlink(arguments->socket_path);
    }
    return good;
}

int main(int argc, char **argv)
{
    struct arguments arguments = { HALITE_DEFAULT_SOCKET, NULL, NULL, DEFAULT_MAX_WORKERS };
    struct halite_error err;
    int status = parse(argc, argv, &arguments);

    if (status >= 0) {
        return status;
    }
    if (!run(&arguments, &err)) {
        log_line("%s", err.message);
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}
