/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Has libvirt start a clone, and takes one away again. For any thread. */
#ifndef HALITE_OPS_CLONE_START_H
#define HALITE_OPS_CLONE_START_H

#include "halite/ops/clone/identity.h"
#include "restore-daemon/client/template-client.h"

/*
 * Has halited load the traced pages, which the first clone waits for, while libvirt is still
 * starting that. Free the result once the clones have started. It may be NULL, which is no failure.
 */
struct halite_template_client *start_preloading(const struct clone_template *t,
                                                const struct clone_options *options);

/*
 * The caller has the clone's lock. The files are in the clone list from before they are made, and
 * stay there. After a failure too, call start_undo(). A template without memory is only defined.
 */
virDomain *start_clone(virConnect *connection, const struct clone_template *t,
                       const struct identity *identity, const struct clone_options *options,
                       struct halite_error *err);

/* Removes the domain and its files. If libvirt will not let go of it, the files stay. */
bool start_undo(virConnect *connection, const struct identity *identity, struct halite_error *err);

#endif
