/*
 * The one save or trace under way, whichever command started it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_SAVE_H
#define QEMU_MIGRATION_HALITE_SAVE_H

#include "qapi/qapi-types-run-state.h"
#include "object.h"

#include <halite/base/output.h>
#include <halite/capture/save.h>

typedef struct HaliteSaveArgs {
    HaliteSaveKind kind;
    int fd;                         /* Borrowed; -1 for a trace */
    struct halite_output *output;   /* Borrowed; optional */
    const struct halite_increment *increment;   /* Likewise */
    const struct halite_parent *tmpl;           /* Likewise, in its place */
    int uffd;                       /* Borrowed; -1 to save in place */
    uint32_t trace_ms;
    int64_t stopped_at_us;
    const char *reason;             /* Why a halite-save is not lazy */
    /* Called from another thread when qemu_halite_save_end() is due */
    void (*done)(void *opaque);
    void *opaque;
} HaliteSaveArgs;

/* Returns a userfaultfd if RAM can be set aside for that purpose, or -1. */
int qemu_halite_save_open_uffd(Halite *h, HaliteSaveKind kind, Error **errp);

/*
 * Capture the stopped guest.  Returns whether the save is under way, and
 * sets *lazy to whether the guest may run meanwhile.
 */
bool qemu_halite_save_begin(const HaliteSaveArgs *args, bool *lazy,
                            Error **errp);
/* Note that the guest's pause, as far as Halite is to blame, is over. */
void qemu_halite_save_end_pause(void);
bool qemu_halite_save_end(Error **errp);
/* Another process is about to get at shared RAM: fail a save that needs it. */
void qemu_halite_save_lose_shared_ram(void);
/* The save under way, or NULL. */
struct halite_save *qemu_halite_save_current(void);
void qemu_halite_save_get_info(HaliteSaveInfo *info);

/*
 * Name the variable that says which state the guest goes back to from
 * finish-migrate, for such requests to change; or NULL to drop them.
 */
void qemu_halite_stop_record_in(RunState *state);

#endif
