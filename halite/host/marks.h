/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What the halite command and Halite's QEMU tell each other of a disk image, in its extended
 * attributes: a confined QEMU can write little else that outlasts it. The format is in
 * docs/internals/libvirt.md.
 */
#ifndef HALITE_MARKS_H
#define HALITE_MARKS_H

#include <stdbool.h>

/* A guest was saved to a file with this image on top, and none has run on it since. No text. */
#define HALITE_MARK_SAVED "user.halite.saved"

/* A checkpoint has frozen it, for as long as the path that is the text exists. */
#define HALITE_MARK_FROZEN "user.halite.frozen"
/* The same, for the latest checkpoint that has it further down. */
#define HALITE_MARK_BACKING "user.halite.backing"
/* A checkpoint file names this overlay. The image's id, and the stamps of the chain beneath. */
#define HALITE_MARK_CHECKPOINT "user.halite.checkpoint"
/* A domain's UUID, and the top of a branch that it may have run on; see branch.h. */
#define HALITE_MARK_BRANCH "user.halite.branch"

/* What QEMU writes to the domain's log, since libvirt's own line is the same for both. */
#define HALITE_LOG_MANAGED_SAVE "halite: wrote the domain's managed save"
#define HALITE_LOG_OTHER_SAVE "halite: wrote an image of the stopped guest"

/* Whether the image is of a kind, and on a file system, that can have marks. */
bool halite_marks_are_supported(const char *path);

/* So that it outlasts a crash. Fails with errno set. */
bool halite_mark_set(const char *path, const char *name, const char *text);

/*
 * The mark's text, to be freed. NULL if there is none, or if the image is a copy of one that is
 * still where it was marked. `is_written` may be NULL; it gets whether the image has changed since.
 */
char *halite_mark_get(const char *path, const char *name, bool *is_written);

void halite_mark_remove(const char *path, const char *name);

/* Whether both exist, and are names of one file. */
bool halite_is_same_file(const char *a, const char *b);

#endif
