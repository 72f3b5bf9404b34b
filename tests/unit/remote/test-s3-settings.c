/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What the AWS variables and files come to. No request is made. */
#include <criterion/criterion.h>
#include <unistd.h>

#include "halite/remote/storage/s3-signature.h"

static struct halite_error err;

static void set_file(const char *variable, const char *text, char **path)
{
    close(g_file_open_tmp(NULL, path, NULL));
    cr_assert(g_file_set_contents(*path, text, -1, NULL));
    setenv(variable, *path, true);
}

/* The variables are NAME=VALUE, with spaces between. The result lasts until the next call. */
static const struct halite_s3_settings *settings(const char *bucket, const char *variables,
                                                 const char *config, const char *credentials)
{
    static struct halite_s3_settings *result;
    g_autofree char *config_path = NULL, *credentials_path = NULL;
    g_auto(GStrv) words = g_strsplit(variables, " ", -1);

    clearenv();
    for (char **word = words; *word; word++) {
        char *value = *word, *name = strsep(&value, "=");

        setenv(name, value, true);
    }
    set_file("AWS_CONFIG_FILE", config, &config_path);
    set_file("AWS_SHARED_CREDENTIALS_FILE", credentials, &credentials_path);
    halite_s3_settings_free(result);
    result = halite_s3_settings_new(bucket, &err);
    unlink(config_path);
    unlink(credentials_path);
    return result;
}

#define KEYS "[default]\naws_access_key_id = id\naws_secret_access_key = se=cr#et\n"

Test(s3_settings, amazon_is_the_default_with_the_bucket_in_the_host_where_it_can_be)
{
    cr_assert_str_eq(settings("b", "", "", KEYS)->base, "https://b.s3.us-east-1.amazonaws.com");
    cr_assert_str_eq(settings("b.c", "AWS_DEFAULT_REGION=eu-west-1", "", KEYS)->base,
                     "https://s3.eu-west-1.amazonaws.com/b.c");
    cr_assert_str_eq(settings("b", "AWS_ENDPOINT_URL=http://localhost:9/\r", "", KEYS)->base,
                     "http://localhost:9/b");
}

Test(s3_settings, variables_win_over_a_profile_as_people_type_it)
{
    const char *config =
        "\xef\xbb\xbf# all ours\r\n[default]\r\nregion = wrong\r\n\r\n"
        "[ profile  \"p\" ]\r\n  Region : here\r\n  s3 =\r\n\t\t\taddressing_style = virtual\r\n"
        "  services = own\r\n; gone = yes\r\n"
        "[services own]\r\ns3 =\r\n  endpoint_url = https://localhost";
    const char *credentials =
        KEYS "[p]\naws_access_key_id=a\naws_secret_access_key=b\naws_session_token=t";
    const struct halite_s3_settings *s = settings("b", "AWS_PROFILE=p", config, credentials);

    cr_assert(s, "%s", err.message);
    cr_assert_str_eq(s->base, "https://b.localhost");
    cr_assert(g_str_equal(s->region, "here") && g_str_equal(s->key_id, "a") && s->token);
    s = settings("b", "AWS_PROFILE=p AWS_REGION=r AWS_ACCESS_KEY_ID=x AWS_SECRET_ACCESS_KEY=y",
                 config, credentials);
    cr_assert(g_str_equal(s->region, "r") && g_str_equal(s->secret, "y") && !s->token);
    cr_assert_str_eq(settings("b", "", "", KEYS)->secret, "se=cr#et");
}

Test(s3_settings, quotes_and_comments_are_no_part_of_a_value)
{
    const struct halite_s3_settings *s =
        settings("b", "AWS_REGION=\"r\"",
                 "[default] # ours\ns3 = # nested\n  addressing_style = 'path' ; why\n",
                 "[default]\r\naws_access_key_id = id\t# mine\r\n"
                 "aws_secret_access_key = \"se #cret\" # rotated\r\naws_session_token = \"\"\r\n");

    cr_assert(s, "%s", err.message);
    cr_assert_str_eq(s->base, "https://s3.r.amazonaws.com/b");
    cr_assert(g_str_equal(s->key_id, "id") && g_str_equal(s->secret, "se #cret") && !s->token);
    cr_assert_str_eq(settings("b", "", "", KEYS "aws_secret_access_key = #a;b'")->secret, "#a;b'");
}

/* The signature is botocore's for the same request. */
Test(s3_settings, a_plus_in_a_path_or_a_query_is_signed_as_it_is_sent)
{
    g_autoptr(GPtrArray) headers = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GDateTime) time = g_date_time_new_utc(2025, 1, 2, 3, 4, 5);
    g_autofree char *hash = g_compute_checksum_for_string(G_CHECKSUM_SHA256, "", 0);
    struct halite_s3_request request = {
        "GET", "http://localhost:9/b/a%2Bb%20c?list-type=2&prefix=a%2Bb%20c", hash, headers
    };

    halite_s3_sign(&request, settings("b", "", "", KEYS "aws_session_token = t"), time);
    cr_assert_str_eq(strrchr(headers->pdata[headers->len - 1], '=') + 1,
                     "0a08aab65e0b015a92ac1108a87cc58c5be05304f42653f0cf51c09b5873fd35");
}

Test(s3_settings, faults_are_named_and_secrets_are_not)
{
    static const char *const cases[][4] = {
        { "", "", "", "no credentials" },
        { "", "[default]\nrole_arn = r", KEYS, "export-credentials" },
        { "", "", "[default]\n\nhush", "line 3 of" },
        { "", "[default]\nservices = s", KEYS, "has no [services s]" },
        { "AWS_ENDPOINT_URL=https://me:hush@localhost", "", KEYS, "without a password" },
        { "AWS_ENDPOINT_URL=localhost:9", "", KEYS, "must be like" },
        { "", "", KEYS "aws_access_key_id = \"hush", "a quote" },
        { "", "", KEYS "aws_secret_access_key = \xe2\x80\x9chush\xe2\x80\x9d", "a quote" },
        { "AWS_REGION=localhost/", "", KEYS, "not a region" },
        { "AWS_MAX_ATTEMPTS=0", "", KEYS, "from 1 to" },
    };

    for (size_t i = 0; i < ARRAY_COUNT(cases); i++) {
        cr_assert_null(settings("b", cases[i][0], cases[i][1], cases[i][2]), "case %zu", i);
        cr_assert(strstr(err.message, cases[i][3]) && !strstr(err.message, "hush"), "%s",
                  err.message);
    }
}
