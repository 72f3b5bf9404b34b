/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The files that commands name. For all of them "-" is standard input or output. */
#ifndef HALITE_CATALOGUE_IMAGE_FILE_H
#define HALITE_CATALOGUE_IMAGE_FILE_H

#include "halite/base/util.h"
#include "halite/convert/saved-file.h"
#include "halite/read/reader.h"

bool is_standard_stream(const char *path);

/* What to call an input in messages. */
const char *input_name(const char *path);

/* Sets the error from errno, with a remedy for the usual causes. */
void input_fail_to_open(const char *path, struct halite_error *err);

/* Returns an fd that the caller closes, or -1. */
int input_open(const char *path, struct halite_error *err);

/* Gives the image that was read from `path` its ancestors, if it has any. */
bool ancestors_attach(struct halite_reader *reader, const char *path, struct halite_error *err);

/* A Halite image: bare, or in a libvirt save file of any format. */
struct image_file {
    struct halite_saved_file *file; /* file->libvirt has the XML, if any. */
    struct halite_reader *reader;
};

/* With its ancestors, which lie beside it. Errors name the file. */
struct image_file *image_file_open(const char *path, struct halite_error *err);
/* Without them, so that borrowed blocks cannot be read. */
struct image_file *image_file_open_index(const char *path, struct halite_error *err);
void image_file_free(struct image_file *image);
DEFINE_AUTO(image_file)

/* Writes one of the image's RAM blocks to `fd`. It goes page by page, which suits small ones. */
bool image_file_copy_ram(const struct image_file *image, const struct halite_ram_block *ram, int fd,
                         struct halite_error *err);

/* Appends a trace file's touches. Errors name the file. */
bool trace_load(const char *path, const struct halite_machine *machine, struct halite_trace *trace,
                struct halite_error *err);

/* Fails if writing `path` would replace a file unasked, or destroy one of the inputs. */
bool output_check(const char *path, bool force, const char *const *inputs, size_t input_count,
                  struct halite_error *err);

#endif
