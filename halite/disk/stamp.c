/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/disk/stamp.h"

#include <errno.h>
#include <string.h>

#include "halite/disk/layer-file.h"
#include "halite/host/stamp.h"

#define DEVICE HALITE_STAMP_DEVICE
#define AND "+"

static char *stamp_of_file(const char *path)
{
    struct halite_stamp stamp;

    return halite_stamp_take(path, &stamp) ? g_strdup(stamp.text) : NULL;
}

char *stamp_of(const char *path)
{
    g_autofree char *data_file = halite_layer_data_file(path, NULL);
    g_autofree char *of_data = data_file ? stamp_of_file(data_file) : NULL;
    g_autofree char *own = stamp_of_file(path);

    /* Without a data file that can be reached, the list ends early. */
    return own ? g_strjoin(AND, own, of_data, NULL) : NULL;
}

bool stamp_shows_writes(const char *stamp)
{
    return halite_stamp_is_telling(stamp) && !strstr(stamp, ":" AND);
}

/* Whether two stamps of devices count from the same moment. */
static bool are_comparable(const char *then, const char *now)
{
    return stamp_shows_writes(now) &&
           strncmp(then, now, (size_t)(strrchr(now, ':') + 1 - now)) == 0;
}

static bool check_file(const char *path, const char *stamp, enum stamp_match match,
                       struct halite_error *err)
{
    g_autofree char *now = stamp_of_file(path);

    if (!now) {
        halite_error_set_errno(err, errno, "cannot reach the checkpoint's disk %s", path);
        return halite_fail_advise(err, err->os_errno == EACCES
                                           ? "use sudo"
                                           : "put it back, or give its new place with "
                                             "'virsh save-image-edit' and use --trust-disks");
    }
    bool are_devices = stamp && g_str_has_prefix(stamp, DEVICE) && g_str_has_prefix(now, DEVICE);

    if (match == STAMP_IGNORED ||
        (match == STAMP_LENIENT && stamp && halite_stamp_is_rounded(stamp, now)) ||
        (are_devices && g_str_equal(stamp, DEVICE))) {
        return true;
    }
    if (are_devices && !are_comparable(stamp, now)) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "cannot tell whether the block device %s has been written since the "
                           "checkpoint, as after a reboot of the host; if nothing has written to "
                           "it, 'virsh blockcommit' included, use --trust-disks",
                           path);
    }
    return g_strcmp0(stamp, now) == 0 ||
           halite_fail(err, HALITE_CORRUPT,
                       "%s has been written since the checkpoint, and no longer matches its "
                       "memory%s",
                       path, are_devices ? "" : "; if it was only copied, use --trust-disks");
}

bool stamp_check(const struct halite_layer *layer, enum stamp_match match, struct halite_error *err)
{
    g_autofree char *own = g_strdup(layer->stamp);
    char *of_data = own ? strstr(own, AND) : NULL;

    if (of_data) {
        *of_data++ = '\0';
    }
    g_autofree char *data_file = halite_layer_data_file(layer->path, layer->format);

    return check_file(layer->path, own, match, err) &&
           (!data_file ||
            check_file(data_file, of_data,
                       !of_data && match == STAMP_LENIENT ? STAMP_IGNORED : match, err));
}
