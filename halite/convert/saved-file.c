/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Compression is undone by the programs that libvirt itself runs to make and read such files. They
 * check their formats' checksums, work on another core, and keep five decoders out of this process.
 */
#include "halite/convert/saved-file.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "halite/convert/spool.h"
#include "halite/job/progress.h"
#include "halite/read/reader.h"

#define MAGIC(text) text, sizeof(text) - 1

enum {
    COPY_BYTES = 1 << 20
};

static const struct signature {
    const char *magic;
    size_t length;
    enum halite_content content;
    const char *compressor;
    const char *refusal;
} signatures[] = {
    { MAGIC(HALITE_MAGIC), .content = HALITE_CONTENT_IMAGE },
    { MAGIC("QEVM"), .content = HALITE_CONTENT_QEMU_STREAM },
    { MAGIC("\x1f\x8b"), .compressor = "gzip" },
    { MAGIC("BZh"), .compressor = "bzip2" },
    { MAGIC("\3757zXZ"), .compressor = "xz" },
    { MAGIC("\x89LZO"), .compressor = "lzop" },
    { MAGIC("\x28\xb5\x2f\xfd"), .compressor = "zstd" },
    { MAGIC("\x11\x22\x33\x44"),
      .refusal = "this is one channel of a multifd migration, not a whole guest; save the guest "
                 "without multifd, or with mapped-ram" },
    { MAGIC("QFI\xfb"),
      .refusal = "this is a qcow2 disk; to convert a snapshot inside it, load the snapshot and "
                 "save the guest to a file" },
    { MAGIC("\177ELF"),
      .refusal = "this is an ELF file; a memory-only dump has no device state to restore" },
};

/* The first bytes of something, enough to tell what it is. */
struct head {
    uint8_t bytes[HALITE_LIBVIRT_MAGIC_BYTES];
    size_t length;
};

static const struct signature *identify(const struct head *head, struct halite_error *err)
{
    for (size_t i = 0; i < ARRAY_COUNT(signatures); i++) {
        const struct signature *signature = &signatures[i];

        if (head->length < signature->length ||
            memcmp(head->bytes, signature->magic, signature->length) != 0) {
            continue;
        }
        if (signature->refusal) {
            return halite_fail_null(err, HALITE_FOREIGN, "%s", signature->refusal);
        }
        return signature;
    }
    /* A whole magic number would have matched above. */
    if (memcmp(head->bytes, HALITE_MAGIC, MIN(head->length, HALITE_MAGIC_BYTES)) == 0) {
        halite_error_set(err, HALITE_CORRUPT,
                         "there is no saved guest in it: it is empty or cut short");
    } else {
        halite_error_set(err, HALITE_FOREIGN,
                         "not a Halite image, QEMU stream or libvirt save file");
    }
    return NULL;
}

static bool read_head(int fd, struct head *head, struct halite_error *err)
{
    struct halite_input input = halite_input_from_fd(&fd);

    return halite_input_read_up_to(&input, head->bytes, sizeof(head->bytes), &head->length, err);
}

/* Returns a temporary file with all that the pipe gives, unless its start is foreign; or -1. */
static int drain_pipe(int fd, const char *stage, struct halite_error *err)
{
    struct halite_input input = halite_input_from_fd(&fd);
    struct head head;

    if (!read_head(fd, &head, err) ||
        !(halite_libvirt_has_magic(head.bytes, head.length) || identify(&head, err))) {
        return -1;
    }
    g_autofree uint8_t *buffer = g_malloc(COPY_BYTES);
    AUTO_CLOSE int spool = halite_spool_new(err);
    uint64_t done = head.length;
    ssize_t count;

    if (spool < 0 || !halite_spool_write(spool, head.bytes, head.length, 0, err)) {
        return -1;
    }
    /* Only for speed. */
    fcntl(fd, F_SETPIPE_SZ, COPY_BYTES);
    while ((count = input.read(input.opaque, buffer, COPY_BYTES, err)) > 0) {
        /* mapped-ram has a place for every page, and a pipe or a compressor fills its holes. */
        bool is_zero = !buffer[0] && memcmp(buffer, buffer + 1, (size_t)count - 1) == 0;

        if (!is_zero && !halite_spool_write(spool, buffer, (size_t)count, done, err)) {
            return -1;
        }
        done += (uint64_t)count;
        progress_report(stage, done, 0);
    }
    return count == 0 && halite_spool_resize(spool, done, err) ? take_fd(&spool) : -1;
}

static bool seek_to_base(const struct halite_saved_file *file, struct halite_error *err)
{
    return lseek(file->fd, (off_t)file->base, SEEK_SET) >= 0 ||
           halite_fail_errno(err, errno, "cannot seek");
}

static bool decompress(struct halite_saved_file *file, struct halite_error *err)
{
    const char *argv[] = { file->compressor, "-dc", NULL };
    g_autoptr(GError) error = NULL;
    AUTO_CLOSE int from = -1;
    int status = -1;
    GPid pid;

    if (!seek_to_base(file, err)) {
        return false;
    }
    if (!g_spawn_async_with_pipes_and_fds(
            NULL, argv, NULL, G_SPAWN_SEARCH_PATH | G_SPAWN_DO_NOT_REAP_CHILD, NULL, NULL, file->fd,
            -1, -1, NULL, NULL, 0, &pid, NULL, &from, NULL, &error)) {
        return halite_fail(err, HALITE_IO, "this file needs the program %s installed: %s", argv[0],
                           error->message);
    }
    AUTO_CLOSE int spool = drain_pipe(from, "Decompressing", err);

    if (spool < 0) {
        kill(pid, SIGKILL);
    }
    while (waitpid(pid, &status, 0) < 0 && errno == EINTR) {
    }
    if (status && (spool >= 0 || WIFEXITED(status))) {
        return halite_fail(err, HALITE_CORRUPT,
                           "%s could not decompress it; the file is damaged or cut short",
                           file->compressor);
    }
    close_fd(&file->fd);
    file->fd = take_fd(&spool);
    file->base = 0;
    return file->fd >= 0;
}

static bool read_libvirt_header(struct halite_saved_file *file, struct halite_error *err)
{
    struct halite_input input = halite_input_from_fd(&file->fd);

    if (!seek_to_base(file, err) || !(file->libvirt = halite_libvirt_header_read(&input, err))) {
        return false;
    }
    file->base += halite_libvirt_payload_offset(file->libvirt);
    return true;
}

/* Takes off libvirt's header and compression, at most once each, in either order. */
static bool unwrap(struct halite_saved_file *file, struct halite_error *err)
{
    for (;;) {
        const struct signature *signature;
        struct head head;

        if (!seek_to_base(file, err) || !read_head(file->fd, &head, err)) {
            return false;
        }
        if (!file->libvirt && halite_libvirt_has_magic(head.bytes, head.length)) {
            if (!read_libvirt_header(file, err)) {
                return false;
            }
            continue;
        }
        if (!(signature = identify(&head, err))) {
            return file->libvirt && halite_fail_prefix(err, "after libvirt's header");
        }
        if (!signature->compressor) {
            file->content = signature->content;
            return true;
        }
        if (file->compressor) {
            return halite_fail(err, HALITE_UNSUPPORTED,
                               "it is compressed twice; first decompress it with %s",
                               file->compressor);
        }
        file->compressor = signature->compressor;
        if (!decompress(file, err)) {
            return false;
        }
    }
}

static bool make_seekable(struct halite_saved_file *file, int fd, struct halite_error *err)
{
    struct stat status;

    if (fstat(fd, &status) < 0) {
        return halite_fail_errno(err, errno, "cannot read");
    }
    if (!S_ISREG(status.st_mode)) {
        file->fd = drain_pipe(fd, "Reading", err);
        return file->fd >= 0;
    }
    off_t position = lseek(fd, 0, SEEK_CUR);

    if (position < 0 || (file->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0) {
        return halite_fail_errno(err, errno, "cannot read");
    }
    file->base = (uint64_t)position;
    return true;
}

struct halite_saved_file *halite_saved_file_open(int fd, struct halite_error *err)
{
    AUTO(halite_saved_file) *file = g_new0(struct halite_saved_file, 1);

    file->fd = -1;
    return make_seekable(file, fd, err) && unwrap(file, err) ? TAKE(file) : NULL;
}

void halite_saved_file_free(struct halite_saved_file *file)
{
    if (file) {
        halite_libvirt_header_free(file->libvirt);
        close_fd(&file->fd);
        free(file);
    }
}
