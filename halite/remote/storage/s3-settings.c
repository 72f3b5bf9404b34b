/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/storage/s3-settings.h"

#include "halite/remote/storage/s3-profile.h"

#define TOKEN "[!#-&(-~]"
#define CURLY_QUOTE "\xe2\x80[\x98-\x9f]"

enum {
    DEFAULT_ATTEMPTS = 10,
    MAX_ATTEMPTS = 1000
};

static const char *variable(const char *name)
{
    const char *value = g_getenv(name);

    return value && *value ? value : NULL;
}

/* A variable that was read from a file may have that file's quotes or carriage return. */
static char *trimmed(const char *text)
{
    return text ? halite_profile_unquote(g_strstrip(g_strdup(text))) : NULL;
}

static bool matches(const char *pattern, const char *text)
{
    return g_regex_match_simple(pattern, text, G_REGEX_RAW | G_REGEX_DOLLAR_ENDONLY, 0);
}

/* GLib's answer is fixed at its first use, and a worker or a scheduled run sets HOME later. */
static const char *home_directory(void)
{
    return variable("HOME") ?: g_get_home_dir();
}

static char *file_named(const char *name, const char *usual)
{
    const char *path = variable(name) ?: usual;

    return g_str_has_prefix(path, "~/") ? g_build_filename(home_directory(), path + 2, NULL)
                                        : g_strdup(path);
}

static bool read_profile(GHashTable *values, struct halite_error *err)
{
    g_autofree char *chosen = trimmed(variable("AWS_PROFILE") ?: variable("AWS_DEFAULT_PROFILE"));
    g_autofree char *config = file_named("AWS_CONFIG_FILE", "~/.aws/config");
    g_autofree char *credentials = file_named("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials");
    const char *name = chosen ?: "default";
    g_autofree char *section = g_strconcat("profile ", name, NULL);
    bool is_default = g_str_equal(name, "default"), is_found = is_default;

    if ((is_default && !halite_profile_read(config, name, values, &is_found, err)) ||
        !halite_profile_read(config, section, values, &is_found, err) ||
        !halite_profile_read(credentials, name, values, &is_found, err)) {
        return false;
    }
    const char *services = g_hash_table_lookup(values, "services");
    g_autofree char *more = services ? g_strconcat("services ", services, NULL) : NULL;

    if (!is_found) {
        return halite_fail(err, HALITE_INVALID, "there is no AWS profile '%s' in %s or %s", name,
                           config, credentials);
    }
    is_found = false;
    return !more ||
           (halite_profile_read(config, more, values, &is_found, err) &&
            (is_found || halite_fail(err, HALITE_INVALID, "%s has no [%s]", config, more)));
}

static bool find_process(struct halite_s3_settings *s, GHashTable *profile,
                         struct halite_error *err)
{
    const char *unsafe = g_hash_table_lookup(profile, HALITE_UNSAFE_FILE);

    if (unsafe) {
        return halite_fail(err, HALITE_INVALID,
                           "credential_process is not run, because another user can change %s; "
                           "put the profile in a file that only this user or root can write",
                           unsafe);
    }
    return g_shell_parse_argv(g_hash_table_lookup(profile, HALITE_CREDENTIAL_PROCESS), NULL,
                              &s->process, NULL) ||
           halite_fail(err, HALITE_INVALID,
                       "the profile's credential_process is empty or has an unclosed quote");
}

static bool find_credentials(struct halite_s3_settings *s, GHashTable *profile,
                             struct halite_error *err)
{
    if (variable("AWS_ACCESS_KEY_ID")) {
        s->key_id = trimmed(variable("AWS_ACCESS_KEY_ID"));
        s->secret = trimmed(variable("AWS_SECRET_ACCESS_KEY"));
        s->token = trimmed(variable("AWS_SESSION_TOKEN"));
    } else if (!g_hash_table_contains(profile, "role_arn")) {
        s->key_id = g_strdup(g_hash_table_lookup(profile, "aws_access_key_id"));
        s->secret = g_strdup(g_hash_table_lookup(profile, "aws_secret_access_key"));
        s->token = g_strdup(g_hash_table_lookup(profile, "aws_session_token"));
        if (!s->key_id && g_hash_table_contains(profile, HALITE_CREDENTIAL_PROCESS)) {
            return find_process(s, profile, err);
        }
    }
    if (!s->key_id || !s->secret) {
        return halite_fail(err, HALITE_INVALID,
                           "there are no credentials for S3; set AWS_ACCESS_KEY_ID and "
                           "AWS_SECRET_ACCESS_KEY, which sudo drops, or put them in "
                           "%s/.aws/credentials. For a role or SSO, use a profile whose "
                           "credential_process is 'aws configure export-credentials'",
                           home_directory());
    }
    return halite_s3_settings_check_credentials(s, err);
}

bool halite_s3_settings_check_credentials(const struct halite_s3_settings *s,
                                          struct halite_error *err)
{
    return (matches("^" TOKEN "+$", s->key_id) && matches("^" TOKEN "*$", s->token ?: "") &&
            !matches("^" CURLY_QUOTE, s->secret)) ||
           halite_fail(err, HALITE_INVALID,
                       "an AWS access key or session token has a space, a quote or a strange "
                       "character in it; copy it again");
}

static bool find_base(struct halite_s3_settings *s, const char *bucket, GHashTable *profile,
                      struct halite_error *err)
{
    g_autofree char *given = trimmed(variable("AWS_ENDPOINT_URL_S3")
                                         ?: variable("AWS_ENDPOINT_URL")
                                         ?: g_hash_table_lookup(profile, "s3.endpoint_url")
                                         ?: g_hash_table_lookup(profile, "endpoint_url"));
    g_autofree char *endpoint =
        given ? g_strdup(given)
              : g_strdup_printf("https://s3.%s.amazonaws.com%s", s->region,
                                g_str_has_prefix(s->region, "cn-") ? ".cn" : "");
    const char *style = g_hash_table_lookup(profile, "s3.addressing_style") ?: "auto";
    /* Amazon's certificate covers only one label before its own name. */
    bool is_in_host =
        g_ascii_strcasecmp(style, "virtual") == 0 ||
        (g_ascii_strcasecmp(style, "path") != 0 && !given && matches("^[a-z0-9-]+$", bucket));

    if (!matches("(?i)^https?://[^/@?#\\s][^@?#\\s]*$", endpoint)) {
        return halite_fail(err, HALITE_INVALID,
                           "the S3 endpoint must be like https://HOST or http://HOST:PORT, without "
                           "a password; correct AWS_ENDPOINT_URL or the profile's endpoint_url");
    }
    while (g_str_has_suffix(endpoint, "/")) {
        *strrchr(endpoint, '/') = '\0';
    }
    const char *host = strstr(endpoint, "//") + 2;

    s->base = is_in_host
                  ? g_strdup_printf("%.*s%s.%s", (int)(host - endpoint), endpoint, bucket, host)
                  : g_strconcat(endpoint, "/", bucket, NULL);
    return true;
}

static bool find_the_rest(struct halite_s3_settings *s, GHashTable *profile,
                          struct halite_error *err)
{
    g_autofree char *attempts =
        trimmed(variable("AWS_MAX_ATTEMPTS") ?: g_hash_table_lookup(profile, "max_attempts"));
    guint64 count = DEFAULT_ATTEMPTS;

    s->ca_bundle = trimmed(variable("AWS_CA_BUNDLE") ?: g_hash_table_lookup(profile, "ca_bundle"));
    s->region = trimmed(variable("AWS_REGION")
                            ?: variable("AWS_DEFAULT_REGION")
                            ?: g_hash_table_lookup(profile, "region") ?: "us-east-1");
    if (attempts && !g_ascii_string_to_unsigned(attempts, 10, 1, MAX_ATTEMPTS, &count, NULL)) {
        return halite_fail(err, HALITE_INVALID,
                           "AWS_MAX_ATTEMPTS or max_attempts must be from 1 to %d, not '%s'",
                           MAX_ATTEMPTS, attempts);
    }
    s->max_attempts = count;
    return matches("^[A-Za-z0-9_-]{1,64}$", s->region) ||
           halite_fail(err, HALITE_INVALID, "'%s' is not a region such as eu-west-1", s->region);
}

struct halite_s3_settings *halite_s3_settings_new(const char *bucket, struct halite_error *err)
{
    AUTO(halite_s3_settings) *s = g_new0(struct halite_s3_settings, 1);
    g_autoptr(GHashTable) profile = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);

    s->bucket = g_strdup(bucket);
    return read_profile(profile, err) && find_credentials(s, profile, err) &&
                   find_the_rest(s, profile, err) && find_base(s, bucket, profile, err)
               ? TAKE(s)
               : NULL;
}

void halite_s3_settings_free(struct halite_s3_settings *settings)
{
    if (settings) {
        g_free(settings->base);
        g_free(settings->bucket);
        g_free(settings->region);
        g_strfreev(settings->process);
        g_free(settings->key_id);
        g_free(settings->secret);
        g_free(settings->token);
        g_free(settings->ca_bundle);
        g_free(settings);
    }
}
