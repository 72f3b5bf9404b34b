/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The service's workers give up root, and the command needs root's files to renew credentials hours
 * later. So a shell is started at once, and stays the user that it is. For each line that it reads
 * it runs the command; it takes nothing else from us, and ends when we do.
 */
#include "halite/remote/storage/s3-credentials.h"

#include <errno.h>
#include <signal.h>
#include <sys/socket.h>

#include "halite/job/interrupt.h"
#include "halite/text/json.h"

/* $0 marks the end of the output. The command and its arguments are never parsed by the shell. */
#define RUNNER                                                                                     \
    "while read -r _; do timeout --foreground -k 5 60 \"$@\" </dev/null; echo \"$0$?\"; done"

#define MAX_OUTPUT_BYTES (64 * KIB)

enum {
    RENEWAL_MARGIN_S = 300,
    RETRY_S = 1, /* The least time from one run of the command to the next. */
    EXIT_TIMED_OUT = 124,
    EXIT_NOT_FOUND = 127
};

struct halite_s3_credentials {
    const struct halite_s3_settings *settings;
    char *marker;

    /* Held while the command runs, and taken before the other. */
    GMutex renewal_mutex;
    int channel;                 /* To the shell; or -1. */
    int64_t tried_us;            /* Monotonic. */
    struct halite_error failure; /* Of that try, if it failed. */

    /* The rest is changed under both mutexes, and read under either. */
    GMutex mutex;
    struct halite_s3_settings *present; /* NULL until the command has worked. */
    int64_t renewal_s, expiry_s;        /* By the wall clock. */
};

static struct halite_s3_settings *signer_new(const struct halite_s3_settings *settings,
                                             const char *key_id, const char *secret,
                                             const char *token)
{
    struct halite_s3_settings signer = { .region = g_strdup(settings->region),
                                         .key_id = g_strdup(key_id),
                                         .secret = g_strdup(secret),
                                         .token = g_strdup(token) };

    return g_memdup2(&signer, sizeof(signer));
}

static void unblock_signals(G_GNUC_UNUSED void *opaque)
{
    sigset_t none;

    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

static bool start_runner(struct halite_s3_credentials *c, struct halite_error *err)
{
    g_autoptr(GStrvBuilder) builder = g_strv_builder_new();
    g_autoptr(GError) error = NULL;
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0) {
        return halite_fail_errno(err, errno, "cannot run credential_process");
    }
    AUTO_CLOSE int far_end = ends[1];

    c->channel = ends[0];
    c->marker = g_uuid_string_random();
    g_strv_builder_add_many(builder, "/bin/sh", "-c", RUNNER, c->marker, NULL);
    g_strv_builder_addv(builder, (const char **)c->settings->process);
    g_auto(GStrv) argv = g_strv_builder_end(builder);

    /* What it complains of may include secrets, so that goes to a terminal but never to a log. */
    return g_spawn_async_with_fds(NULL, argv, NULL,
                                  isatty(STDERR_FILENO) ? 0 : G_SPAWN_STDERR_TO_DEV_NULL,
                                  unblock_signals, NULL, NULL, far_end, far_end, -1, &error) ||
           halite_fail(err, HALITE_IO, "cannot run credential_process: %s", error->message);
}

/* Returns the exit status, or -1. Then the channel is out of step, and of no more use. */
static int run_command(const struct halite_s3_credentials *c, GString *output,
                       struct halite_error *err)
{
    char buffer[4096];

    for (ssize_t count = send(c->channel, "\n", 1, MSG_NOSIGNAL); count > 0;) {
        if (!interrupt_wait(c->channel, -1, err)) {
            return -1;
        }
        count = read(c->channel, buffer, sizeof(buffer));
        g_string_append_len(output, buffer, MAX(count, 0));
        char *end = memmem(output->str, output->len, c->marker, strlen(c->marker));

        if (end && strchr(end, '\n')) {
            *end = '\0';
            return (int)g_ascii_strtoull(end + strlen(c->marker), NULL, 10);
        }
        if (output->len > MAX_OUTPUT_BYTES) {
            return halite_fail_fd(err, HALITE_INVALID, "it prints more than 64 KiB");
        }
    }
    return halite_fail_fd(err, HALITE_IO, "the shell that runs it has ended; restart process %d",
                          getpid());
}

/* The output is never quoted. */
static bool take_output(struct halite_s3_credentials *c, const char *text, struct halite_error *err)
{
    g_autoptr(json_object) reply = json_tokener_parse(text);
    g_autoptr(GTimeZone) utc = g_time_zone_new_utc();
    g_autoptr(GDateTime) expiry = g_date_time_new_from_iso8601(json_text(reply, "Expiration"), utc);
    int64_t now_s = g_get_real_time() / G_USEC_PER_SEC;

    if (json_count(reply, "Version") != 1 || !*json_text(reply, "AccessKeyId") ||
        !*json_text(reply, "SecretAccessKey")) {
        return halite_fail(err, HALITE_INVALID,
                           "it must print JSON with \"Version\": 1, \"AccessKeyId\" and "
                           "\"SecretAccessKey\"");
    }
    if (!expiry && *json_text(reply, "Expiration")) {
        return halite_fail(err, HALITE_INVALID,
                           "its \"Expiration\" must be a time such as 2030-01-31T12:00:00Z");
    }
    int64_t expiry_s = expiry ? g_date_time_to_unix(expiry) : INT64_MAX;
    AUTO(halite_s3_settings) *fresh =
        signer_new(c->settings, json_text(reply, "AccessKeyId"),
                   json_text(reply, "SecretAccessKey"), json_text(reply, "SessionToken"));

    if (expiry_s <= now_s) {
        return halite_fail(err, HALITE_IO,
                           "the credentials that it prints have expired, by this host's clock");
    }
    if (!halite_s3_settings_check_credentials(fresh, err)) {
        return false;
    }
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&c->mutex);

    halite_s3_settings_free(c->present);
    c->present = TAKE(fresh);
    c->expiry_s = expiry_s;
    c->renewal_s = expiry_s - MIN((expiry_s - now_s) / 2, RENEWAL_MARGIN_S);
    return true;
}

static void renew_locked(struct halite_s3_credentials *c)
{
    struct halite_error *err = &c->failure;

    if (c->channel < 0 ||
        (c->tried_us && g_get_monotonic_time() - c->tried_us < RETRY_S * G_USEC_PER_SEC)) {
        return;
    }
    g_autoptr(GString) output = g_string_new(NULL);
    int status = run_command(c, output, err);

    c->tried_us = g_get_monotonic_time();
    if (status < 0) {
        close_fd(&c->channel);
    } else if (status == EXIT_TIMED_OUT) {
        halite_error_set(err, HALITE_IO, "it did not end within 60 s");
    } else if (status == EXIT_NOT_FOUND) {
        halite_error_set(err, HALITE_INVALID, "it was not found; give its full path");
    } else if (status) {
        halite_error_set(err, HALITE_IO, "it exited with %d; run it by hand to see why", status);
    } else if (take_output(c, output->str, err)) {
        halite_error_set(err, HALITE_IO, "the credentials that it printed have expired");
    }
    halite_error_prefix(err, "credential_process %s", c->settings->process[0]);
}

/* NULL if there are none that last. */
static struct halite_s3_settings *copy_present(struct halite_s3_credentials *c, bool *is_due)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&c->mutex);
    int64_t now_s = g_get_real_time() / G_USEC_PER_SEC;

    *is_due = now_s >= c->renewal_s;
    return c->present && now_s < c->expiry_s
               ? signer_new(c->settings, c->present->key_id, c->present->secret, c->present->token)
               : NULL;
}

/* While one thread renews them, or that fails, the old ones serve for as long as they last. */
struct halite_s3_settings *halite_s3_credentials_get(struct halite_s3_credentials *c,
                                                     struct halite_error *err)
{
    bool is_due;
    AUTO(halite_s3_settings) *old = copy_present(c, &is_due);

    if (!old) {
        g_mutex_lock(&c->renewal_mutex);
    } else if (!is_due || !g_mutex_trylock(&c->renewal_mutex)) {
        return TAKE(old);
    }
    if (g_get_real_time() / G_USEC_PER_SEC >= c->renewal_s) {
        renew_locked(c);
    }
    struct halite_s3_settings *present = copy_present(c, &is_due);

    if (!present) {
        *err = c->failure;
    }
    g_mutex_unlock(&c->renewal_mutex);
    return present;
}

static bool are_present_locked(const struct halite_s3_credentials *c,
                               const struct halite_s3_settings *used)
{
    return g_str_equal(c->present->key_id, used->key_id) &&
           g_str_equal(c->present->secret, used->secret) &&
           g_strcmp0(c->present->token, used->token) == 0;
}

bool halite_s3_credentials_replace(struct halite_s3_credentials *c,
                                   const struct halite_s3_settings *used)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&c->renewal_mutex);

    if (are_present_locked(c, used)) {
        renew_locked(c);
    }
    return !are_present_locked(c, used);
}

struct halite_s3_credentials *halite_s3_credentials_new(const struct halite_s3_settings *settings,
                                                        struct halite_error *err)
{
    AUTO(halite_s3_credentials) *c = g_new0(struct halite_s3_credentials, 1);

    c->settings = settings;
    c->channel = -1;
    g_mutex_init(&c->mutex);
    g_mutex_init(&c->renewal_mutex);
    if (settings->process) {
        return start_runner(c, err) ? TAKE(c) : NULL;
    }
    c->present = signer_new(settings, settings->key_id, settings->secret, settings->token);
    c->renewal_s = c->expiry_s = INT64_MAX;
    return TAKE(c);
}

void halite_s3_credentials_free(struct halite_s3_credentials *c)
{
    if (c) {
        close_fd(&c->channel);
        halite_s3_settings_free(c->present);
        g_mutex_clear(&c->mutex);
        g_mutex_clear(&c->renewal_mutex);
        g_free(c->marker);
        g_free(c);
    }
}
