/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Every use of qemu-img. Paths are absolute, and no format is left for it to guess. */
#ifndef HALITE_DISK_QEMU_IMG_H
#define HALITE_DISK_QEMU_IMG_H

#include "halite/disk/model.h"
#include "halite/text/json.h"

/* What it says of this image alone. A guest may have it open. */
json_object *qemu_img_info(const struct halite_layer *layer, struct halite_error *err);
/* The size of the disk in an image that no guest is writing to. */
bool qemu_img_capacity(const struct halite_layer *layer, uint64_t *bytes, struct halite_error *err);

/* Makes an empty qcow2 image. `backing` may be NULL; `options` is empty or starts with a comma. */
bool qemu_img_create(const char *path, uint64_t capacity_bytes, const struct halite_layer *backing,
                     const char *options, struct halite_error *err);
bool qemu_img_convert_raw(const char *from, const char *to, const char *format,
                          struct halite_error *err);

/* An interrupt stops the rest. */

/* Copies the data of one layer into `overlay`, which is an empty qcow2 overlay on it. */
bool qemu_img_copy_layer(const struct halite_layer *layer, const char *overlay,
                         struct halite_error *err);
/* Gives a qcow2 image a new backing file, and the data that it needs to read as before. */
bool qemu_img_rebase(const char *path, const struct halite_layer *backing,
                     struct halite_error *err);
/* Writes a qcow2 image, and the layers between, into `base`. Only that is changed. */
bool qemu_img_commit(const char *path, const char *base, struct halite_error *err);

#endif
