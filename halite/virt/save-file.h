/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A libvirt save file, as far as its header: a plain save, or a checkpoint. */
#ifndef HALITE_VIRT_SAVE_FILE_H
#define HALITE_VIRT_SAVE_FILE_H

#include "halite/convert/libvirt-file.h"
#include "halite/virt/xml.h"

struct save_file {
    char *path;                           /* Absolute, for libvirt. */
    struct halite_libvirt_header *header; /* NULL where only a definition stands in for one. */
    xmlDoc *doc, *cookie;
    char *name, *uuid; /* Of its domain. */
};

struct save_file *save_file_open(const char *path, struct halite_error *err);
/* Also one that libvirt is still writing. */
struct save_file *save_file_open_any(const char *path, struct halite_error *err);
void save_file_free(struct save_file *file);
DEFINE_AUTO(save_file)

/* Appends `from`, from `offset` on, to `to`, whose path is for messages. It can be interrupted. */
bool file_append(int to, const char *path, int from, off_t offset, struct halite_error *err);

/* Writes a copy with the XML that `doc` has now. `path` may be the file's own. */
bool save_file_copy(const struct save_file *file, const char *path, struct halite_error *err);

/* The format in which this libvirt hands QEMU the file itself, and not a pipe. */
enum halite_libvirt_format save_file_best_format(virConnect *connection);

#endif
