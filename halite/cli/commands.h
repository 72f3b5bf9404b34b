/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The commands of the halite program, one file each. */
#ifndef HALITE_COMMANDS_H
#define HALITE_COMMANDS_H

#include "halite/cli/cli.h"

/* On images. */

/* On libvirt domains. */

#endif
