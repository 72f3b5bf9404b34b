/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The catalogue of one domain: its checkpoints, and which files they need. It knows nothing of
 * libvirt. docs/internals/catalogue.md has the format.
 *
 *   ROOT/UUID/catalogue.json   replaced whole at each change
 *            /hashes           of the pages of the image that was saved last; only a cache
 *            /memory/FILE      libvirt save files
 *            /files/ID/        the small files of one checkpoint
 *            /disks/           layers that have no other place
 *
 * Whoever has it open for a change edits the structs and commits them. What a step is about to do
 * is committed before the step, so that the next command can finish or undo it. Anything in
 * memory/ or files/ that no checkpoint names is left over from such a step.
 */
#ifndef HALITE_CATALOGUE_CATALOGUE_H
#define HALITE_CATALOGUE_CATALOGUE_H

#include "halite/catalogue/entries.h"

/* In a checkpoint's directory. */
#define HALITE_DEFINITION_FILE "domain.xml"  /* The persistent definition; none if transient. */
#define HALITE_FIRMWARE_FILE "firmware.json" /* UEFI variables and TPM state, if shut off. */

enum halite_access {
    HALITE_PEEK,   /* No lock: a consistent record, of files that may go at any moment. */
    HALITE_READ,   /* Keeps changes off. */
    HALITE_CHANGE, /* Keeps all but HALITE_PEEK off, and makes the directories. */
};

/* $HALITE_CATALOGUE; or /var/lib/halite; or for qemu:///session, ~/.local/share/halite. */
char *halite_catalogue_root(bool is_session);
/* That of this user, where there is no connection to libvirt to go by. */
char *halite_catalogue_own_root(void);

/* Tells hosts apart, by 16 digits of a hash of `text` under the machine id, which is not to be
 * shown. */
char *halite_host_hash(const char *text);

/* Makes ROOT/NAME. Whatever the umask, QEMU's user can pass through the root. */
bool halite_root_make_directory(const char *root, const char *name, struct halite_error *err);

/* The UUIDs that have a catalogue, sorted. */
GPtrArray *halite_catalogue_list(const char *root, struct halite_error *err);

/*
 * A domain without a catalogue gives an empty one. This never waits: if another command has the
 * lock, it fails with os_errno EWOULDBLOCK.
 */
struct halite_catalogue *halite_catalogue_open(const char *root, const char *uuid,
                                               enum halite_access access, struct halite_error *err);
/* Opens, without a lock, the catalogue, under whatever root, that has this file in its memory/.
 * Else NULL. */
struct halite_catalogue *halite_catalogue_around(const char *memory_path);
/* The checkpoint whose own memory is in this file of memory/; or NULL. */
struct halite_checkpoint *halite_catalogue_owner(const struct halite_catalogue *catalogue,
                                                 const char *memory_path);
/* Makes the structs the durable truth, even on a full disk. */
bool halite_catalogue_commit(struct halite_catalogue *catalogue, struct halite_error *err);
/* Forgets the changes that were not committed. Pointers into it become invalid. */
bool halite_catalogue_reload(struct halite_catalogue *catalogue, struct halite_error *err);
/* Removes from memory/ and files/ what no checkpoint names. Commit first. */
void halite_catalogue_sweep(struct halite_catalogue *catalogue);
/* Ends a change: reloads, sweeps, and removes a catalogue that has nothing left. */
void halite_catalogue_finish(struct halite_catalogue *catalogue);
void halite_catalogue_free(struct halite_catalogue *catalogue);
DEFINE_AUTO(halite_catalogue)

/* Of all memory files, and of the layers that Halite has made. */
uint64_t halite_catalogue_size_bytes(const struct halite_catalogue *catalogue);

/* The caller frees these paths. With a NULL `name`, they are those of the directories. */
char *halite_memory_path(const struct halite_catalogue *catalogue, const char *name);
char *halite_disk_path(const struct halite_catalogue *catalogue, const char *name);
char *halite_checkpoint_path(const struct halite_catalogue *catalogue,
                             const struct halite_checkpoint *checkpoint, const char *name);
char *halite_hashes_path(const struct halite_catalogue *catalogue);

bool halite_checkpoint_make_directory(const struct halite_catalogue *catalogue,
                                      const struct halite_checkpoint *checkpoint,
                                      struct halite_error *err);
/* Writes or reads a small file in a checkpoint's directory, which writing makes. */
bool halite_checkpoint_write(const struct halite_catalogue *catalogue,
                             const struct halite_checkpoint *checkpoint, const char *name,
                             const char *text, struct halite_error *err);
/* Fails with os_errno ENOENT if it has none. */
char *halite_checkpoint_read(const struct halite_catalogue *catalogue,
                             const struct halite_checkpoint *checkpoint, const char *name,
                             struct halite_error *err);

#endif
