/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * libvirt forgets a save when it restarts, or when the domain fails to start or is undefined. So
 * Halite's QEMU marks the images. For those that it cannot mark, and for any other QEMU, there is
 * the domain's log.
 */
#include "halite/ops/history/saved.h"

#include <sys/stat.h>

#include "halite/host/marks.h"
#include "halite/virt/domain-log.h"

bool history_layer_is_saved(const char *path)
{
    AUTO_FREE char *mark = path ? halite_mark_get(path, HALITE_MARK_SAVED, NULL) : NULL;

    return mark;
}

static GPtrArray *find_tops(const struct history *h)
{
    GPtrArray *tops = g_ptr_array_new_with_free_func(g_free);

    XML_FOR_EACH (element, h->defined, WRITABLE_DISKS) {
        char *path = disk_element_path(h->connection, element);

        if (path) {
            g_ptr_array_add(tops, path);
        }
    }
    FOR_EACH (const struct halite_claim, claim, h->defined ? NULL : h->catalogue->claims) {
        if (claim->target && !claim->is_detached) {
            g_ptr_array_add(tops, g_strdup(claim->path));
        }
    }
    return tops;
}

/*
 * Whether an image has come since the save, as by --force. Where there can be no marks, as on
 * NFSv3, its time may be that of another host, and so counts only if nothing can be lost.
 */
static bool is_later(const char *path, int64_t saved_us)
{
    struct stat status;

    return stat(path, &status) == 0 &&
           status.st_mtim.tv_sec * G_USEC_PER_SEC + status.st_mtim.tv_nsec / 1000 > saved_us &&
           (halite_marks_are_supported(path) || !halite_layer_has_data(path));
}

bool history_is_saved(const struct history *h)
{
    if (h->live || (h->domain && virt_has_managed_save(h->domain) != 0)) {
        return !h->live;
    }
    const struct halite_catalogue *catalogue = h->catalogue;
    g_autoptr(GPtrArray) tops = find_tops(h);
    int64_t ended_us = 0;
    enum ending ending =
        h->connection && catalogue->domain
            ? domain_log_ending(h->connection, catalogue->domain, catalogue->uuid, &ended_us)
            : ENDING_UNKNOWN;

    FOR_EACH (const char, top, tops) {
        bool is_written;
        AUTO_FREE char *mark = halite_mark_get(top, HALITE_MARK_SAVED, &is_written);

        /* Another QEMU leaves the mark when it runs the guest. */
        if ((mark && !(is_written && ending == ENDING_OTHER)) ||
            (ending == ENDING_SAVED && !is_later(top, ended_us))) {
            return true;
        }
    }
    if (h->domain && ending == ENDING_UNKNOWN) {
        return virt_state_is(h->domain, VIR_DOMAIN_SHUTOFF, VIR_DOMAIN_SHUTOFF_SAVED) != 0;
    }
    return h->domain && ending == ENDING_SAVED && tops->len == 0;
}
