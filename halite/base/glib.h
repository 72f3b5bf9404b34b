/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* GLib, for the management code. What QEMU and halited link does without it. */
#ifndef HALITE_BASE_GLIB_H
#define HALITE_BASE_GLIB_H

/* First, so that GLib replaces its MIN and MAX quietly. */
#include "halite/base/util.h"

#include <glib.h>

#endif
