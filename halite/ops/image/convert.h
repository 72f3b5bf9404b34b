/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Converts a saved guest between Halite's format, QEMU's and raw memory. */
#ifndef HALITE_OPS_IMAGE_CONVERT_H
#define HALITE_OPS_IMAGE_CONVERT_H

#include "halite/text/json.h"
#include "halite/write/pack.h"

enum convert_format {
    TO_HALITE,
    TO_QEMU,
    TO_RAW
};

struct convert_request {
    const char *uri;
    const char *input; /* A file, "-" or DOMAIN@NAME. */
    const char *output;
    const char *const *traces; /* Files that take the place of its own trace, ending with NULL. */
    enum convert_format target;
    struct halite_pack_options pack; /* With its layout settled. */
    bool force;
    bool update_xml; /* Makes libvirt's XML name the QEMU that can read the output. */
};

/* Returns what halite-convert(1) describes. */
json_object *convert_run(const struct convert_request *request, struct halite_error *err);

#endif
