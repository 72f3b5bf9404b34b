/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Why a domain that is no longer running stopped. */
#ifndef HALITE_DOMAIN_POSTMORTEM_H
#define HALITE_DOMAIN_POSTMORTEM_H

#include "halite/cli/domain/virt.h"

/*
 * What QEMU last wrote to libvirt's log, if the domain's latest run ended for want of its image;
 * else NULL, with errno set if the log could not be read.
 */
char *postmortem_cause(virConnect *connection, const char *name);

/* Whether that log shows a run of this domain that ended in a save or a migration, or is
 * unreadable. */
bool postmortem_lives_on(virConnect *connection, const char *name, const char *uuid);

#endif
