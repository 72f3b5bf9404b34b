/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* s3://BUCKET/PATH as a remote. As for the AWS CLI, PATH is taken as it is, not percent-decoded. */
#ifndef HALITE_REMOTE_STORAGE_S3_BUCKET_H
#define HALITE_REMOTE_STORAGE_S3_BUCKET_H

#include "halite/remote/storage/remote-kind.h"

#define HALITE_S3_SCHEME "s3://"

/* It makes no request, and never a bucket. */
struct halite_remote *halite_bucket_open(const char *url, bool creates, struct halite_error *err);

#endif
