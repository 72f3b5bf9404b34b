/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The life of a restore. One thread polls a back end (backend.h), and acts on what that returns:
 *
 *   RUNNING --> PACKED: close the image --> DONE: unregister RAM, and close the image if it is open
 *
 * PACKED may be left out, and FATAL ends the process from any state. The thread alone touches the
 * fields that are not constant; others see its shared status, and ask for things through flags.
 * This header is for restore.c alone.
 */
#ifndef HALITE_RESTORE_LIFE_H
#define HALITE_RESTORE_LIFE_H

#include "restore-daemon/client/backend.h"

/* Once the image, which is in `fd`, has a reader: chooses the back end, and opens it. */
bool halite_life_open(struct halite_restore *restore, int fd, struct halite_error *err);

/* Once RAM is empty and registered: starts the back end, and the thread. */
bool halite_life_begin(struct halite_restore *restore, struct halite_error *err);

/* Waits for the thread, if there is one. Its fields are then the caller's. */
void halite_life_join(struct halite_restore *restore);

/* Ends any state, even before the first, and lets go of RAM and the image. */
void halite_life_end(struct halite_restore *restore);

#endif
