/*
 * The record of the one restore that a QEMU can have
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_RESTORE_INFO_H
#define QEMU_MIGRATION_HALITE_RESTORE_INFO_H

#include "qapi/qapi-types-halite.h"

/* The record itself, for the loaders to fill in. */
HaliteRestoreInfo *qemu_halite_restore_info(void);

/* Name the function that brings the loader's counters up to date. */
typedef void HaliteRestoreUpdate(HaliteRestoreInfo *info);
void qemu_halite_restore_set_update(HaliteRestoreUpdate *update);

void qemu_halite_restore_begin(void);
void qemu_halite_restore_guest_can_run(void);
/* Sends the event, if @status is a change. */
void qemu_halite_restore_set_status(HaliteStatus status, const char *cause);

/* Copy the record, strings too. */
void qemu_halite_restore_get_info(HaliteRestoreInfo *info);

#endif
