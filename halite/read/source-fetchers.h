/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The blocks of an index-only image, for the template that its clones share. They come from any
 * fetcher that root has connected: a clone must not supply the memory of the others. The template
 * listens on an abstract socket that is named after the file, since an image's id proves nothing.
 */
#ifndef HALITE_SOURCE_FETCHERS_H
#define HALITE_SOURCE_FETCHERS_H

#include "halite/read/source.h"

struct halite_fetchers_name {
    char text[4 * sizeof("ffffffffffffffff")];
};

bool halite_fetchers_name(int fd, struct halite_fetchers_name *name, struct halite_error *err);

/*
 * For root. A read waits until some fetcher has answered it. Reads fail only if none at all has
 * come within `first_ms`. The last one's connection stays open until the process ends.
 */
struct halite_source *halite_source_from_fetchers(const char *name, uint32_t first_ms,
                                                  struct halite_error *err);

/*
 * Returns a socket for halite_source_serve(), or -1 if no such source of root's listens. It hears
 * nothing while another fetcher is at work.
 */
int halite_fetchers_connect(const char *name);

#endif
