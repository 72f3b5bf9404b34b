/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Signed requests to one bucket, tried again while their failure may pass. For any thread. */
#ifndef HALITE_REMOTE_STORAGE_S3_REQUEST_H
#define HALITE_REMOTE_STORAGE_S3_REQUEST_H

#include "halite/remote/storage/remote-kind.h"
#include "halite/remote/storage/s3-reply.h"

/* How many at once fill a fast link despite the latency of each. */
#define HALITE_S3_WIDTH 8u

struct halite_s3;
struct halite_s3 *halite_s3_new(const char *bucket, struct halite_error *err);
void halite_s3_free(struct halite_s3 *s3);

struct halite_s3_call {
    const char *method;
    const char *key;   /* NULL for the bucket itself. */
    const char *query; /* Encoded and sorted, with a "=" after each name; or NULL. */
    const void *body;
    size_t body_bytes;
    bool copies_itself; /* A PUT whose content the server takes from the same key. */
    const char *root;   /* If the reply is XML, the name of its root. */

    /* A GET of a range. */
    void *buffer;
    size_t length;
    uint64_t offset;

    /* Results. */
    uint64_t bytes;              /* In the buffer. */
    struct halite_stored stored; /* For a HEAD. */
    bool was_given_up;           /* An attempt got no answer, and may yet take effect. */
    bool has_new_credentials;    /* An attempt was refused, and was made again with others. */
    char *etag;
    halite_reply *reply;
    xmlNode *result; /* Its root. */
};

void halite_s3_call_clear(struct halite_s3_call *call);
#define HALITE_AUTO_CALL __attribute__((cleanup(halite_s3_call_clear))) struct halite_s3_call

/* Fails with os_errno ENOENT if the key or the upload is not there. */
bool halite_s3_call(struct halite_s3 *s3, struct halite_s3_call *call, struct halite_error *err);

/* Whether objects of that class have to be restored before they can be read. */
bool halite_s3_is_archive(const char *storage_class);

/* Adds "NAME=VALUE" to a query, unless the value is NULL. */
void halite_s3_query_add(GString *query, const char *name, const char *value);

#endif
