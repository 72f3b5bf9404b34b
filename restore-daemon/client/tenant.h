/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A clone's use of a template (host/template.h), which halited fills. Until the clone has settled,
 * a thread takes its faults: it maps the pages that the template has, and asks for the others.
 * If halited fails, an engine in this process supplies those, as private pages.
 */
#ifndef HALITE_TENANT_H
#define HALITE_TENANT_H

#include "halite/host/template.h"
#include "restore-daemon/client/client.h"
#include "restore-daemon/engine/engine.h"

/*
 * Asks halited for the template of the reader's image, and waits for it. `fd` is of that image, and
 * has no lease, since the template keeps it.
 */
struct halite_tenant;
struct halite_tenant *halite_tenant_join(const struct halite_daemon *daemon, int fd,
                                         const struct halite_reader *reader,
                                         const struct halite_engine_options *options, bool io_uring,
                                         struct halite_error *err);
/* RAM that is mapped stays so, and keeps the template's memory. */
void halite_tenant_free(struct halite_tenant *tenant);

const struct halite_template *halite_tenant_template(const struct halite_tenant *tenant);
uint32_t halite_tenant_server_pid(const struct halite_tenant *tenant);

/*
 * Maps the template over the anonymous RAM blocks that suit it, empties the others, registers all
 * and starts the thread. What `ram` points to is borrowed until that stops.
 */
bool halite_tenant_start(struct halite_tenant *tenant, const struct halite_mapping *mappings,
                         struct halite_uffd_ram ram, struct halite_error *err);

/* Whether the traced pages are still to be mapped. KVM copies each that it has to wait for. */
bool halite_tenant_is_warming(const struct halite_tenant *tenant);

/*
 * Call it every few milliseconds. The status is RUNNING, or DONE once the template is whole. Fails
 * if the template's process has died or been silent for too long.
 */
bool halite_tenant_poll(struct halite_tenant *tenant, bool hurry,
                        struct halite_engine_status *status, struct halite_error *err);

/* Gives up on that process. Changes `ram` and `options` to those of the engine that takes over. */
void halite_tenant_take_over(struct halite_tenant *tenant, struct halite_uffd_ram *ram,
                             struct halite_engine_options *options);

/* Fails if the thread has met a fault that it cannot answer. */
bool halite_tenant_check(const struct halite_tenant *tenant, struct halite_error *err);

/* Once either has said DONE: waits until RAM needs no more than the kernel, and ends the thread. */
bool halite_tenant_settle(struct halite_tenant *tenant, struct halite_error *err);
/* Ends the thread wherever it is. */
void halite_tenant_stop(struct halite_tenant *tenant);

/* Once RAM is unregistered: as halite_template_discard(). */
void halite_tenant_discard(const struct halite_tenant *tenant, uint8_t *host, size_t bytes);

#endif
