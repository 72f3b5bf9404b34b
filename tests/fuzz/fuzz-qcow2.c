/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A disk image's header is read, and then the tables that it points to. */
#include "halite/disk/layer-file.h"
#include "tests/fuzz/fuzz.h"

static void check_ranges(const struct halite_layer *layer, bool is_for_data, bool has_data)
{
    g_autoptr(GArray) ranges = g_array_new(false, false, sizeof(struct halite_disk_range));
    bool is_known = halite_layer_add_ranges(layer, is_for_data, ranges);
    uint64_t end = 0;

    for (guint i = 0; is_known && i < ranges->len; i++) {
        struct halite_disk_range range = g_array_index(ranges, struct halite_disk_range, i);

        require(has_data && range.start >= end && range.end > range.start);
        end = range.end;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    AUTO_CLOSE int fd = memory_file(data, size);
    g_autofree char *path = g_strdup_printf("/proc/self/fd/%d", fd);
    char format[] = "qcow2";
    struct halite_layer layer = { .path = path, .format = format };
    struct halite_error err;
    AUTO(halite_layer_file) *file = halite_layer_file_read(path, &err);
    bool has_data = halite_layer_has_data(path);

    require(file && (file->is_qcow2 || (!file->backing && !file->data_file)));
    require(!file->backing || *file->backing == '/' || strchr(file->backing, ':'));
    require(!halite_layer_hidden_bytes(path, path) || has_data);
    /* These would open whichever of the host's files the header names. */
    if (!file->data_file || !*file->data_file) {
        check_ranges(&layer, false, has_data);
        check_ranges(&layer, true, has_data);
    }
    return 0;
}
