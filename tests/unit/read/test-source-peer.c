/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A source that another process serves; here, another thread. */
#include <semaphore.h>
#include <sys/socket.h>

#include "halite/read/source-peer.h"
#include "tests/unit/fixture.h"

enum {
    SLOW_OFFSET = 7,
    READ_BYTES = 300000
};

static sem_t is_reached, may_go_on;
static int ends[2];

static ssize_t read_offset(struct halite_source *source, void *buffer, size_t length,
                           uint64_t offset, struct halite_error *error)
{
    (void)source, (void)error;
    if (offset == SLOW_OFFSET) {
        sem_post(&is_reached);
        sem_wait(&may_go_on);
    }
    memset(buffer, (int)offset, length);
    return (ssize_t)length;
}

static void *serve(void *opaque)
{
    struct halite_source source = { .read = read_offset, .bytes = MIB };
    struct halite_error error;

    return halite_source_serve(&source, ends[1], &error) ? opaque : NULL;
}

static bool reads_right(struct halite_source *peer, uint8_t offset)
{
    AUTO_FREE uint8_t *bytes = malloc(READ_BYTES);
    struct halite_error error;

    return halite_source_read(peer, bytes, READ_BYTES, offset, &error) && bytes[0] == offset &&
           memcmp(bytes, bytes + 1, READ_BYTES - 1) == 0;
}

static void *read_slowly(void *peer)
{
    return reads_right(peer, SLOW_OFFSET) ? peer : NULL;
}

static void overtake(bool then_hangs_up)
{
    pthread_t server, slow;
    void *result;

    sem_init(&is_reached, 0, 0);
    sem_init(&may_go_on, 0, 0);
    cr_assert_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    AUTO(halite_source) *peer = halite_source_from_peer(ends[0], MIB, 0, &err);

    cr_assert_ok(halite_thread_start(&server, "server", serve, peer, &err) &&
                 halite_thread_start(&slow, "slow", read_slowly, peer, &err));
    sem_wait(&is_reached);
    cr_assert(reads_right(peer, 1) && reads_right(peer, 2));
    if (then_hangs_up) {
        shutdown(ends[1], SHUT_RDWR);
    }
    sem_post(&may_go_on);
    pthread_join(slow, &result);
    cr_assert_eq(!result, then_hangs_up);
    halite_source_release_peer(peer);
    pthread_join(server, &result);
    cr_assert_eq(!result, then_hangs_up);
    close(ends[1]);
}

Test(source_peer, a_read_does_not_wait_for_an_earlier_one)
{
    overtake(false);
}

Test(source_peer, a_read_fails_when_the_peer_goes)
{
    overtake(true);
}
