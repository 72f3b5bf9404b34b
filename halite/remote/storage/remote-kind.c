/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/storage/remote-kind.h"

#include <errno.h>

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

bool halite_is_url(const char *text)
{
    return g_regex_match_simple("^[a-z][a-z0-9+.-]*://", text, G_REGEX_CASELESS | G_REGEX_RAW, 0);
}

bool halite_is_lost(const struct halite_error *err)
{
    return err->code == HALITE_CORRUPT || err->os_errno == ENOENT;
}

struct halite_remote *halite_remote_outermost(struct halite_remote *remote)
{
    return remote->outer ?: remote;
}

char *halite_remote_get_text(struct halite_remote *remote, const char *key, size_t max_bytes,
                             struct halite_error *err)
{
    g_autofree char *text = g_malloc0(max_bytes + 1);

    return remote->get(remote, key, text, max_bytes, 0, &(size_t){ 0 }, err)
               ? g_steal_pointer(&text)
               : NULL;
}

GPtrArray *halite_remote_list_matching(struct halite_remote *remote, const char *folder,
                                       const char *pattern, struct halite_error *err)
{
    g_autofree char *whole = g_strdup_printf("^(?:%s)\\z", pattern);
    g_autoptr(GRegex) regex = g_regex_new(whole, G_REGEX_RAW, 0, NULL);
    GPtrArray *listing = remote->list(remote, folder, err);

    for (guint i = listing ? listing->len : 0; i-- > 0;) {
        if (!g_regex_match(regex, ((struct halite_listed *)listing->pdata[i])->name, 0, NULL)) {
            g_ptr_array_remove_index_fast(listing, i);
        }
    }
    return listing;
}

static bool read_memory(void *opaque, void *buffer, size_t length, uint64_t offset,
                        G_GNUC_UNUSED struct halite_error *err)
{
    memcpy(buffer, (const uint8_t *)opaque + offset, length);
    return true;
}

struct halite_body halite_body_of(const void *bytes, size_t length)
{
    return (struct halite_body){ length, read_memory, .opaque = (void *)bytes };
}

bool halite_remote_put_bytes(struct halite_remote *remote, const char *key, const void *bytes,
                             size_t length, struct halite_error *err)
{
    struct halite_body body = halite_body_of(bytes, length);

    return remote->put(remote, key, &body, err);
}
