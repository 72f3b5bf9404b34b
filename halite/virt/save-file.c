/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/save-file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>

#include "halite/base/output.h"
#include "halite/catalogue/image-file.h"
#include "halite/job/interrupt.h"

#define LIBVIRT_WITH_SPARSE VERSION(11, 2)

static struct halite_libvirt_header *read_header(const char *path, bool must_be_finished,
                                                 struct halite_error *err)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    struct halite_input input = halite_input_from_fd(&fd);
    uint8_t magic[HALITE_LIBVIRT_MAGIC_BYTES];
    struct stat status;

    if (fd < 0) {
        input_fail_to_open(path, err);
        return NULL;
    }
    if (fstat(fd, &status) < 0 || !S_ISREG(status.st_mode) ||
        !halite_read_at(fd, magic, sizeof(magic), 0, err) ||
        !halite_libvirt_has_magic(magic, sizeof(magic))) {
        return halite_fail_null(
            err, HALITE_FOREIGN,
            "%s is not a libvirt save file; name one from 'virsh save', 'halite save' "
            "or 'halite checkpoint'",
            path);
    }
    struct halite_libvirt_header *header =
        (must_be_finished ? halite_libvirt_header_read : halite_libvirt_header_read_any)(&input,
                                                                                         err);

    if (!header) {
        halite_error_prefix(err, "%s", path);
    }
    return header;
}

static bool parse(struct save_file *file, struct halite_error *err)
{
    if (!(file->doc = xml_parse(file->header->xml, err)) ||
        !(file->cookie = xml_parse(file->header->cookie ?: "<cookie/>", err))) {
        return false;
    }
    file->name = xml_text(file->doc, "/domain/name");
    file->uuid = xml_text(file->doc, "/domain/uuid");
    return (file->name && file->uuid && g_uuid_string_is_valid(file->uuid)) ||
           halite_fail(err, HALITE_CORRUPT, "its XML names no domain");
}

static struct save_file *open_file(const char *path, bool must_be_finished,
                                   struct halite_error *err)
{
    AUTO(save_file) *file = g_new0(struct save_file, 1);

    if (!(file->header = read_header(path, must_be_finished, err))) {
        return NULL;
    }
    if (!parse(file, err)) {
        return halite_fail_prefix_null(err, "%s is damaged", path);
    }
    if (!(file->path = realpath(path, NULL))) {
        return halite_fail_null(err, HALITE_INVALID, "libvirt cannot open %s; name the file itself",
                                path);
    }
    return TAKE(file);
}

struct save_file *save_file_open(const char *path, struct halite_error *err)
{
    return open_file(path, true, err);
}

struct save_file *save_file_open_any(const char *path, struct halite_error *err)
{
    return open_file(path, false, err);
}

void save_file_free(struct save_file *file)
{
    if (file) {
        free(file->path);
        halite_libvirt_header_free(file->header);
        xmlFreeDoc(file->doc);
        xmlFreeDoc(file->cookie);
        g_free(file->name);
        g_free(file->uuid);
        g_free(file);
    }
}

bool file_append(int to, const char *path, int from, off_t offset, struct halite_error *err)
{
    ssize_t count;

    while ((count = sendfile(to, from, &offset, 64 * MIB)) > 0 && interrupt_check(err)) {
    }
    return count == 0 || (count < 0 && halite_fail_errno(err, errno, "cannot write %s", path));
}

bool save_file_copy(const struct save_file *file, const char *path, struct halite_error *err)
{
    AUTO_CLOSE int from = open(file->path, O_RDONLY | O_CLOEXEC);
    off_t offset = (off_t)halite_libvirt_payload_offset(file->header);
    struct halite_libvirt_header header = *file->header;
    g_autofree char *xml = xml_format(file->doc);

    if (from < 0) {
        return halite_fail_errno(err, errno, "cannot open %s", file->path);
    }
    AUTO(halite_output) *output = halite_output_open(path, err);

    header.xml = xml;
    return output && halite_libvirt_header_write(halite_output_fd(output), &header, err) &&
           file_append(halite_output_fd(output), path, from, offset, err) &&
           halite_output_commit(output, err);
}

enum halite_libvirt_format save_file_best_format(virConnect *connection)
{
    return virt_version(connection) >= LIBVIRT_WITH_SPARSE ? HALITE_LIBVIRT_SPARSE
                                                           : HALITE_LIBVIRT_RAW;
}
