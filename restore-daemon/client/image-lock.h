/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Keeps writers off the image while the guest depends on it. `virsh restore F; virsh save dom F`
 * truncates F before QEMU hears of it.
 *
 * A lease shows that there is no writer yet, but holds a later one only for a while, and no rate
 * of reading can be counted on to last. So it takes a guard to make a lazy restore safe.
 */
#ifndef HALITE_IMAGE_LOCK_H
#define HALITE_IMAGE_LOCK_H

#include "restore-daemon/client/client.h"

/* Others only read the first three. */
struct halite_image_lock {
    int fd; /* Of the image. */
    bool leased, guarded;

    int guard_fd;
    uint64_t renew_us; /* When to ask again for a guard that has died; 0 if none has. */
    int lease_errno;
    struct halite_error guard_error;
};

/* Takes what the client has, if there is one, and tries for the rest itself. `fd` is borrowed. */
struct halite_image_lock *halite_image_lock_new(int fd, struct halite_client *client,
                                                struct halite_error *err);
void halite_image_lock_free(struct halite_image_lock *lock);

/* These say why not, and the remedy. Whether a writer, if one came now, would have to wait; */
bool halite_image_lock_is_firm(const struct halite_image_lock *lock, struct halite_error *why);
/* and if so, whether it would wait for as long as the restore takes. */
bool halite_image_lock_is_lasting(const struct halite_image_lock *lock, struct halite_error *why);

/*
 * Returns whether the image is in danger: a writer waits, or the guard has died and no other is to
 * be had yet. Asking `daemon` for one can take its timeout.
 */
bool halite_image_lock_check(struct halite_image_lock *lock, const struct halite_daemon *daemon);

#endif
