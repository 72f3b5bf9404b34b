/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Has libvirt save and stop a domain. An interrupt cancels that, and the guest runs on. */
#ifndef HALITE_VIRT_LIBVIRT_SAVE_H
#define HALITE_VIRT_LIBVIRT_SAVE_H

#include "halite/virt/connection.h"

/* With a NULL path, it is a managed save. */
bool libvirt_save(virDomain *domain, const char *path, struct halite_error *err);

#endif
