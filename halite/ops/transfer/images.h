/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Puts a pushed checkpoint's memory in a catalogue. The caller commits that. */
#ifndef HALITE_OPS_TRANSFER_IMAGES_H
#define HALITE_OPS_TRANSFER_IMAGES_H

#include "halite/convert/libvirt-file.h"
#include "halite/ops/history/history.h"
#include "halite/remote/remote-image.h"

struct images {
    struct halite_transfer *transfer;
    const struct halite_manifest *manifest;
    const struct halite_catalogue *catalogue;
    struct halite_checkpoint *checkpoint; /* The catalogue's record of it, or what will be. */
};

/* The image, behind this header, and those that it borrows from, as far as they are not there. */
bool images_fetch(const struct images *images, const struct halite_libvirt_header *header,
                  struct halite_error *err);

/* Only an index-only image, of the one that `remote` reads. */
bool images_make_index_only(const struct images *images, const struct halite_libvirt_header *header,
                            const struct halite_reader *remote, struct halite_error *err);
bool images_are_index_only(const struct halite_checkpoint *checkpoint);
/* Takes the place of an index-only one, and keeps its header. */
bool images_fill(const struct images *images, struct halite_error *err);

#define fail_missing_part(what, err)                                                               \
    halite_fail(err, HALITE_CORRUPT, "the pushed checkpoint lacks %s; push it again with --force", \
                what)

#endif
