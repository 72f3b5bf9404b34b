/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Waits for libvirt's events. A watch works as a condition variable does: make it, look at the
 * state that matters, and wait if that is not yet as wanted. Any thread may have watches of its
 * own.
 */
#ifndef HALITE_VIRT_EVENTS_H
#define HALITE_VIRT_EVENTS_H

#include <libvirt/libvirt.h>

#include "halite/base/glib.h"

enum virt_event {
    VIRT_LIFECYCLE = 1 << 0, /* Started, paused, stopped, defined, undefined and so on. */
    VIRT_BLOCK_JOB = 1 << 1,
    VIRT_DEVICE_REMOVED = 1 << 2,
    VIRT_AGENT = 1 << 3,  /* The guest agent has connected or gone. */
    VIRT_HALITE = 1 << 4, /* HALITE_SAVE and HALITE_RESTORE, from QEMU. */
};

/* Before the first connection: starts the thread that takes events. */
void virt_events_start(void);

/*
 * A NULL domain is all of them. It cannot fail, since a wait ends without an event too. That is all
 * a second watch gets for the same event, domain and connection: libvirt refuses its callback.
 */
struct virt_watch *virt_watch_new(virConnect *connection, virDomain *domain, unsigned events);
void virt_watch_free(struct virt_watch *watch);
DEFINE_AUTO(virt_watch)

/*
 * Returns after an event, or after a second, since none comes from a libvirt that has gone. Fails
 * if the job is interrupted; unless `err` is NULL, as it is while a job undoes its work.
 */
bool virt_watch_wait(struct virt_watch *watch, struct halite_error *err);

#endif
