/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A header that is accepted is written back to the same effect. */
#include <string.h>

#include "halite/convert/libvirt-file.h"
#include "tests/fuzz/fuzz.h"

static struct halite_libvirt_header *read_header(int fd)
{
    struct halite_input input = halite_input_from_fd(&fd);
    struct halite_error err;

    require(lseek(fd, 0, SEEK_SET) == 0);
    struct halite_libvirt_header *header = halite_libvirt_header_read(&input, &err);

    require(!header || (uint64_t)lseek(fd, 0, SEEK_CUR) == halite_libvirt_payload_offset(header));
    return header;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    AUTO_CLOSE int in = memory_file(data, size);
    AUTO(halite_libvirt_header) *first = read_header(in);
    struct halite_error err;

    if (!first) {
        return 0;
    }
    AUTO_CLOSE int out = memory_file(NULL, 0);

    require(halite_libvirt_format_name(first->format));
    require(halite_libvirt_header_write(out, first, &err));
    AUTO(halite_libvirt_header) *second = read_header(out);

    require(second && second->data_bytes == first->data_bytes && !strcmp(first->xml, second->xml));
    require(first->cookie ? second->cookie && !strcmp(first->cookie, second->cookie)
                          : !second->cookie);
    return 0;
}
