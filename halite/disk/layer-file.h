/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What a disk image's file says of itself. Deciding what may be deleted takes the header of every
 * image in a directory, which is too many for a run of qemu-img each. Only a stub's is ever
 * written.
 */
#ifndef HALITE_DISK_LAYER_FILE_H
#define HALITE_DISK_LAYER_FILE_H

#include "halite/disk/model.h"

#define HALITE_BASE_SUFFIX ".raw" /* Of the backing file of a stub. */

/* All zero for a file that is not qcow2. */
struct halite_layer_file {
    char *backing;        /* An absolute path if it is a local file; or NULL. */
    char *backing_format; /* Or NULL. */
    /* NULL unless its data is in another file. As the header names that, which may be "". */
    char *data_file;
    char *socket; /* NULL unless it is a stub whose base is incomplete; see stub.h. */
    uint64_t capacity_bytes;
    uint32_t cluster_bytes, snapshot_count;
    bool is_qcow2, has_bitmaps, has_extended_l2, uses_zstd;
};

/* Fails only if it cannot be read. */
struct halite_layer_file *halite_layer_file_read(const char *path, struct halite_error *err);
void halite_layer_file_free(struct halite_layer_file *file);
DEFINE_AUTO(halite_layer_file)

/*
 * The external data file that its header names by an absolute path; or NULL. What looks like a
 * header in another format is the guest's data. `format` is NULL if it is not known.
 */
char *halite_layer_data_file(const char *path, const char *format);

/* Turns an empty qcow2 image of version 3 into a stub; or back, and then sets errno if it fails. */
bool halite_layer_make_stub(int fd, const char *base, const char *socket, const char *feature_name,
                            struct halite_error *err);
bool halite_layer_clear_stub(int fd);

bool halite_layer_is_device(const char *path);

/* Equal for all names of one file or device. NULL if there is none. */
char *halite_layer_identity(const char *path);
/* That, or else a copy of the path. */
char *halite_layer_key(const char *path);
bool halite_layer_is_same(const char *a, const char *b);

/* Whether it is there and may hold something: an overlay that was never written does not. */
bool halite_layer_has_data(const char *path);

struct halite_disk_range {
    uint64_t start, end;
};

/*
 * Appends coarse ranges of the disk, outside which the layer has nothing, or `is_for_data`, nothing
 * but zeros. Returns its capacity. Where that cannot be told, the range is all and the capacity 0.
 */
uint64_t halite_layer_add_ranges(const struct halite_layer *layer, bool is_for_data,
                                 GArray *ranges);

/* The space that it takes, and that of its data which `upper` hides. 0 if that cannot be told. */
uint64_t halite_layer_size_bytes(const char *path);
uint64_t halite_layer_hidden_bytes(const char *path, const char *upper);

/* Makes a file or a directory outlast a crash. */
bool halite_layer_sync(const char *path, struct halite_error *err);
/* Within one directory, over whatever has that name, and so that it outlasts a crash. */
bool halite_layer_rename(const char *from, const char *to, struct halite_error *err);

/* Whether a QEMU, or one of its tools, has it open. */
bool halite_layer_is_open(const char *path);
/* Keeps those from writing it until the fd is closed. -1 if one is doing so. */
int halite_layer_guard(const char *path, struct halite_error *err);

#endif
