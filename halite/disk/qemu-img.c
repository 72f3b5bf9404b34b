/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/disk/qemu-img.h"

#include <inttypes.h>

#include "halite/job/program.h"

#define QEMU_IMG(...) ((const char *[]){ "qemu-img", __VA_ARGS__, NULL })

json_object *qemu_img_info(const struct halite_layer *layer, struct halite_error *err)
{
    g_autofree char *text = NULL;

    if (!program_run(QEMU_IMG("info", "--output=json", "-U", "-f", layer->format, layer->path),
                     &text, err)) {
        return NULL;
    }
    json_object *info = json_tokener_parse(text);

    if (!info) {
        halite_error_set(err, HALITE_IO, "'qemu-img info' printed no JSON for %s", layer->path);
    }
    return info;
}

bool qemu_img_capacity(const struct halite_layer *layer, uint64_t *bytes, struct halite_error *err)
{
    g_autoptr(json_object) info = qemu_img_info(layer, err);

    *bytes = json_count(info, "virtual-size");
    return info;
}

bool qemu_img_create(const char *path, uint64_t capacity_bytes, const struct halite_layer *backing,
                     const char *options, struct halite_error *err)
{
    g_autofree char *all = g_strdup_printf("size=%" PRIu64 "%s", capacity_bytes, options);

    /* -u, because a running guest has the backing file locked. */
    return program_run(backing ? QEMU_IMG("create", "-q", "-u", "-f", "qcow2", "-b", backing->path,
                                          "-F", backing->format, "-o", all, path)
                               : QEMU_IMG("create", "-q", "-f", "qcow2", "-o", all, path),
                       NULL, err);
}

bool qemu_img_convert_raw(const char *from, const char *to, const char *format,
                          struct halite_error *err)
{
    return program_run(QEMU_IMG("convert", "-f", "raw", "-O", format, from, to), NULL, err);
}

bool qemu_img_copy_layer(const struct halite_layer *layer, const char *overlay,
                         struct halite_error *err)
{
    return program_run_long(QEMU_IMG("convert", "-qn", "-f", layer->format, "-O", "qcow2", "-B",
                                     layer->path, layer->path, overlay),
                            err);
}

bool qemu_img_rebase(const char *path, const struct halite_layer *backing, struct halite_error *err)
{
    g_autoptr(json_object) image =
        json_pair("file", json_pair("filename", json_object_new_string(path)));

    /* Or what the guest has discarded would take space again. */
    json_add_text(image, "detect-zeroes", "on");
    json_add_text(image, "driver", "qcow2");
    g_autofree char *name = g_strconcat("json:", json_format(image, false), NULL);

    return program_run_long(
        QEMU_IMG("rebase", "-q", "-b", backing->path, "-F", backing->format, name), err);
}

bool qemu_img_commit(const char *path, const char *base, struct halite_error *err)
{
    return program_run_long(QEMU_IMG("commit", "-q", "-f", "qcow2", "-d", "-b", base, path), err);
}
