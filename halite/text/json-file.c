/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/text/json-file.h"

#include <errno.h>
#include <fcntl.h>

#include "halite/base/output.h"

json_object *json_file_read(const char *path, unsigned version, struct halite_error *err)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);

    if (fd < 0) {
        return halite_fail_errno_null(err, errno, "cannot read %s", path);
    }
    g_autoptr(json_object) record = json_object_from_fd(fd);

    if (!json_count(record, "version")) {
        return halite_fail_null(err, HALITE_CORRUPT, "%s is damaged", path);
    }
    if (json_count(record, "version") > version) {
        return halite_fail_null(err, HALITE_UNSUPPORTED, "%s was written by a newer Halite", path);
    }
    return g_steal_pointer(&record);
}

bool json_file_write(const char *path, json_object *record, struct halite_error *err)
{
    g_autofree char *text = json_format_file(record);

    return halite_output_store(path, text, strlen(text), err);
}
