/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/store/transfer/remote.h"

#include "halite/store/transfer/directory.h"

struct halite_remote *halite_remote_open(const char *url, bool creates, struct halite_error *err)
{
    bool is_url = g_regex_match_simple("^[a-z][a-z0-9+.-]*://", url, G_REGEX_CASELESS, 0);
    g_autofree char *host = NULL;
    g_autofree char *path = is_url ? g_filename_from_uri(url, &host, NULL) : g_strdup(url);

    if (!path || (host && !g_str_equal(host, "localhost"))) {
        halite_error_set(err, HALITE_UNSUPPORTED,
                         "%s is not a directory of this host; mount it, and name the mount point",
                         url);
        return NULL;
    }
    return halite_directory_open(path, creates, err);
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
    struct halite_body body = { length, read_memory, (void *)bytes };

    return remote->put(remote, key, &body, err);
}
