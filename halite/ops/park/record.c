/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/park/record.h"

#include <errno.h>

#include "halite/catalogue/catalogue.h"
#include "halite/job/service-socket.h"
#include "halite/text/json-file.h"

enum {
    RECORD_VERSION = 1
};

char *park_directory(const char *root)
{
    return g_build_filename(root, "parking", NULL);
}

static char *path_in(char *(*directory_of)(const char *root), const char *uuid, const char *suffix)
{
    g_autofree char *root = halite_catalogue_root(false), *directory = directory_of(root);

    return g_strconcat(directory, "/", uuid, suffix, NULL);
}

char *park_item_path(const char *uuid)
{
    return path_in(park_directory, uuid, PARK_ITEM_SUFFIX);
}

struct halite_address park_socket_address(const char *uuid)
{
    g_autofree char *path = path_in(service_directory, uuid, ".park");
    struct halite_address address = { { .sun_family = AF_UNIX }, sizeof(address.un) };

    g_strlcpy(address.un.sun_path, path, sizeof(address.un.sun_path));
    return address;
}

json_object *park_record_open(const char *uuid, struct halite_error *err)
{
    g_autofree char *path = path_in(park_directory, uuid, ".json");
    json_object *record = json_file_read(path, RECORD_VERSION, err);

    if (!record && err->os_errno == ENOENT) {
        return json_pair("version", json_object_new_int(RECORD_VERSION));
    }
    if (!record) {
        halite_error_advise(err, "start the domain with 'virsh start', and remove that file");
    }
    return record;
}

bool park_record_write(const char *uuid, json_object *record, struct halite_error *err)
{
    g_autofree char *path = path_in(park_directory, uuid, ".json");

    return json_file_write(path, record, err);
}

void park_record_remove(const char *uuid)
{
    g_autofree char *path = path_in(park_directory, uuid, ".json");

    unlink(path);
}

bool park_record_is_parked(json_object *record)
{
    return json_is(record, "state", "saving") || json_is(record, "state", "parked");
}
