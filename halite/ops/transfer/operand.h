/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What a command that only reads is given: a file, DOMAIN@NAME or a URL, in one shape. */
#ifndef HALITE_OPS_TRANSFER_OPERAND_H
#define HALITE_OPS_TRANSFER_OPERAND_H

#include "halite/catalogue/image-file.h"
#include "halite/ops/history/open.h"
#include "halite/ops/transfer/location.h"

struct operand {
    struct history *history; /* NULL for a file that is not a checkpoint's in a catalogue. */
    char *path;              /* Of the image; this and the next are NULL if it was shut off. */
    struct image_file *image;
    xmlDoc *machine, *cookie; /* From libvirt's header, if there is one. */
    char *domain, *uuid;      /* NULL for a bare image. */
    /* NULL unless it is one. That of a file has no name, and a date only if the file tells it. */
    struct halite_checkpoint *checkpoint;

    bool is_left_over; /* A file in the catalogue that only lends memory, and has no disks. */

    /* NULL unless it has been pushed. Then there is no path, and the image is bare. */
    struct location *location;
    struct halite_manifest *manifest;
};

/*
 * With `is_whole`, the image has its ancestors, the catalogue cannot change meanwhile, and a
 * damaged header is an error. Without, it waits for nothing and takes what it can get.
 */
struct operand *operand_open(const char *uri, const char *key_file, const char *text, bool is_whole,
                             struct halite_error *err);
/* The same for its disks alone, which stay as they are meanwhile. Its memory may be damaged. */
struct operand *operand_open_disks(const char *uri, const char *key_file, const char *text,
                                   struct halite_error *err);
void operand_free(struct operand *operand);
DEFINE_AUTO(operand)

#endif
