/*
 * The record of the one restore that a QEMU can have
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/qapi-events-halite.h"
#include "object.h"
#include "restore-info.h"

static HaliteRestoreInfo restore_info;
static int64_t restore_started_us;
static HaliteRestoreUpdate *restore_update;

HaliteRestoreInfo *qemu_halite_restore_info(void)
{
    return &restore_info;
}

static void restore_update_info(void)
{
    /* A guest may run on, and its restore with it, while blocks are lost */
    if (restore_info.status == HALITE_STATUS_ACTIVE ||
        restore_info.lost_blocks) {
        restore_info.elapsed_ms =
            (g_get_monotonic_time() - restore_started_us) / 1000;
    }
    if (restore_update) {
        restore_update(&restore_info);
    }
}

void qemu_halite_restore_set_update(HaliteRestoreUpdate *update)
{
    restore_update = update;
}

void qemu_halite_restore_set_status(HaliteStatus status, const char *cause)
{
    restore_update_info();
    if (status != restore_info.status) {
        if (status == HALITE_STATUS_ACTIVE) {
            qemu_halite_use_begin();
        } else if (restore_info.status == HALITE_STATUS_ACTIVE) {
            qemu_halite_use_end();
        }
        restore_info.status = status;
        g_free(restore_info.cause);
        restore_info.cause = g_strdup(cause);
        qapi_event_send_halite_restore(status, cause);
    }
}

void qemu_halite_restore_begin(void)
{
    restore_started_us = g_get_monotonic_time();
    qemu_halite_restore_set_status(HALITE_STATUS_ACTIVE, NULL);
}

void qemu_halite_restore_guest_can_run(void)
{
    restore_info.start_us = g_get_monotonic_time() - restore_started_us;
}

void qemu_halite_restore_get_info(HaliteRestoreInfo *info)
{
    restore_update_info();
    *info = restore_info;
    info->cause = g_strdup(info->cause);
    info->reason = g_strdup(info->reason);
    info->waiting = g_strdup(info->waiting);
}
