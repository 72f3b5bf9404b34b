/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/spare-space.h"

#include "halite/remote/index.h"

#define SPARE_FILE "halite-reserve"
#define LOCKS_BYTES (64 * KIB)

bool halite_spare_space_keep(struct halite_remote *remote)
{
    struct halite_stored index = { 0 };

    if (remote->is_on_network) {
        return true;
    }
    remote->has(remote, HALITE_INDEX, &index, IGNORE_ERROR);
    size_t length = LOCKS_BYTES + MIN(index.bytes, HALITE_MAX_TEXT_BYTES);
    g_autofree void *zeros = g_malloc0(length);

    return halite_remote_put_bytes(remote, SPARE_FILE, zeros, length, IGNORE_ERROR);
}

void halite_spare_space_release(struct halite_remote *remote)
{
    if (!remote->is_on_network && halite_remote_has(remote, SPARE_FILE, IGNORE_ERROR) &&
        !halite_spare_space_keep(remote)) {
        halite_spare_space_remove(remote, IGNORE_ERROR);
    }
}

bool halite_spare_space_remove(struct halite_remote *remote, struct halite_error *err)
{
    return remote->is_on_network || remote->remove(remote, SPARE_FILE, err);
}
