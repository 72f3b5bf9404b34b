/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/disk/chain.h"

#include <errno.h>
#include <string.h>

#include "halite/disk/qemu-img.h"

enum {
    /* Ends a chain that is its own backing file. */
    MAX_LAYERS = 256
};

static bool add_named(GPtrArray *chain, const char *name, const char *format)
{
    if (!name || !*name) {
        return false;
    }
    struct halite_layer *layer =
        halite_chain_add(chain, *name == '/' ? name : NULL, format && *format ? format : NULL);

    if (!layer->path && !g_str_has_prefix(name, "json:")) {
        layer->protocol = g_strndup(name, strcspn(name, "+:"));
    }
    return true;
}

/* Returns whether the last layer has a backing image. */
static bool add_backing(GPtrArray *chain, bool probes)
{
    struct halite_layer *layer = chain->pdata[chain->len - 1];
    /* The first bytes of a base are the remote's choice. */
    bool is_base = layer->path && g_strcmp0(layer->format, "raw") == 0 &&
                   g_str_has_suffix(layer->path, HALITE_BASE_SUFFIX);
    const char *format = probes && !is_base ? "qcow2" : layer->format ?: "raw";

    if (!layer->path || (!probes && *layer->path != '/') || g_str_equal(format, "raw")) {
        return false;
    }
    layer->is_unread = access(layer->path, R_OK) < 0 && errno == EACCES;
    if (g_str_equal(format, "qcow2")) {
        AUTO(halite_layer_file) *file = halite_layer_file_read(layer->path, IGNORE_ERROR);

        return file && add_named(chain, file->backing, file->backing_format);
    }
    g_autoptr(json_object) info = qemu_img_info(layer, IGNORE_ERROR);

    return add_named(chain, json_text(info, "full-backing-filename"),
                     json_text(info, "backing-filename-format"));
}

static void add_all_backing(GPtrArray *chain, bool probes)
{
    for (bool goes_on = chain->len; goes_on && chain->len < MAX_LAYERS;) {
        goes_on = add_backing(chain, probes);
    }
}

void halite_chain_complete(GPtrArray *chain)
{
    add_all_backing(chain, false);
}

GPtrArray *halite_chain_probe(const char *path)
{
    GPtrArray *chain = halite_chain_new();

    halite_chain_add(chain, path, NULL);
    add_all_backing(chain, true);
    if (!halite_chain_path(chain, chain->len - 1)) {
        g_ptr_array_remove_index(chain, chain->len - 1);
    }
    return chain;
}

bool halite_layer_has_backing(const char *path, const char *backing)
{
    g_autoptr(GPtrArray) chain = halite_chain_new();

    halite_chain_add(chain, path, NULL);
    const char *named = add_backing(chain, true) ? halite_chain_path(chain, 1) : NULL;

    return halite_layer_is_same(named, backing ?: named);
}

guint halite_chain_find_backing(const GPtrArray *chain, guint at)
{
    AUTO(halite_layer_file) *file =
        halite_layer_file_read(halite_chain_path(chain, at), IGNORE_ERROR);

    for (guint i = at + 1; file && file->backing && i < chain->len; i++) {
        if (halite_layer_is_same(file->backing, halite_chain_path(chain, i))) {
            return i;
        }
    }
    return at + 1;
}
