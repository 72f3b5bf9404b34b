/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * 'virsh restore' of a checkpoint file runs the guest on that file's overlay, and leaves the
 * domain's definition on another branch of the disk. So the images beneath both are marked with
 * that overlay, and of two branches the one whose top was modified later is the one that ran last.
 *
 * A chain is the paths of a disk's images from the top, and ends with NULL.
 */
#ifndef HALITE_BRANCH_H
#define HALITE_BRANCH_H

#include <stdbool.h>

#define HALITE_BRANCH_REMEDY                                                                       \
    "to go on from that run, make its image the disk's <source> with 'virsh edit', and remove "    \
    "the disk's <backingStore>; to go back to the image in the definition, 'touch' that"

/* Whether Halite named this image, as an overlay on one that it froze. */
bool halite_is_overlay_name(const char *path);

/* Marks `path` with the top of a branch that the domain may run on. */
void halite_branch_note(const char *path, const char *uuid, const char *top);

/* The same for each image of this chain that Halite froze, with the chain's top. */
void halite_branch_note_beneath(char *const *chain, const char *uuid);

/* The chain has a new top: marks that name another of its images now name that. */
void halite_branch_follow(char *const *chain, const char *uuid);

/* Makes this the branch that ran last. */
void halite_branch_prefer(const char *top);

/* NULL, unless the domain ran on another branch later; then a sentence with both, to be freed. */
char *halite_branch_describe_later(char *const *chain, const char *uuid);

#endif
