/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/transfer/fetch.h"

#include "halite/job/progress.h"
#include "halite/ops/history/open.h"
#include "halite/ops/transfer/fetcher.h"
#include "halite/ops/transfer/images.h"
#include "halite/ops/transfer/pull.h"
#include "halite/virt/paths.h"
#include "halite/virt/restore-socket.h"

DEFINE_AUTO(halite_reader)

struct fetch {
    struct location *location;
    struct halite_manifest *manifest;
    char *id; /* The checkpoint's. */
    struct history *history;
    struct pull_request pull;
};

static void fetch_clear(struct fetch *s)
{
    pull_request_clear(&s->pull);
    history_free(s->history);
    g_free(s->id);
    halite_manifest_free(s->manifest);
    location_free(s->location);
}
#define AUTO_FETCH __attribute__((cleanup(fetch_clear))) struct fetch

static bool begin(struct fetch *s, const struct domain_request *request, const char *url,
                  struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect(request->uri, err);

    if (!connection || !virt_require_local(connection, err) ||
        !(s->location = location_open(url, request->key_file, false, err)) ||
        !pull_request_init(&s->pull, request, &s->location->transfer, err) ||
        !(s->manifest = location_read_manifest(s->location, err))) {
        return false;
    }
    s->id = g_strdup(s->manifest->checkpoint->id);
    s->history =
        history_open_uuid(connection, s->manifest->uuid, s->manifest->domain, HALITE_CHANGE, err);
    return s->history;
}

static bool bring(struct fetch *s, struct halite_error *err)
{
    bool has_arrived = pull_checkpoint(&s->pull, s->history, s->manifest, s->id, err);

    return has_arrived || halite_fail_prefix(err, "%s", s->location->label);
}

struct history *fetch_checkpoint(const struct domain_request *request, const char *url,
                                 struct halite_error *err)
{
    AUTO_FETCH s = { 0 };

    return begin(&s, request, url, err) && bring(&s, err) ? TAKE(s.history) : NULL;
}

/* A running guest is powered off only for an image that has been read whole, as from a file. */
static bool can_stay_remote(const struct fetch *s, const struct revert_request *wishes)
{
    const struct halite_checkpoint *known = halite_catalogue_find(s->history->catalogue, s->id);

    return s->location->plain->is_distant && geteuid() == 0 &&
           halite_remote_image_has_pieces(s->manifest) &&
           (!known || images_are_index_only(known)) && (!s->history->live || wishes->skips_verify);
}

static GPtrArray *return_lazily(struct fetch *s, struct revert_request wishes,
                                struct halite_error *err)
{
    struct history *h = s->history;
    g_autofree char *pid_file = path_of_pid(h->connection, h->catalogue->domain);
    struct halite_cache cache;
    AUTO_CLOSE int fetcher = location_find_cache(&cache, true, err)
                                 ? fetcher_start(s->location, s->manifest, pid_file, err)
                                 : -1;
    AUTO(halite_reader) *reader =
        fetcher < 0 ? NULL
                    : halite_remote_image_open(&s->location->transfer, s->manifest, &cache, err);
    struct image_file image = { .reader = reader };

    if (reader && !halite_mirror_is_cached(halite_reader_source(reader))) {
        progress_note("its memory does not fit in the cache, %s, or others can write there, so it "
                      "comes more slowly; see HALITE_CACHE_SIZE and HALITE_CACHE_DIR",
                      cache.directory);
    }
    /* The fetcher takes its own, at a time that we do not know. */
    AUTO(halite_lock) *lease = reader ? fetcher_lease(s->location, s->manifest) : NULL;
    struct halite_reference reference;

    if (lease &&
        !halite_reference_get(&s->location->transfer, s->location->label, &reference, err)) {
        return NULL;
    }
    if (lease && !halite_object_equal(&reference.manifest, &s->manifest->object)) {
        halite_error_set(err, HALITE_IO, "%s has just been replaced; run the command again",
                         s->location->label);
        return NULL;
    }
    s->pull.remote_image = reader;
    bool has_arrived = reader && bring(s, err);

    s->pull.remote_image = NULL;
    wishes.image = &image;
    return has_arrived ? history_return(h, wishes, err) : NULL;
}

static GPtrArray *return_somehow(struct fetch *s, struct revert_request wishes,
                                 struct halite_error *err)
{
    struct history *h = s->history;
    bool has_reached_qemu = false;

    wishes.connection = h->connection;
    wishes.has_reached_qemu = &has_reached_qemu;
    /* The remote chooses the UUID, and so must not thereby choose whose state is replaced. */
    if (h->domain && !g_str_equal(virDomainGetName(h->domain), s->manifest->domain)) {
        halite_error_set(err, HALITE_INVALID,
                         "%s has the UUID of this host's domain '%s'; to replace that one's "
                         "state, use 'halite pull', and restore it by this host's name",
                         s->location->label, virDomainGetName(h->domain));
        return NULL;
    }
    if (h->live && !wishes.may_replace) {
        revert_fail_running(h->domain, err);
        return NULL;
    }
    if (can_stay_remote(s, &wishes)) {
        bool was_live = h->live; /* Then it is that guest which a failure leaves running. */
        GPtrArray *news = return_lazily(s, wishes, err);
        struct halite_error ignored;

        /* Only QEMU knows all that can make a restore eager, which takes the whole file. */
        if (news || !has_reached_qemu || !history_refresh(h, &ignored) || (h->live && !was_live)) {
            return news;
        }
        progress_note("QEMU did not start with its memory in the bucket, so that is fetched first; "
                      "'halite doctor' says what keeps a restore from being lazy");
    }
    return bring(s, err) ? history_return(h, wishes, err) : NULL;
}

GPtrArray *fetch_and_restore(const struct domain_request *request, struct revert_request wishes,
                             struct history **history, struct halite_error *err)
{
    AUTO_FETCH s = { 0 };
    GPtrArray *news =
        begin(&s, request, request->operands[0], err) ? return_somehow(&s, wishes, err) : NULL;

    if (news) {
        g_ptr_array_extend_and_steal(news, g_steal_pointer(&s.pull.notes));
    }
    if (s.history && s.history->checkpoint) {
        *history = TAKE(s.history);
    }
    return news;
}

bool fetch_memory(const struct domain_request *request, const char *url, pid_t pid,
                  struct halite_error *err)
{
    AUTO(location) *location = location_open(url, request->key_file, false, err);
    AUTO(halite_manifest) *manifest = location ? location_read_manifest(location, err) : NULL;
    struct halite_cache cache;

    if (!manifest || !location_find_cache(&cache, location->plain->is_distant, err)) {
        return false;
    }
    if (!halite_remote_image_has_pieces(manifest)) {
        return halite_fail(err, HALITE_INVALID, "%s has no memory that can be read in pieces",
                           location->label);
    }
    AUTO(halite_reader) *reader =
        halite_remote_image_open(&location->transfer, manifest, &cache, err);

    G_GNUC_UNUSED AUTO(halite_lock) *lease = reader ? fetcher_lease(location, manifest) : NULL;

    return reader && restore_socket_offer(pid, reader, url, false, err);
}
