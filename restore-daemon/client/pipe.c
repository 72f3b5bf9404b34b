/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/client/pipe.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>

#include "halite/base/util.h"
#include "halite/format/libvirt-header.h"
#include "halite/host/iohelper.h"
#include "halite/read/verify.h"

static int ask_daemon(int socket, int pipe_fd, uint32_t timeout_ms, struct halite_error *err)
{
    struct halite_message message = { .type = HALITE_MESSAGE_PIPE,
                                      .hello = { HALITE_PROTOCOL_VERSION } };
    HALITE_AUTO_FDS fds = { 0 };

    if (!halite_client_request(socket, &message, &(struct halite_fds){ { pipe_fd }, 1 },
                               HALITE_MESSAGE_FILE, &fds, timeout_ms, err)) {
        halite_error_prefix(err, "halited could not get it from libvirt");
    } else if (fds.count != 1) {
        halite_error_set(err, HALITE_UNSUPPORTED,
                         "QEMU was denied the file that halited passed; see the audit log of "
                         "AppArmor or SELinux");
    } else {
        return take_fd(&fds.fds[0]);
    }
    return -1;
}

/* A QEMU that is root, or the user of a session, may need no halited; but AppArmor would log it. */
static int get_helpers_file(int pipe_fd, const struct halite_daemon *daemon,
                            struct halite_error *err)
{
    AUTO_CLOSE int socket = daemon->socket_path ? halite_client_dial(daemon, err) : -1;

    if (socket >= 0) {
        return ask_daemon(socket, pipe_fd, daemon->timeout_ms, err);
    }
    int fd = halite_iohelper_get_file(pipe_fd, err);

    if (fd < 0 && err->code != HALITE_FOREIGN) {
        halite_error_advise(err, "run halited");
    }
    return fd;
}

/* Leaves the helper's position alone. */
static bool locate_image(const struct halite_pipe *pipe, int fd, off_t *base,
                         struct halite_error *err)
{
    uint8_t header[HALITE_LIBVIRT_FIXED_BYTES], preamble[HALITE_PREAMBLE_BYTES];

    if (fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) & ~O_DIRECT) < 0) {
        return halite_fail_errno(err, errno, "cannot turn direct I/O off");
    }
    if (!halite_read_at(fd, header, sizeof(header), 0, err)) {
        return false;
    }
    *base = (off_t)halite_libvirt_image_offset(header);
    return halite_read_at(fd, preamble, sizeof(preamble), (uint64_t)*base, err) &&
           (memcmp(preamble, pipe->preamble, sizeof(preamble)) == 0 ||
            halite_fail(err, HALITE_FOREIGN, "the file behind the pipe holds another image"));
}

static bool take_over(const struct halite_pipe *pipe, int fd, off_t base, struct halite_error *err)
{
    return halite_iohelper_finish(pipe->fd, fd, err) &&
           (lseek(fd, base, SEEK_SET) == base ||
            halite_fail_errno(err, errno, "cannot seek in the image"));
}

/* All that then marks the pipe as libvirt's is that QEMU inherited it, and was not sent it. */
static bool helper_has_finished(int pipe_fd)
{
    struct pollfd event = { pipe_fd, 0, 0 };

    return !(fcntl(pipe_fd, F_GETFD) & FD_CLOEXEC) && poll(&event, 1, 0) > 0 &&
           event.revents & POLLHUP;
}

static bool copy_all(const struct halite_input *input, int fd, struct halite_error *err)
{
    uint8_t buffer[64 * KIB];

    for (size_t length = sizeof(buffer); length == sizeof(buffer);) {
        if (!halite_input_read_up_to(input, buffer, sizeof(buffer), &length, err) ||
            !halite_write_all(fd, buffer, length, err)) {
            return false;
        }
    }
    return lseek(fd, 0, SEEK_SET) == 0 || halite_fail_errno(err, errno, "cannot seek in the image");
}

/* Damage is better found before the guest runs, and a small image costs nothing to check. */
static bool verify(int fd, struct halite_error *err)
{
    AUTO(halite_reader) *reader = halite_reader_open_file(fd, 0, err);

    return reader && halite_verify(reader, NULL, err);
}

static int copy_to_memory(const struct halite_pipe *pipe, bool verifies, struct halite_error *err)
{
    AUTO_CLOSE int fd = memfd_create("halite-image", MFD_CLOEXEC);

    if (fd < 0) {
        return halite_fail_errno_fd(err, errno, "cannot make room for the image");
    }
    return copy_all(&pipe->input, fd, err) && (!verifies || verify(fd, err)) ? take_fd(&fd) : -1;
}

int halite_pipe_to_file(const struct halite_pipe *pipe, const struct halite_daemon *daemon,
                        bool is_for_lazy, bool *is_unread, struct halite_error *err)
{
    struct halite_preamble preamble;
    off_t base;

    *is_unread = true;
    if (!halite_preamble_decode(pipe->preamble, sizeof(pipe->preamble), &preamble, err)) {
        return -1;
    }
    bool is_incremental = preamble.required_features == HALITE_FEATURE_ANCESTORS;

    if (!is_for_lazy && !is_incremental) {
        return halite_fail_fd(err, HALITE_CANCELLED, "no file is needed for an eager restore");
    }
    AUTO_CLOSE int fd =
        helper_has_finished(pipe->fd) ? -1 : get_helpers_file(pipe->fd, daemon, err);

    if (fd >= 0 && locate_image(pipe, fd, &base, err)) {
        *is_unread = false;
        return take_over(pipe, fd, base, err) ? take_fd(&fd) : -1;
    }
    if (!is_incremental && !helper_has_finished(pipe->fd)) {
        return -1;
    }
    *is_unread = false;
    return copy_to_memory(pipe, !is_incremental && !preamble.is_index_only, err);
}
