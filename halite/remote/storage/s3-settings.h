/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Where a bucket is and who we are: from the AWS_* variables and profile files, and nowhere else.
 */
#ifndef HALITE_REMOTE_STORAGE_S3_SETTINGS_H
#define HALITE_REMOTE_STORAGE_S3_SETTINGS_H

#include "halite/base/glib.h"

struct halite_s3_settings {
    char *base; /* The bucket's URL, without a final slash. */
    char *bucket, *region;
    char **process;          /* The command that prints the credentials; or NULL. */
    char *key_id, *secret;   /* NULL if there is one. */
    char *token, *ca_bundle; /* Or NULL. */
    unsigned max_attempts;
};

struct halite_s3_settings *halite_s3_settings_new(const char *bucket, struct halite_error *err);
void halite_s3_settings_free(struct halite_s3_settings *settings);
DEFINE_AUTO(halite_s3_settings)

/* Whether they are fit for the headers of a request. */
bool halite_s3_settings_check_credentials(const struct halite_s3_settings *settings,
                                          struct halite_error *err);

#endif
