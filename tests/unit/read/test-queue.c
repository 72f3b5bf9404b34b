/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Queues that are freed in mid-read. */
#include <poll.h>
#include <string.h>

#include "halite/read/queue.h"
#include "tests/unit/fixture.h"

static struct halite_queue *start_reading(int fd)
{
    AUTO(halite_source) *source = halite_source_from_file(fd, 0, 0, &err);
    struct halite_queue *queue = halite_queue_new(source, true, &err);

    cr_assert_ok(queue && halite_queue_submit(queue, 1, 3, true));
    return queue;
}

Test(queue, one_that_is_left_to_drain_does_not_disturb_the_next)
{
    AUTO_CLOSE int fd = new_file();

    cr_assert_eq(write(fd, "salt", 4), 4);
    for (int i = 0; i < 20; i++) {
        halite_queue_free(start_reading(fd));
        /* Not an event, which would order the two for ThreadSanitizer. */
        usleep(2000);
        struct halite_queue *next = start_reading(fd);
        AUTO_FREE struct halite_read *read = NULL;

        while (!(read = halite_queue_reap(next))) {
            poll(&(struct pollfd){ halite_queue_ready_fd(next), POLLIN, 0 }, 1, -1);
        }
        cr_assert(read->done == 3 && memcmp(read->bytes, "alt", 3) == 0);
        halite_queue_free(next);
    }
}
