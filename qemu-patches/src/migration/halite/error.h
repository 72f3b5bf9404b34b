/*
 * libhalite's errors as QEMU's
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_ERROR_H
#define QEMU_MIGRATION_HALITE_ERROR_H

#include "qapi/error.h"

#include <halite/base/error.h>

/* Pass on an error of libhalite.  Returns false. */
static inline bool qemu_halite_propagate(Error **errp,
                                         const struct halite_error *err)
{
    error_setg(errp, "%s", err->message);
    return false;
}

#endif
