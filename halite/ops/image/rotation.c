/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/image/rotation.h"

#include "halite/catalogue/catalogue.h"
#include "halite/text/json-file.h"

#define VERIFIED "verified"

enum {
    ROTATION_VERSION = 1
};

static char *path_of(const char *root, const char *url, const char *selection)
{
    g_autofree char *text = g_strconcat(url, "\n", selection, NULL);
    g_autofree char *hash = g_compute_checksum_for_string(G_CHECKSUM_SHA256, text, -1);

    return g_strconcat(root, "/" VERIFIED "/", hash, ".json", NULL);
}

unsigned rotation_read(const char *url, const char *selection)
{
    g_autofree char *root = halite_catalogue_own_root();
    g_autofree char *path = path_of(root, url, selection);
    g_autoptr(json_object) record = json_file_read(path, ROTATION_VERSION, IGNORE_ERROR);

    return json_count(record, "next_slot");
}

bool rotation_write(const char *url, const char *selection, unsigned slot, struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_own_root();
    g_autofree char *path = path_of(root, url, selection);
    g_autoptr(json_object) record = json_pair("version", json_object_new_int(ROTATION_VERSION));

    json_add_text(record, "url", url);
    json_add_number(record, "next_slot", slot);
    return (halite_root_make_directory(root, VERIFIED, err) &&
            json_file_write(path, record, err)) ||
           halite_fail_prefix(err, "the next run would read the same share again");
}
