/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The AWS CLI's "config" and "credentials" files. */
#ifndef HALITE_REMOTE_STORAGE_S3_PROFILE_H
#define HALITE_REMOTE_STORAGE_S3_PROFILE_H

#include "halite/base/glib.h"

/* Its value is a command line, and keeps its quotes. */
#define HALITE_CREDENTIAL_PROCESS "credential_process"
/* No setting has this name. It gets the path of a file that names such a command, if a user other
 * than this one and root can write to that. */
#define HALITE_UNSAFE_FILE "=unsafe"

/*
 * Puts a section's settings in a table of strings, and sets *is_found if the file has it. Names
 * are in lower case, and a nested one is like "s3.addressing_style". A missing file is empty.
 */
bool halite_profile_read(const char *path, const char *section, GHashTable *values, bool *is_found,
                         struct halite_error *err);

/* Takes a pair of quotes off the ends of a value, in place. Returns it. */
char *halite_profile_unquote(char *value);

#endif
