/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Regains huge pages for RAM that was filled page by page. */
#ifndef HALITE_COLLAPSE_H
#define HALITE_COLLAPSE_H

#include <stdatomic.h>

#include "halite/host/ram.h"

/*
 * Asks for a huge page wherever anonymous RAM has small ones, until done or *stop is set. `spared`
 * is optional, with a bit for each 2 MiB whose holes must stay holes.
 */
void halite_ram_collapse(const struct halite_ram *ram, const uint64_t *spared,
                         const atomic_bool *stop);

#endif
