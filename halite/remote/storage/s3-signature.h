/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * AWS Signature Version 4. libcurl has it too, but version 8.14 signs "%2B" in a query as "%20",
 * and the server's own tokens and upload ids have a "+" as often as not.
 */
#ifndef HALITE_REMOTE_STORAGE_S3_SIGNATURE_H
#define HALITE_REMOTE_STORAGE_S3_SIGNATURE_H

#include "halite/remote/storage/s3-settings.h"

struct halite_s3_request {
    const char *method;
    const char *url;         /* Encoded, with a path, and with its query sorted. */
    const char *body_sha256; /* In hexadecimal. */
    GPtrArray *headers;      /* "name:value", with the name in lower case; for g_free(). */
};

/* Adds the headers that a signature takes, and the signature, which covers all. */
void halite_s3_sign(const struct halite_s3_request *request,
                    const struct halite_s3_settings *settings, GDateTime *now_utc);

#endif
