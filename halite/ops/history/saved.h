/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Tells whether a domain's disks belong to a saved guest. */
#ifndef HALITE_OPS_HISTORY_SAVED_H
#define HALITE_OPS_HISTORY_SAVED_H

#include "halite/ops/history/history.h"

/*
 * Whether the domain has a save that it is to resume from, with the disks that it has now; or, if
 * libvirt no longer knows it, with those that it had last.
 */
bool history_is_saved(const struct history *h);

/*
 * Whether Halite's QEMU saved a guest to a file with this image on top, and has run none on it
 * since. Never true of an image that cannot have extended attributes.
 */
bool history_layer_is_saved(const char *path);

#endif
