/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/presence.h"

#include <errno.h>

#include "halite/disk/layer-file.h"
#include "halite/virt/preflight.h"

static bool check_is_there(const char *path, struct halite_error *err)
{
    return access(path, F_OK) == 0 || errno == EACCES ||
           halite_fail(err, HALITE_IO, "%s: %s; put it back", path, g_strerror(errno));
}

static bool check_layers_are_there(const struct halite_disk *disk, struct halite_error *err)
{
    FOR_EACH (const struct halite_layer, layer, disk->layers) {
        g_autofree char *data_file = halite_layer_data_file(layer->path, layer->format);

        if (!check_is_there(layer->path, err) || (data_file && !check_is_there(data_file, err))) {
            return halite_fail_prefix(err, "disk %s", disk->target);
        }
    }
    return true;
}

bool checkpoint_check_presence(virConnect *connection, const struct halite_catalogue *catalogue,
                               const struct halite_checkpoint *checkpoint, struct halite_error *err)
{
    FOR_EACH (struct halite_disk, disk, checkpoint->disks) {
        if (!check_layers_are_there(disk, err)) {
            return false;
        }
    }
    if (!checkpoint->memory) {
        return true;
    }
    FOR_EACH (char, ancestor, checkpoint->ancestors) {
        g_autofree char *path = halite_memory_path(catalogue, ancestor);

        if (!check_is_there(path, err)) {
            return false;
        }
    }
    g_autofree char *path = halite_memory_path(catalogue, checkpoint->memory);
    AUTO(save_file) *file = save_file_open(path, err);

    return file && preflight_check_read_only(connection, file->doc, "the checkpoint", err);
}
