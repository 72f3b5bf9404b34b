/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/disk/copy.h"

#include "halite/job/interrupt.h"

static struct halite_nbd *open_target(const GPtrArray *layers, unsigned depth, const char *path,
                                      struct halite_error *err)
{
    struct halite_layer top = { .path = (char *)path, .format = "qcow2" };
    g_autoptr(GPtrArray) chain = g_ptr_array_new();

    g_ptr_array_add(chain, &top);
    for (guint i = depth; i < layers->len; i++) {
        g_ptr_array_add(chain, layers->pdata[i]);
    }
    return halite_nbd_open(chain, 0, true, err);
}

bool halite_disk_copy_top(const GPtrArray *layers, unsigned depth, const char *path,
                          struct halite_error *err)
{
    AUTO(halite_nbd) *from = halite_nbd_open(layers, 0, false, err);
    AUTO_FREE uint64_t *map = from ? halite_nbd_map_top(from, depth, err) : NULL;
    AUTO(halite_nbd) *to = map ? open_target(layers, depth, path, err) : NULL;

    if (!to) {
        return false;
    }
    uint64_t count = DIV_UP(halite_nbd_bytes(from), HALITE_DISK_BLOCK_BYTES);
    g_autofree uint8_t *buffer = g_malloc(HALITE_DISK_BLOCK_BYTES);

    /* One by one, so that a block of zeros takes no room. */
    for (uint64_t word = 0; word < DIV_UP(count, 64); word++) {
        if (map[word] && !interrupt_check(err)) {
            return false;
        }
        for (uint64_t bits = map[word]; bits; bits &= bits - 1) {
            uint64_t offset = (word * 64 + __builtin_ctzll(bits)) * HALITE_DISK_BLOCK_BYTES;

            if (!halite_nbd_read(from, buffer, HALITE_DISK_BLOCK_BYTES, offset, err) ||
                !halite_nbd_write(to, buffer, HALITE_DISK_BLOCK_BYTES, offset, err)) {
                return false;
            }
        }
    }
    return halite_nbd_flush(to, err);
}
