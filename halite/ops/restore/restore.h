/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Restores a domain. A failure leaves it with the disks, UEFI variables, TPM state and definition
 * that it had, and a running guest with its memory; a note says so if that cannot be resumed.
 */
#ifndef HALITE_OPS_RESTORE_RESTORE_H
#define HALITE_OPS_RESTORE_RESTORE_H

#include "halite/catalogue/image-file.h"
#include "halite/ops/history/history.h"

struct restore_request {
    const char *uri, *overlay_dir; /* Or NULL. */
    /* Replaces a running guest. Its disks are kept as a checkpoint unless all is verified first. */
    bool force;
    bool paused, running; /* At most one. Otherwise it gets the state that it was saved in. */
    bool no_verify, trust_disks;
};

/* Where the memory comes from, if the checkpoint's own file has only the index. */
struct memory_source {
    const struct image_file *image; /* The whole one. */
    bool was_used;                  /* Set when libvirt is asked to start QEMU on it. */
};

struct restore_result {
    virDomain *domain;   /* NULL if it is shut off. */
    char *source;        /* DOMAIN@NAME, or the file's path. */
    GPtrArray *notes;    /* Sentences that say what has changed. */
    json_object *report; /* What 'halite restore --json' prints, but for notes and clock. */
};

/* `source` is DOMAIN@NAME, a checkpoint file, or a plain save, which libvirt restores as it is. */
struct restore_result *restore_local(const struct restore_request *request, const char *source,
                                     struct halite_error *err);

/* Restores h->checkpoint, and cleans up the catalogue. `memory` may be NULL. */
struct restore_result *restore_checkpoint(struct history *h, const struct restore_request *request,
                                          struct memory_source *memory, struct halite_error *err);

/* Fails if the domain is running, unless the request is forced. */
bool restore_check_not_running(const struct history *h, const struct restore_request *request,
                               struct halite_error *err);

/* Sets the clock of a guest that has an agent, and returns whether it has. A failure is a note. */
bool restore_set_clock(const struct restore_result *result);

void restore_result_free(struct restore_result *result);
DEFINE_AUTO(restore_result)

#endif
