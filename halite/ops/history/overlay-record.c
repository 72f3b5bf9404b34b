/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/overlay-record.h"

#include <errno.h>

#include "halite/catalogue/catalogue.h"
#include "halite/catalogue/overlays.h"

bool overlay_record(virConnect *connection, const char *path, const char *backing,
                    struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));

    return halite_overlay_record(root, path, backing, err) || err->os_errno == EACCES;
}
