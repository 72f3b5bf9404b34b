/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Reads a chain from the headers of its images. */
#ifndef HALITE_DISK_CHAIN_H
#define HALITE_DISK_CHAIN_H

#include "halite/disk/layer-file.h"

/* Adds the backing images of its last layer, as far as their formats are known and can be read. */
void halite_chain_complete(GPtrArray *chain);

/*
 * The chain of local files from `path` down, which is empty if that is NULL. Whatever has a qcow2
 * header is taken for qcow2, and no other format is looked into, so it suits files of any origin.
 */
GPtrArray *halite_chain_probe(const char *path);
/* Whether its header names a local backing file, and that is `backing` unless this is NULL. */
bool halite_layer_has_backing(const char *path, const char *backing);

/*
 * The index of the layer that the header of layer `at` names, or else at + 1. After a merge,
 * libvirt may still list layers between the two.
 */
guint halite_chain_find_backing(const GPtrArray *chain, guint at);

#endif
