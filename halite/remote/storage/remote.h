/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Picks the kind of remote that a URL names. */
#ifndef HALITE_REMOTE_STORAGE_REMOTE_H
#define HALITE_REMOTE_STORAGE_REMOTE_H

#include "halite/remote/storage/remote-kind.h"

bool halite_is_url(const char *text);

/* Takes a directory's path, or a file:// or s3:// URL. With `creates`, a directory is made. */
struct halite_remote *halite_remote_open(const char *url, bool creates, halite_go_on_fn *goes_on,
                                         struct halite_error *err);

#endif
