/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What requests are signed with: fixed credentials, or those that a profile's credential_process
 * prints, which are renewed before they expire. For any thread.
 */
#ifndef HALITE_REMOTE_STORAGE_S3_CREDENTIALS_H
#define HALITE_REMOTE_STORAGE_S3_CREDENTIALS_H

#include "halite/remote/storage/s3-settings.h"

/* The settings are borrowed. Their command runs as the present user, whoever the caller becomes. */
struct halite_s3_credentials *halite_s3_credentials_new(const struct halite_s3_settings *settings,
                                                        struct halite_error *err);
void halite_s3_credentials_free(struct halite_s3_credentials *credentials);
DEFINE_AUTO(halite_s3_credentials)

/* Gives the present ones, as settings that have only those and the region. */
struct halite_s3_settings *halite_s3_credentials_get(struct halite_s3_credentials *credentials,
                                                     struct halite_error *err);

/* The server has refused `used`. Returns whether there are others now. */
bool halite_s3_credentials_replace(struct halite_s3_credentials *credentials,
                                   const struct halite_s3_settings *used);

#endif
