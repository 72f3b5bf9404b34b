/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/disk/raw-file.h"

#include <errno.h>

#include "halite/base/io.h"
#include "halite/job/progress.h"

#define BLOCK_BYTES HALITE_DISK_BLOCK_BYTES
/* As many blocks as a word of a bitmap stands for. */
#define STEP_BYTES (64 * BLOCK_BYTES)

bool halite_raw_write(int fd, const uint8_t *bytes, size_t length, uint64_t offset,
                      struct halite_error *err)
{
    for (size_t from = 0, to; from < length; from = to + BLOCK_BYTES) {
        for (to = from;
             to < length && !halite_is_zero(bytes + to, MIN(length - to, BLOCK_BYTES));) {
            to += BLOCK_BYTES;
        }
        if (!halite_write_at(fd, bytes + from, MIN(to, length) - from, offset + from, err)) {
            return false;
        }
    }
    return true;
}

bool halite_raw_export(const GPtrArray *layers, int fd, struct halite_digest *digest,
                       struct halite_error *err)
{
    AUTO(halite_nbd) *view = halite_nbd_open(layers, 0, false, err);
    AUTO_FREE uint64_t *data = view ? halite_nbd_map_data(view, err) : NULL;
    g_autofree uint8_t *buffer = g_malloc(STEP_BYTES);

    if (!data) {
        return false;
    }
    uint64_t bytes = halite_nbd_bytes(view);

    *digest = (struct halite_digest){ .disk_bytes = bytes };
    for (uint64_t at = 0; at < bytes; at += STEP_BYTES) {
        if (!data[at / STEP_BYTES]) {
            continue;
        }
        if (!progress_step("Copying disk", at, bytes, err) ||
            !halite_nbd_read(view, buffer, STEP_BYTES, at, err) ||
            !halite_raw_write(fd, buffer, MIN(bytes - at, STEP_BYTES), at, err)) {
            return false;
        }
        digest->sum += halite_digest_terms(buffer, STEP_BYTES, at);
    }
    return ftruncate(fd, (off_t)bytes) == 0 || halite_fail_errno(err, errno, "cannot write");
}
