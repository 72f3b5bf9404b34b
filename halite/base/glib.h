/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* GLib, for the management code. What QEMU and halited link does without it. */
#ifndef HALITE_BASE_GLIB_H
#define HALITE_BASE_GLIB_H

/* First, so that GLib replaces its MIN and MAX quietly. */
#include "halite/base/util.h"

#include <glib.h>

/* Declares `item` for each element of a GPtrArray, which may be NULL. */
#define FOR_EACH(type, item, array)                                                                \
    for (const GPtrArray *item##_all = (array); item##_all; item##_all = NULL)                     \
        for (guint item##_index = 0, item##_once = 1; item##_once; item##_once = 0)                \
            for (__typeof__(type) *item;                                                           \
                 item##_index < item##_all->len && (item = item##_all->pdata[item##_index], true); \
                 item##_index++)

#endif
