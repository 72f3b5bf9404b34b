/*
 * Halite's QMP commands that start no work of their own
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-halite.h"
#include "collapse.h"
#include "daemon.h"
#include "job.h"
#include "lazy.h"
#include "obstacles.h"
#include "restore-info.h"
#include "save.h"
#include "snapshot.h"

void qmp_halite_cancel(Error **errp)
{
    if (qemu_halite_get(errp) && qemu_halite_save_current()) {
        halite_save_cancel(qemu_halite_save_current());
    }
}

HaliteInfo *qmp_query_halite(Error **errp)
{
    HaliteInfo *info;

    if (!qemu_halite_get(errp)) {
        return NULL;
    }
    info = g_new0(HaliteInfo, 1);
    info->save = g_new(HaliteSaveInfo, 1);
    info->restore = g_new(HaliteRestoreInfo, 1);
    qemu_halite_save_get_info(info->save);
    qemu_halite_restore_get_info(info->restore);
    info->collapsing =
        qemu_halite_lazy_is_unpacking() || qemu_halite_collapse_is_active();
    info->has_snapshot_pause_us =
        qemu_halite_snapshot_get_pause(&info->snapshot_pause_us);
    return info;
}

HaliteProbeInfo *qmp_halite_probe(Error **errp)
{
    Halite *h = qemu_halite_get(errp);
    g_autoptr(Error) why = NULL;
    HaliteProbeInfo *info;

    if (!h) {
        return NULL;
    }
    info = g_new0(HaliteProbeInfo, 1);
    info->daemon = qemu_halite_daemon_answers(h);

    info->can_save = qemu_halite_job_can_save(&why);
    /* Our own lazy work would look like an obstacle, and shows there is none */
    if (info->can_save &&
        (qemu_halite_job_is_lazy() ||
         (qemu_halite_lazy_is_active() && !qemu_halite_lazy_is_packed()))) {
        info->lazy_restore = true;
    } else if (info->can_save) {
        int uffd = qemu_halite_save_open_uffd(h, HALITE_SAVE_KIND_TRACE, &why);

        info->lazy_restore = uffd >= 0;
        if (uffd >= 0) {
            close(uffd);
        }
    }
    info->lazy = info->lazy_restore && qemu_halite_writes_can_be_held(&why);
    info->reason = why ? g_strdup(error_get_pretty(why)) : NULL;
    return info;
}
