/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A directory as a remote. A key is a file's path in it; no link below it is followed. */
#ifndef HALITE_REMOTE_STORAGE_DIRECTORY_H
#define HALITE_REMOTE_STORAGE_DIRECTORY_H

#include "halite/remote/storage/remote-kind.h"

/* Takes a path or a file:// URL. With `creates`, only its parent must exist: a missing one is
 * likely a missing mount. */
struct halite_remote *halite_directory_open(const char *url, bool creates,
                                            struct halite_error *err);

#endif
