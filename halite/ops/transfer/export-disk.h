/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Gets one disk out of a checkpoint, wherever that is, without any domain. */
#ifndef HALITE_OPS_TRANSFER_EXPORT_DISK_H
#define HALITE_OPS_TRANSFER_EXPORT_DISK_H

#include "halite/text/json.h"

struct export_request {
    const char *checkpoint, *target;
    const char *uri, *key_file; /* Or NULL. */
    const char *file, *socket;  /* One of them. */
    bool force;
    /* Gets what halite-export-disk(1) describes, once the file is whole or the socket is served. */
    void (*ready)(json_object *result);
};

/* A socket is served until the command is interrupted, which is a success. */
bool export_disk(const struct export_request *request, struct halite_error *err);

#endif
