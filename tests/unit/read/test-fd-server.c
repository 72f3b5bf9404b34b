/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What a fd server makes of a copy in memory, which is all that a pipe leaves QEMU to show. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

#include "halite/read/ancestors.h"
#include "halite/read/fd-server.h"
#include "halite/read/verify.h"
#include "tests/unit/fixture.h"

static int open_golden(const char *name)
{
    AUTO_CLOSE int directory = open(GOLDEN_DIR "/v1-incremental", O_PATH | O_CLOEXEC);

    return openat(directory, name, O_RDONLY | O_CLOEXEC);
}

static int copy_of(int fd)
{
    int copy = memfd_create("copy", MFD_CLOEXEC);

    cr_assert_gt(sendfile(copy, fd, &(off_t){ 0 }, GIB), 0);
    return copy;
}

static void flip(int fd, off_t offset)
{
    uint8_t byte;

    cr_assert_eq(pread(fd, &byte, 1, offset), 1);
    byte ^= 1;
    cr_assert_eq(pwrite(fd, &byte, 1, offset), 1);
}

Test(fd_server, gives_ancestors_for_a_whole_and_exact_copy_only)
{
    AUTO_CLOSE int fd = open_golden("child.halite");
    HALITE_AUTO_FDS fds = { { open_golden("parent.halite"), open_golden("remnant.halite") }, 2 };
    HALITE_AUTO_SOURCES ancestors = { 0 };
    AUTO(halite_reader) *reader = halite_reader_open_file(fd, 0, &err);
    AUTO(halite_reader) *asker = halite_reader_open_file(fd, 0, &err);

    cr_assert_ok(reader && asker && halite_sources_from_fds(&ancestors, &fds, 0, 0, &err) &&
                 halite_ancestors_attach(reader, ancestors.items, ancestors.count, &err));
    AUTO(halite_fd_server) *fd_server = halite_fd_server_start(fd, reader, &err);
    AUTO_CLOSE int copy = copy_of(fd), cut = copy_of(fd);
    off_t last = lseek(copy, 0, SEEK_END) - 1;

    cr_assert_ok(fd_server && ftruncate(cut, last) == 0);
    cr_assert_not(halite_fd_server_get_ancestors(cut, asker, &err));
    flip(copy, last);
    cr_assert_not(halite_fd_server_get_ancestors(copy, asker, &err));
    flip(copy, last);
    cr_assert_ok(halite_fd_server_get_ancestors(copy, asker, &err) &&
                 halite_verify(asker, NULL, &err));
}

Test(fd_server, gives_nothing_for_a_copy_of_a_ticket)
{
    AUTO_CLOSE int fd = new_file();
    struct halite_ticket ticket = { 0 };
    uint8_t raw[HALITE_TICKET_BYTES];

    store_le32(ticket.id, (uint32_t)getpid());
    halite_ticket_encode(&ticket, raw);
    cr_assert_ok(halite_write_all(fd, raw, sizeof(raw), &err));
    /* The ticket stands for the image too, so that the copy is one of both. */
    AUTO(halite_fd_server) *fd_server = halite_fd_server_start_for_ticket(fd, &ticket, fd, &err);
    AUTO_CLOSE int copy = copy_of(fd);
    AUTO_CLOSE int image_fd = halite_fd_server_get_image(fd, &ticket, &err);

    cr_assert_ok(fd_server && image_fd >= 0);
    cr_assert_lt(halite_fd_server_get_image(copy, &ticket, &err), 0);
}
