/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/storage/remote.h"

#include "halite/remote/storage/remote-kind.h"

/* The last one takes whatever the others do not. */
static const struct kind {
    const char *scheme;
    halite_remote_open_fn *open;
    const char *variables; /* A regular expression for those that hold its settings. */
} kinds[] = {
    { HALITE_S3_SCHEME, halite_bucket_open, "^(AWS_\\w+|HOME|PATH|(?i)[a-z]+_proxy)=" },
    { "", halite_directory_open, NULL },
};

static const struct kind *kind_of(const char *url)
{
    const struct kind *kind = kinds;

    while (g_ascii_strncasecmp(url, kind->scheme, strlen(kind->scheme)) != 0) {
        kind++;
    }
    return kind;
}

struct halite_remote *halite_remote_open(const char *url, bool creates, struct halite_error *err)
{
    return kind_of(url)->open(url, creates, err);
}

bool halite_remote_needs_variable(const char *url, const char *variable)
{
    const char *pattern = kind_of(url)->variables;

    return pattern && g_regex_match_simple(pattern, variable, G_REGEX_RAW, 0);
}
