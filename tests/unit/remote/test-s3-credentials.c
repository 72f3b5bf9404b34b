/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* credential_process, with small shell commands in its place. No request is made. */
#include <criterion/criterion.h>
#include <sys/stat.h>

#include "halite/remote/storage/s3-credentials.h"

/* Prints its own process id as the key, to expire at the time that $1 names. */
#define PRINTS_KEY                                                                                 \
    "printf '{\"Version\": 1, \"AccessKeyId\": \"%s\", \"SecretAccessKey\": \"hush\", "            \
    "\"Expiration\": \"%s\"}' $$ \"$(date -Is -d \"$1\")\""

static struct halite_error err;
static struct halite_s3_settings *settings;
static struct halite_s3_credentials *credentials;

static struct halite_s3_settings *first_of(const char *script, const char *argument, int mode)
{
    g_autofree char *path = NULL, *quoted = g_shell_quote(script);
    g_autofree char *text = g_strdup_printf(
        "[default]\r\ncredential_process = \"/bin/sh\" -c %s - \"%s\"\r\n", quoted, argument);

    close(g_file_open_tmp(NULL, &path, NULL));
    cr_assert(g_file_set_contents(path, text, -1, NULL) && chmod(path, mode) == 0);
    clearenv();
    setenv("AWS_CONFIG_FILE", path, true);
    setenv("AWS_SHARED_CREDENTIALS_FILE", "/dev/null", true);
    halite_s3_credentials_free(TAKE(credentials));
    halite_s3_settings_free(settings);
    settings = halite_s3_settings_new("b", &err);
    unlink(path);
    return settings && (credentials = halite_s3_credentials_new(settings, &err))
               ? halite_s3_credentials_get(credentials, &err)
               : NULL;
}

static bool has_key_of(const struct halite_s3_settings *old)
{
    AUTO(halite_s3_settings) *now = halite_s3_credentials_get(credentials, &err);

    cr_assert(now, "%s", err.message);
    return g_str_equal(now->key_id, old->key_id);
}

Test(s3_credentials, are_kept_until_the_server_refuses_them)
{
    AUTO(halite_s3_settings) *first = first_of(PRINTS_KEY, "1 hour", 0644);

    cr_assert(first, "%s", err.message);
    cr_assert_str_eq(first->secret, "hush");
    g_usleep(1100 * 1000);
    cr_assert(has_key_of(first));
    cr_assert(halite_s3_credentials_replace(credentials, first));
    cr_assert_not(has_key_of(first));
}

Test(s3_credentials, are_renewed_before_they_expire, .timeout = 60)
{
    AUTO(halite_s3_settings) *first = first_of(PRINTS_KEY, "4 seconds", 0644);

    cr_assert(first, "%s", err.message);
    while (has_key_of(first)) {
        g_usleep(50 * 1000);
    }
}

Test(s3_credentials, faults_are_named_and_the_output_is_not)
{
    static const char *const cases[][3] = {
        { "echo hush; exit 3", "", "exited with 3" },
        { "echo hush", "", "must print JSON" },
        { "yes hush", "", "more than 64 KiB" },
        { "exit 127", "", "not found" },
        { PRINTS_KEY, "1 hour ago", "have expired" },
        { PRINTS_KEY " | tr T _", "1 hour", "must be a time" },
        { PRINTS_KEY, "\"", "unclosed quote" },
    };

    for (size_t i = 0; i < ARRAY_COUNT(cases); i++) {
        cr_assert_null(first_of(cases[i][0], cases[i][1], 0644), "case %zu", i);
        cr_assert(strstr(err.message, cases[i][2]) && !strstr(err.message, "hush"), "%s",
                  err.message);
    }
    cr_assert_null(first_of(PRINTS_KEY, "1 hour", 0666));
    cr_assert(strstr(err.message, "another user can change"), "%s", err.message);
}
