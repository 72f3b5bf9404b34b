/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* How pages get into a guest, whatever read them. */
#ifndef HALITE_INSTALLER_H
#define HALITE_INSTALLER_H

#include "halite/guest/machine.h"

/* A run of pages is consecutive and within one RAM block. */
struct halite_installer {
    bool (*put)(void *opaque, uint32_t first_page, uint32_t count, const uint8_t *bytes,
                struct halite_error *err);
    void *opaque;
};

#endif
