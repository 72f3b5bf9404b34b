/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/storage/remote.h"

#include "halite/remote/storage/directory.h"
#include "halite/remote/storage/s3-bucket.h"

bool halite_is_url(const char *text)
{
    return g_regex_match_simple("^[a-z][a-z0-9+.-]*://", text, G_REGEX_CASELESS | G_REGEX_RAW, 0);
}

struct halite_remote *halite_remote_open(const char *url, bool creates, halite_go_on_fn *goes_on,
                                         struct halite_error *err)
{
    if (g_ascii_strncasecmp(url, HALITE_S3_SCHEME, strlen(HALITE_S3_SCHEME)) == 0) {
        return halite_bucket_open(url, goes_on, err);
    }
    g_autofree char *host = NULL;
    g_autofree char *path =
        halite_is_url(url) ? g_filename_from_uri(url, &host, NULL) : g_strdup(url);

    if (!path || (host && !g_str_equal(host, "localhost"))) {
        halite_error_set(err, HALITE_UNSUPPORTED,
                         "%s is neither s3://BUCKET/PATH nor a directory of this host; mount it, "
                         "and name the mount point",
                         url);
        return NULL;
    }
    return halite_directory_open(path, creates, err);
}
