/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The way in: reads the guest of any saved file. */
#ifndef HALITE_IMPORT_H
#define HALITE_IMPORT_H

#include "halite/convert/guest.h"
#include "halite/convert/saved-file.h"
#include "halite/read/reader.h"

/* The result does not depend on `file`. */
struct halite_guest *halite_guest_read(const struct halite_saved_file *file,
                                       halite_progress_fn *progress, struct halite_error *err);

/* The same for an open image, which is how an incremental one is read. */
struct halite_guest *halite_guest_read_image(struct halite_reader *reader,
                                             halite_progress_fn *progress,
                                             struct halite_error *err);

#endif
