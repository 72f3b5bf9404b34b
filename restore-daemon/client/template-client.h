/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A clone's use of a template (host/template.h), which halited fills. Until the restore is done,
 * a thread takes its faults: it maps the pages that the template has, and asks for the others.
 * If halited fails, an engine in this process supplies those, as private pages.
 */
#ifndef HALITE_TEMPLATE_CLIENT_H
#define HALITE_TEMPLATE_CLIENT_H

#include "halite/host/template.h"
#include "restore-daemon/client/client.h"
#include "restore-daemon/engine/engine.h"

/*
 * Asks halited for the template of the reader's image, and waits for it. `fd` is of that image, and
 * has no lease, since the template keeps it.
 */
struct halite_template_client;
struct halite_template_client *halite_template_client_join(
    const struct halite_daemon *daemon, int fd, const struct halite_reader *reader,
    const struct halite_engine_options *options, bool io_uring, struct halite_error *err);
/* RAM that is mapped stays so, and keeps the template's memory. */
void halite_template_client_free(struct halite_template_client *client);

const struct halite_template *
halite_template_client_template(const struct halite_template_client *client);
uint32_t halite_template_client_server_pid(const struct halite_template_client *client);
bool halite_template_client_is_of(const struct halite_template_client *client,
                                  const struct halite_reader *reader);

/*
 * For a caller that maps the template itself, and starts no thread: waits until it is whole.
 * A duplicate of `uffd` serves for discards.
 */
bool halite_template_client_await(struct halite_template_client *client, int uffd,
                                  struct halite_error *err);

/*
 * Maps the template over the anonymous RAM blocks that suit it, empties the others, registers all
 * and starts the thread. What `ram` points to is borrowed until that stops.
 */
bool halite_template_client_start(struct halite_template_client *client,
                                  const struct halite_mapping *mappings, struct halite_uffd_ram ram,
                                  struct halite_error *err);

/* Whether the traced pages are still to be mapped. KVM copies each that it has to wait for. */
bool halite_template_client_is_warming(const struct halite_template_client *client);

/*
 * Call it every few milliseconds. The status is RUNNING, or DONE once the template is whole. Fails
 * if the template's process has died or been silent for too long.
 */
bool halite_template_client_poll(struct halite_template_client *client, bool hurry,
                                 struct halite_engine_status *status, struct halite_error *err);

/* Gives up on that process. Gives the installer and the fd of the engine that takes over. */
int halite_template_client_take_over(struct halite_template_client *client,
                                     struct halite_installer *installer);

/* Fails if the thread has met a fault that it cannot answer. */
bool halite_template_client_check(const struct halite_template_client *client,
                                  struct halite_error *err);

/* Once either has said DONE: waits until RAM needs no more than the kernel, and ends the thread. */
bool halite_template_client_finish(struct halite_template_client *client, struct halite_error *err);
/* Ends the thread wherever it is. */
void halite_template_client_stop(struct halite_template_client *client);

/* Once RAM is unregistered: as halite_template_discard(). */
void halite_template_client_discard(const struct halite_template_client *client, uint8_t *host,
                                    size_t bytes);

#endif
