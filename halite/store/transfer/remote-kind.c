/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/store/transfer/remote-kind.h"

void halite_listing_add(GPtrArray *listing, const char *name, uint64_t bytes, int64_t written_s)
{
    struct halite_listed *listed = g_malloc(sizeof(*listed) + strlen(name) + 1);

    listed->bytes = bytes;
    listed->written_s = written_s;
    memcpy(listed->name, name, strlen(name) + 1);
    g_ptr_array_add(listing, listed);
}

void halite_remote_free(struct halite_remote *remote)
{
    if (remote) {
        remote->free(remote);
    }
}

static bool read_memory(void *opaque, void *buffer, size_t length, uint64_t offset,
                        G_GNUC_UNUSED struct halite_error *err)
{
    memcpy(buffer, (const uint8_t *)opaque + offset, length);
    return true;
}

bool halite_remote_put_bytes(struct halite_remote *remote, const char *key, const void *bytes,
                             size_t length, struct halite_error *err)
{
    struct halite_body body = { length, read_memory, .opaque = (void *)bytes };

    return remote->put(remote, key, &body, err);
}
