/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Why a domain that is no longer running stopped. */
#ifndef HALITE_VIRT_DOMAIN_LOG_H
#define HALITE_VIRT_DOMAIN_LOG_H

#include "halite/virt/connection.h"

/*
 * What QEMU last wrote to libvirt's log, if the domain's latest run ended for want of its image;
 * else NULL, with errno set if the log could not be read.
 */
char *domain_log_cause(virConnect *connection, const char *name);

/* Whether that log shows a run of this domain that ended in a save or a migration, or is
 * unreadable. */
bool domain_log_lives_on(virConnect *connection, const char *name, const char *uuid);

enum ending {
    ENDING_UNKNOWN,
    ENDING_SAVED, /* To a file; or by a managed save, in a QEMU that does not tell the two apart. */
    ENDING_OTHER,
};

/*
 * How and when the domain's latest run ended, by libvirt's logs, under any name that it has had.
 * A start that failed does not count.
 */
enum ending domain_log_ending(virConnect *connection, const char *name, const char *uuid,
                              int64_t *ended_us);

#endif
