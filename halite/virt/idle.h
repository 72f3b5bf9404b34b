/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What --wait waits for. */
#ifndef HALITE_VIRT_IDLE_H
#define HALITE_VIRT_IDLE_H

#include "halite/virt/connection.h"

/*
 * Returns once the domain has no restore, save or trace under way and has its huge pages back, or
 * at once if its QEMU is not Halite's. Fails if its restore has failed or the domain stops. An
 * interrupt ends the wait, and not the work.
 */
bool monitor_await_idle(virDomain *domain, struct halite_error *err);

#endif
