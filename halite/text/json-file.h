/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Small records on disk, each a JSON object with a "version". */
#ifndef HALITE_TEXT_JSON_FILE_H
#define HALITE_TEXT_JSON_FILE_H

#include "halite/text/json.h"

/* Fails with os_errno ENOENT if there is none, and for a version above this one. */
json_object *json_file_read(const char *path, unsigned version, struct halite_error *err);
/* Replaces the file whole and durably. */
bool json_file_write(const char *path, json_object *record, struct halite_error *err);

#endif
