/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Unpacks a whole image on several threads: front to back, as from a pipe, or through a reader. */
#ifndef HALITE_LOAD_H
#define HALITE_LOAD_H

#include "halite/guest/installer.h"
#include "halite/read/reader.h"

struct halite_load_stats {
    uint64_t block_bytes;
    uint64_t block_count;
    uint64_t page_count; /* Copies included. */
};

/* Reads as far as the first block, and takes a reference to the source. */
struct halite_loader;
struct halite_loader *halite_loader_open(struct halite_source *source, struct halite_error *err);
/* For an incremental image. The reader, with its ancestors attached, is borrowed. */
struct halite_loader *halite_loader_from_reader(struct halite_reader *reader,
                                                struct halite_error *err);
void halite_loader_free(struct halite_loader *loader);
DEFINE_AUTO(halite_loader)

const struct halite_machine *halite_loader_machine(const struct halite_loader *loader);

/*
 * Gives the installer every page that is not zero, from several threads at once, and appends the
 * access trace to `trace`. Front to back, success means that every byte up to and including the
 * trailer passed its checksum, and that the source ended there.
 */
bool halite_loader_run(struct halite_loader *loader, const struct halite_installer *installer,
                       struct halite_trace *trace, struct halite_error *err);

/* The same through a reader, for only the blocks whose bits are set. */
bool halite_loader_run_some(struct halite_loader *loader, const uint64_t *wanted,
                            const struct halite_installer *installer, struct halite_trace *trace,
                            struct halite_error *err);

/* May be called from any thread. */
struct halite_load_stats halite_loader_stats(struct halite_loader *loader);

#endif
