/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Brings a domain back from a file: a save as libvirt does, or a checkpoint with its disks. */
#ifndef HALITE_OPS_RESTORE_REVERT_H
#define HALITE_OPS_RESTORE_REVERT_H

#include "halite/catalogue/image-file.h"
#include "halite/virt/save-file.h"

/* Called with the journal's argument. A failure ends the restore. */
typedef bool revert_step_fn(void *opaque, struct halite_error *err);

struct revert_request {
    virConnect *connection;  /* Local. */
    struct save_file *file;  /* A checkpoint's XML is changed to name the new overlays. */
    const char *overlay_dir; /* Or NULL. */
    unsigned state;          /* VIR_DOMAIN_SAVE_PAUSED, VIR_DOMAIN_SAVE_RUNNING or 0. */
    bool may_replace;        /* Whether a running guest may be given up. */
    bool skips_verify, trusts_disks;

    /* For the catalogue. All NULL otherwise. */
    GPtrArray *disks; /* Frozen and checked, in place of the cookie's. */
    const struct overlay_journal *journal;
    revert_step_fn *stopping; /* A running guest is about to be stopped. */
    revert_step_fn *stopped;  /* No guest is on the old disks, and none has started. */
    bool discards_disks;      /* So the image is verified first, as for a running guest. */
    xmlDoc *definition;       /* In case libvirt does not know the domain. */
    const char *firmware;     /* From firmware_export(), if the file has no memory. */

    /* For an index-only file. Both NULL otherwise. */
    const struct image_file *image; /* The whole one. */
    bool *has_reached_qemu;         /* Set when libvirt is asked to restore it. */
};

/* The refusal to replace a running guest unasked. */
bool revert_fail_running(virDomain *domain, struct halite_error *err);

/*
 * The caller has the domain's lock. Returns lines that say what has changed. A failure leaves the
 * domain with the disks, UEFI variables, TPM state and definition that it had, and a running
 * guest with its memory. It says so where that guest could not be resumed.
 */
GPtrArray *revert(const struct revert_request *request, struct halite_error *err);

#endif
