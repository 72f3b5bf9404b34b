/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A domain's state, and the calls that change it. */
#ifndef HALITE_VIRT_DOMAIN_H
#define HALITE_VIRT_DOMAIN_H

#include "halite/virt/connection.h"

/* A virDomainState; VIR_DOMAIN_NOSTATE if libvirt does not answer. */
int virt_state(virDomain *domain);
/* Running or paused, and the opposite. Neither holds if libvirt does not answer. */
bool virt_is_active(virDomain *domain);
bool virt_has_stopped(virDomain *domain);

/* These return 1, 0, or -1 if libvirt does not answer, and the caller picks the safe side. */
int virt_state_is(virDomain *domain, int state, int reason);
int virt_is_persistent(virDomain *domain);
int virt_has_managed_save(virDomain *domain);

/* Waits until libvirt has no job on the domain, such as a snapshot, and is not starting it. */
bool virt_await_job(virDomain *domain, struct halite_error *err);

/*
 * Saves and stops it; with a NULL path, as a managed save. An interrupt cancels that, and the guest
 * runs on.
 */
bool virt_save(virDomain *domain, const char *path, struct halite_error *err);
/* The same, but it is also cancelled once any of `fds` can be read. */
bool virt_save_unless(virDomain *domain, const char *path, const int *fds, size_t fd_count,
                      struct halite_error *err);

/* If one of the following fails, virt_fail() adds libvirt's cause to the caller's words. */
bool virt_pause(virDomain *domain);
bool virt_resume(virDomain *domain);
bool virt_power_off(virDomain *domain);
/* As 'virsh start' does: from its managed save, if it has one. */
bool virt_start(virDomain *domain);
/* Leaves a managed save as it is. */
bool virt_boot(virConnect *connection, const char *xml, bool is_paused);
/* `xml` may be NULL. `flags` are virDomainSaveRestoreFlags. */
bool virt_restore(virConnect *connection, const char *path, const char *xml, unsigned flags);
bool virt_remove_managed_save(virDomain *domain);
/* Its UEFI variables stay. */
bool virt_undefine(virDomain *domain, bool keeps_tpm);

#endif
