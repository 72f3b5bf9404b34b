/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Fills RAM from an index-only image. Its blocks are in a remote, from which a fetcher passes them
 * over the control socket, where only an engine in this process can read them.
 */
#include "halite/base/util.h"
#include "halite/read/source-peer.h"
#include "restore-daemon/client/backend.h"

static bool suits(const struct halite_restore *restore)
{
    return halite_reader_info(restore->reader)->is_index_only;
}

/* While no fetcher is connected, reads fail as they do when storage is away. */
static bool open_source(struct halite_restore *restore, int fd, struct halite_error *err)
{
    (void)fd;
    halite_source_free(restore->source);
    restore->source = halite_source_from_no_peer(err);
    return restore->source;
}

bool halite_fetched_await(struct halite_restore *restore, struct halite_error *err)
{
    uint64_t deadline_us = halite_now_us() + HALITE_FIRST_FETCHER_MS * UINT64_C(1000);

    if ((restore->control_fd = halite_control_listen(err)) < 0) {
        return false;
    }
    while (!restore->copy && halite_now_us() < deadline_us) {
        halite_backend_wait(restore, -1, -1);
    }
    return restore->copy || halite_fail_index_only(err);
}

static bool start(struct halite_restore *restore, struct halite_error *err)
{
    halite_client_free(TAKE(restore->client));
    halite_error_set(&restore->shared_status.draft.daemon_error, HALITE_UNSUPPORTED,
                     "the memory comes from a bucket");
    return halite_fetched_await(restore, err) && halite_local_start(restore, err);
}

const struct halite_backend halite_backend_fetched = {
    .suits = suits,
    .open = open_source,
    .start = start,
    .poll = halite_local_poll,
    .stop = halite_local_stop,
};
