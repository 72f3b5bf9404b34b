/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Puts an object: a large one in parallel parts, which outlast an interruption. */
#ifndef HALITE_REMOTE_STORAGE_S3_UPLOAD_H
#define HALITE_REMOTE_STORAGE_S3_UPLOAD_H

#include "halite/remote/storage/s3-request.h"

bool halite_s3_upload(struct halite_s3 *s3, const char *key, const struct halite_body *body,
                      struct halite_error *err);

/* Ends the unfinished uploads of keys with this prefix, whose parts take room unseen. Only those
 * that are in the set, without their first `skipped` bytes. */
bool halite_s3_abort_uploads(struct halite_s3 *s3, const char *prefix, size_t skipped,
                             GHashTable *keys, struct halite_error *err);

#endif
