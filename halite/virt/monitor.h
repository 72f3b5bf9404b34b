/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Halite's QMP commands, sent through libvirt. */
#ifndef HALITE_VIRT_MONITOR_H
#define HALITE_VIRT_MONITOR_H

#include "halite/virt/domain.h"

/* Fails, with the remedy, unless the domain is running or paused in Halite's QEMU. */
bool monitor_require_halite(virDomain *domain, struct halite_error *err);

/* Returns the command's result. It consumes `arguments`, which may be NULL; `fd` may be -1. */
json_object *monitor_call(virDomain *domain, const char *command, json_object *arguments, int fd,
                          struct halite_error *err);
/* The same, for a command without a result. */
bool monitor_run(virDomain *domain, const char *command, json_object *arguments, int fd,
                 struct halite_error *err);

/* The "save" part of query-halite. */
json_object *monitor_query_save(virDomain *domain, struct halite_error *err);

/* Waits for the save or trace under way and returns its figures. An interrupt cancels it. */
json_object *monitor_await_save(virDomain *domain, struct halite_error *err);
/* Cancels it and waits for it to end. */
void monitor_cancel_save(virDomain *domain);

/* Traces the guest, and returns the figures once that is over. */
json_object *monitor_trace(virDomain *domain, uint32_t trace_ms, struct halite_error *err);

/*
 * Returns once the domain has no restore, save or trace under way and has its huge pages back, or
 * at once if its QEMU is not Halite's. Fails if its restore has failed or the domain stops. An
 * interrupt ends the wait, and not the work.
 */
bool monitor_await_idle(virDomain *domain, struct halite_error *err);

#endif
