/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/firmware.h"

#include <errno.h>
#include <fcntl.h>
#include <glib/gstdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "halite/disk/qemu-img.h"
#include "halite/virt/paths.h"

#define VARIABLES_RAM_BLOCK "system.flash1"

static char *variables_path(xmlDoc *doc)
{
    return xml_text(doc, VARIABLES_FILE " | /domain/os/nvram/source/@dev");
}

static char *tpm_path(virConnect *connection, xmlDoc *doc)
{
    xmlNode *backend = xml_find(doc, "/domain/devices/tpm/backend[@type = 'emulator']");
    g_autofree char *uuid = xml_text(doc, "/domain/uuid");

    return backend ? xml_text(backend, "source/@path") ?: path_of_tpm_state(connection, uuid)
                   : NULL;
}

/* QEMU's user can write where these files are, and must not steer us to others. */
static bool is_planted_link(const char *path)
{
    struct stat status;

    return lstat(path, &status) == 0 && S_ISLNK(status.st_mode) && status.st_uid != 0 &&
           status.st_uid != geteuid();
}

/* A new file is private. */
static int open_to_write(const char *path)
{
    bool follows = g_file_test(path, G_FILE_TEST_IS_SYMLINK) && !is_planted_link(path);

    return open(path, O_WRONLY | O_CREAT | O_NONBLOCK | O_CLOEXEC | (follows ? 0 : O_NOFOLLOW),
                0600);
}

/* Adds the paths at and under `root`, each directory before what it holds. */
static bool list_tree(GPtrArray *paths, const char *root, struct halite_error *err)
{
    guint next = paths->len;

    if (is_planted_link(root)) {
        return halite_fail(err, HALITE_INVALID,
                           "%s is another user's symbolic link; put the file itself there", root);
    }
    if (access(root, F_OK) < 0) {
        return errno == ENOENT || halite_fail_errno(err, errno, "cannot read %s", root);
    }
    for (g_ptr_array_add(paths, g_strdup(root)); next < paths->len; next++) {
        const char *path = paths->pdata[next];

        if (!g_file_test(path, G_FILE_TEST_IS_DIR)) {
            continue;
        }
        g_autoptr(GDir) directory = g_dir_open(path, 0, NULL);

        if (!directory) {
            return halite_fail_errno(err, errno, "cannot read %s", path);
        }
        for (const char *name; (name = g_dir_read_name(directory));) {
            g_autofree char *child = g_build_filename(path, name, NULL);

            if (!g_file_test(child, G_FILE_TEST_IS_SYMLINK)) {
                g_ptr_array_add(paths, g_steal_pointer(&child));
            }
        }
    }
    return true;
}

/* Either may be NULL, and need not exist. */
static GPtrArray *list_files(const char *variables, const char *tpm, struct halite_error *err)
{
    g_autoptr(GPtrArray) paths = g_ptr_array_new_with_free_func(g_free);

    return (!variables || list_tree(paths, variables, err)) && (!tpm || list_tree(paths, tpm, err))
               ? g_steal_pointer(&paths)
               : NULL;
}

/* The path relative to the TPM's state, or NULL if it is not part of that. */
static const char *name_in_tpm(const char *path, const char *tpm)
{
    const char *rest = tpm && g_str_has_prefix(path, tpm) ? path + strlen(tpm) : NULL;

    return rest ? rest + strspn(rest, "/") : NULL;
}

static bool export_file(json_object *object, const char *key, const char *path,
                        struct halite_error *err)
{
    g_autofree char *bytes = NULL;
    gsize length;

    if (!g_file_test(path, G_FILE_TEST_IS_DIR) &&
        !g_file_get_contents(path, &bytes, &length, NULL)) {
        return halite_fail_errno(err, errno, "cannot read %s", path);
    }
    g_autofree char *text = bytes ? g_base64_encode((const guchar *)bytes, length) : NULL;

    json_add_text(object, key, text);
    return true;
}

char *firmware_export(virConnect *connection, xmlDoc *doc, struct halite_error *err)
{
    g_autofree char *variables = variables_path(doc), *tpm = tpm_path(connection, doc);
    g_autoptr(json_object) object = json_object_new_object();
    json_object *state = tpm ? json_add_object(object, "tpm") : NULL;
    g_autoptr(GPtrArray) paths = list_files(variables, tpm, err);
    bool is_read = paths;

    if (variables) {
        json_add_null(object, "variables");
    }
    for (guint i = 0; is_read && i < paths->len; i++) {
        const char *path = paths->pdata[i], *name = name_in_tpm(path, tpm);

        is_read = g_strcmp0(path, variables) == 0 ? export_file(object, "variables", path, err)
                                                  : !name || export_file(state, name, path, err);
    }
    if (!is_read && err->os_errno == EACCES) {
        halite_error_advise(err, "use sudo");
    }
    return is_read ? g_strdup(json_format(object, true)) : NULL;
}

/* The TPM's user must get through, whatever the umask. */
static bool make_directory(const char *path, struct halite_error *err)
{
    if (g_file_test(path, G_FILE_TEST_IS_DIR)) {
        return true;
    }
    AUTO_CLOSE int fd = mkdir(path, 0700) < 0 ? -1 : open(path, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);

    return (fd >= 0 && fchmod(fd, 0711) == 0) ||
           halite_fail_errno(err, errno, "cannot make %s", path);
}

/* A file that is there keeps its owner. libvirt gives a new one to the right user. */
static bool import_file(const char *path, json_object *value, struct halite_error *err)
{
    gsize length, old_length;
    g_autofree guchar *bytes = g_base64_decode(json_object_get_string(value), &length);
    g_autofree char *old = NULL;

    if (g_file_get_contents(path, &old, &old_length, NULL) && old_length == length &&
        memcmp(old, bytes, length) == 0) {
        return true;
    }
    AUTO_CLOSE int fd = open_to_write(path);

    /* A block device cannot be truncated. */
    if (fd < 0 || (ftruncate(fd, (off_t)length) < 0 && errno != EINVAL)) {
        return halite_fail_errno(err, errno, "cannot write %s", path);
    }
    return halite_write_all(fd, bytes, length, err) && halite_sync(fd, err);
}

static bool is_valid_tpm(json_object *state)
{
    if (!json_object_is_type(state, json_type_object)) {
        return false;
    }
    json_object_object_foreach(state, name, value)
    {
        if (*name == '/' || strstr(name, "..") ||
            (value && !json_object_is_type(value, json_type_string))) {
            return false;
        }
    }
    return true;
}

static bool import_tpm(const char *root, json_object *state, struct halite_error *err)
{
    /* libvirt makes it only for a host's first TPM. */
    g_autofree char *parent = g_path_get_dirname(root);
    bool is_written = !json_object_object_length(state) || make_directory(parent, err);

    json_object_object_foreach(state, name, value)
    {
        g_autofree char *path = g_build_filename(root, name, NULL);

        is_written &= value ? import_file(path, value, err) : make_directory(path, err);
    }
    return is_written;
}

/* A file that cannot be written is no reason to lose the others. */
bool firmware_import(virConnect *connection, xmlDoc *doc, const char *text,
                     struct halite_error *err)
{
    g_autoptr(json_object) object = json_tokener_parse(text);
    json_object *value = NULL, *state = NULL;
    g_autofree char *variables =
        json_object_object_get_ex(object, "variables", &value) ? variables_path(doc) : NULL;
    g_autofree char *tpm =
        json_object_object_get_ex(object, "tpm", &state) ? tpm_path(connection, doc) : NULL;

    if (!json_object_is_type(object, json_type_object) || (tpm && !is_valid_tpm(state))) {
        return halite_fail(err, HALITE_CORRUPT,
                           "the checkpoint's UEFI variables or TPM state are damaged");
    }
    g_autoptr(GPtrArray) paths = list_files(variables, tpm, err);
    bool is_written = true;

    if (!paths) {
        return false;
    }
    for (guint i = paths->len; i > 0; i--) {
        const char *path = paths->pdata[i - 1], *name = name_in_tpm(path, tpm);
        bool stays = g_strcmp0(path, variables) == 0
                         ? value != NULL
                         : !name || json_object_object_get_ex(state, name, NULL);

        if (!stays && g_remove(path) < 0) {
            is_written = halite_fail_errno(err, errno, "cannot remove %s", path);
        }
    }
    is_written &= !variables || !value || import_file(variables, value, err);
    return (!tpm || import_tpm(tpm, state, err)) && is_written;
}

bool firmware_lacks_variables(xmlDoc *doc)
{
    g_autofree char *path = variables_path(doc);

    return path && access(path, F_OK) < 0 && errno == ENOENT;
}

bool firmware_write_variables(const struct save_file *file, const struct image_file *image,
                              struct halite_error *err)
{
    g_autofree char *path = variables_path(file->doc);
    g_autofree char *format = xml_text(file->doc, "/domain/os/nvram/@format");
    const struct halite_ram_block *flash =
        halite_machine_block_named(halite_reader_machine(image->reader), VARIABLES_RAM_BLOCK);

    if (xml_find(file->doc, VARSTORE_FILE)) {
        AUTO_CLOSE int fd = open_to_write(path);

        return fd >= 0 || halite_fail_errno(err, errno, "cannot make %s", path);
    }
    if (!path || !flash) {
        return true;
    }
    AUTO_CLOSE int contents = memfd_create("variables", MFD_CLOEXEC);
    AUTO_CLOSE int fd = contents < 0 ? -1 : open_to_write(path);
    g_autofree char *target = g_strdup_printf("/proc/%d/fd/%d", getpid(), fd);
    g_autofree char *source = g_strdup_printf("/proc/%d/fd/%d", getpid(), contents);

    if (fd < 0) {
        return halite_fail_errno(err, errno, "cannot write the UEFI variables to %s", path);
    }
    return (image_file_copy_ram(image, flash, contents, err) &&
            qemu_img_convert_raw(source, target, format ?: "raw", err) && halite_sync(fd, err)) ||
           halite_fail_prefix(err, "cannot write the UEFI variables to %s", path);
}
