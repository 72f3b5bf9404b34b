/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Where a local libvirt keeps the files that its API does not name. */
#ifndef HALITE_VIRT_PATHS_H
#define HALITE_VIRT_PATHS_H

#include "halite/virt/connection.h"

#define MANAGED_SAVE_SUFFIX ".save"

char *path_of_qemu_conf(virConnect *connection);
char *path_of_log(virConnect *connection, const char *name);
char *path_of_pid(virConnect *connection, const char *name);
char *path_of_managed_saves(bool is_session);
char *path_of_managed_save(virConnect *connection, const char *name);
/* Of UEFI variables; libvirt's own `stem` is the domain's name. */
char *path_of_variables(virConnect *connection, const char *stem);
char *path_of_varstore(virConnect *connection, const char *stem);
/* A directory. */
char *path_of_tpm_state(virConnect *connection, const char *uuid);

#endif
