/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/catalogue/overlays.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <sys/stat.h>

#include "halite/base/io.h"
#include "halite/base/output.h"

#define OVERLAYS "overlays"

/* Within this time, an overlay that is on record may be yet to be made. */
#define GRACE_S 600

enum {
    PATH,
    BACKING,
    MOUNT_POINT,
    TEMPLATE,
    HOST,
    FIELDS
};

static char *entry_of(const char *root, const char *path)
{
    g_autofree char *hash = g_compute_checksum_for_string(G_CHECKSUM_SHA256, path, -1);

    return g_build_filename(root, OVERLAYS, hash, NULL);
}

static bool is_mount_point(const char *path)
{
    struct statx status;

    return statx(AT_FDCWD, path, 0, 0, &status) == 0 &&
           status.stx_attributes & STATX_ATTR_MOUNT_ROOT;
}

static char *mount_point_of(const char *path)
{
    g_autofree char *directory = g_path_get_dirname(path);
    char *point = realpath(directory, NULL);

    while (point && strlen(point) > 1 && !is_mount_point(point)) {
        dirname(point);
    }
    return point;
}

bool halite_overlay_record(const char *root, const char *path, const char *backing,
                           const char *template, struct halite_error *err)
{
    g_autofree char *entry = entry_of(root, path);
    AUTO_FREE char *point = mount_point_of(path);
    g_autofree char *host = halite_host_hash(OVERLAYS);
    const char *fields[FIELDS] = { path, backing, point ?: "/", template, host };
    AUTO(halite_output) *output =
        halite_root_make_directory(root, OVERLAYS, err) ? halite_output_open(entry, err) : NULL;
    bool is_written = output;

    for (size_t i = 0; is_written && i < FIELDS && fields[i]; i++) {
        is_written =
            halite_write_all(halite_output_fd(output), fields[i], strlen(fields[i]) + 1, err);
    }
    return is_written && halite_output_commit(output, err);
}

bool halite_overlay_is_recorded(const char *root, const char *path)
{
    g_autofree char *entry = entry_of(root, path);

    return access(entry, F_OK) == 0;
}

void halite_overlay_forget(const char *root, const char *path)
{
    g_autofree char *entry = entry_of(root, path);

    unlink(entry);
}

bool halite_file_is_gone(const char *path)
{
    g_autofree char *directory = g_path_get_dirname(path);

    return access(path, F_OK) < 0 && errno == ENOENT && access(directory, F_OK) == 0;
}

static void overlay_free(void *opaque)
{
    struct halite_overlay *overlay = opaque;

    g_free(overlay->path);
    g_free(overlay->backing);
    g_free(overlay->template);
    g_free(overlay);
}

static bool add_entry(GPtrArray *overlays, const char *entry, const char *host, GError **error)
{
    g_autofree char *text = NULL;
    const char *fields[FIELDS];
    struct stat status;
    size_t length;

    if (!g_file_get_contents(entry, &text, &length, error)) {
        return false;
    }
    for (size_t i = 0, at = 0; i < FIELDS; at += strlen(fields[i++]) + 1) {
        fields[i] = text + MIN(at, length);
    }
    bool is_missing = access(fields[PATH], F_OK) < 0 && errno == ENOENT;
    bool is_unseen =
        is_missing && ((strlen(fields[MOUNT_POINT]) > 1 && !is_mount_point(fields[MOUNT_POINT])) ||
                       (*fields[HOST] && !g_str_equal(fields[HOST], host)));

    if (!is_missing || is_unseen) {
        struct halite_overlay overlay = { g_strdup(fields[PATH]),
                                          is_unseen ? g_strdup(fields[BACKING]) : NULL,
                                          g_strdup(fields[TEMPLATE]) };

        g_ptr_array_add(overlays, g_memdup2(&overlay, sizeof(overlay)));
    } else if (stat(entry, &status) == 0 && status.st_mtime + GRACE_S < time(NULL)) {
        unlink(entry);
    }
    return true;
}

GPtrArray *halite_overlays_list(const char *root, struct halite_error *err)
{
    g_autofree char *directory = g_build_filename(root, OVERLAYS, NULL);
    g_autofree char *host = halite_host_hash(OVERLAYS);
    g_autoptr(GPtrArray) overlays = g_ptr_array_new_with_free_func(overlay_free);
    g_autoptr(GError) error = NULL;
    g_autoptr(GDir) listing = g_dir_open(directory, 0, &error);

    for (const char *name; listing && !error && (name = g_dir_read_name(listing));) {
        g_autofree char *entry = g_build_filename(directory, name, NULL);

        if (*name != '.' && !add_entry(overlays, entry, host, &error) &&
            error->code == G_FILE_ERROR_NOENT) {
            g_clear_error(&error);
        }
    }
    if (error && error->code != G_FILE_ERROR_NOENT) {
        return halite_fail_null(err, HALITE_IO, "cannot tell which overlays are in use: %s",
                                error->message);
    }
    return g_steal_pointer(&overlays);
}
