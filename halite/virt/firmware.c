/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/firmware.h"

#include <errno.h>
#include <fcntl.h>
#include <glib/gstdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "halite/disk/qemu-img.h"
#include "halite/job/progress.h"
#include "halite/virt/paths.h"

#define VARIABLES_RAM_BLOCK "system.flash1"

struct entry {
    char *path;
    struct stat status;
    char *bytes; /* NULL for a directory. */
    gsize length;
};

struct firmware_copy {
    GPtrArray *roots;   /* Paths, which need not exist. */
    GPtrArray *entries; /* What is at and under them, directories first. */
};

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

static void entry_free(void *opaque)
{
    struct entry *entry = opaque;

    g_free(entry->path);
    g_free(entry->bytes);
    g_free(entry);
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

static GPtrArray *list_files(const struct firmware_copy *copy, struct halite_error *err)
{
    g_autoptr(GPtrArray) paths = g_ptr_array_new_with_free_func(g_free);

    for (guint i = 0; i < copy->roots->len; i++) {
        if (!list_tree(paths, copy->roots->pdata[i], err)) {
            return NULL;
        }
    }
    return g_steal_pointer(&paths);
}

static bool add_entry(struct firmware_copy *copy, const char *path, struct halite_error *err)
{
    struct entry *entry = g_new0(struct entry, 1);

    entry->path = g_strdup(path);
    g_ptr_array_add(copy->entries, entry);
    return (stat(path, &entry->status) == 0 &&
            (S_ISDIR(entry->status.st_mode) ||
             g_file_get_contents(path, &entry->bytes, &entry->length, NULL))) ||
           halite_fail_errno(err, errno, "cannot read %s", path);
}

static void firmware_copy_free(struct firmware_copy *copy)
{
    if (copy) {
        g_ptr_array_unref(copy->roots);
        g_ptr_array_unref(copy->entries);
        g_free(copy);
    }
}
DEFINE_AUTO(firmware_copy)

static struct firmware_copy *firmware_copy_new(void)
{
    struct firmware_copy *copy = g_new(struct firmware_copy, 1);

    copy->roots = g_ptr_array_new_with_free_func(g_free);
    copy->entries = g_ptr_array_new_with_free_func(entry_free);
    return copy;
}

static struct firmware_copy *firmware_copy_take(virConnect *connection, xmlDoc *doc,
                                                struct halite_error *err)
{
    AUTO(firmware_copy) *copy = firmware_copy_new();
    char *roots[] = { variables_path(doc), tpm_path(connection, doc) };

    for (size_t i = 0; i < G_N_ELEMENTS(roots); i++) {
        if (roots[i]) {
            g_ptr_array_add(copy->roots, roots[i]);
        }
    }
    g_autoptr(GPtrArray) paths = list_files(copy, err);
    bool is_read = paths;

    for (guint i = 0; is_read && i < paths->len; i++) {
        is_read = add_entry(copy, paths->pdata[i], err);
    }
    if (!is_read && err->os_errno == EACCES) {
        halite_error_advise(err, "use sudo");
    }
    return is_read ? TAKE(copy) : NULL;
}

static bool is_unchanged(const struct entry *entry)
{
    g_autofree char *bytes = NULL;
    gsize length;

    if (!entry->bytes) {
        return g_file_test(entry->path, G_FILE_TEST_IS_DIR);
    }
    return g_file_get_contents(entry->path, &bytes, &length, NULL) && length == entry->length &&
           memcmp(bytes, entry->bytes, length) == 0;
}

static bool set_owner(int fd, const struct entry *entry, struct halite_error *err)
{
    return (fchown(fd, entry->status.st_uid, entry->status.st_gid) == 0 &&
            fchmod(fd, entry->status.st_mode & ALLPERMS) == 0) ||
           halite_fail_errno(err, errno, "cannot set the owner of %s", entry->path);
}

static bool put_back_entry(const struct entry *entry, struct halite_error *err)
{
    if (is_unchanged(entry)) {
        return true;
    }
    if (!entry->bytes) {
        AUTO_CLOSE int fd = mkdir(entry->path, 0700) < 0
                                ? -1
                                : open(entry->path, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);

        return fd < 0 ? halite_fail_errno(err, errno, "cannot make %s", entry->path)
                      : set_owner(fd, entry, err);
    }
    AUTO_CLOSE int fd = open_to_write(entry->path);

    if (fd < 0 || (S_ISREG(entry->status.st_mode) && ftruncate(fd, (off_t)entry->length) < 0)) {
        return halite_fail_errno(err, errno, "cannot write %s", entry->path);
    }
    return halite_write_all(fd, entry->bytes, entry->length, err) && set_owner(fd, entry, err) &&
           halite_sync(fd, err);
}

static gboolean has_path(const void *entry, const void *path)
{
    return g_str_equal(((const struct entry *)entry)->path, path);
}

static bool firmware_copy_put_back(const struct firmware_copy *copy, struct halite_error *err)
{
    g_autoptr(GPtrArray) paths = list_files(copy, err);
    bool is_back = paths;

    for (guint i = paths ? paths->len : 0; i > 0; i--) {
        const char *path = paths->pdata[i - 1];

        if (!g_ptr_array_find_with_equal_func(copy->entries, path, has_path, NULL) &&
            g_remove(path) < 0) {
            is_back = halite_fail_errno(err, errno, "cannot remove %s", path);
        }
    }
    /* One that cannot be put back is no reason to lose the others. */
    for (guint i = 0; i < copy->entries->len; i++) {
        is_back = put_back_entry(copy->entries->pdata[i], err) && is_back;
    }
    return is_back;
}

static json_object *encode_entry(const struct entry *entry)
{
    g_autofree char *text =
        entry->bytes ? g_base64_encode((const guchar *)entry->bytes, entry->length) : NULL;

    return text ? json_object_new_string(text) : NULL;
}

char *firmware_export(virConnect *connection, xmlDoc *doc, struct halite_error *err)
{
    AUTO(firmware_copy) *copy = firmware_copy_take(connection, doc, err);
    g_autofree char *variables = variables_path(doc), *tpm = tpm_path(connection, doc);
    g_autoptr(json_object) object = json_object_new_object();
    json_object *state = tpm ? json_add_object(object, "tpm") : NULL;

    if (variables) {
        json_add_null(object, "variables");
    }
    for (guint i = 0; copy && i < copy->entries->len; i++) {
        const struct entry *entry = copy->entries->pdata[i];

        if (g_strcmp0(entry->path, variables) == 0) {
            json_object_object_add(object, "variables", encode_entry(entry));
        } else if (tpm && g_str_has_prefix(entry->path, tpm)) {
            const char *name = entry->path + strlen(tpm);

            json_object_object_add(state, name + strspn(name, "/"), encode_entry(entry));
        }
    }
    return copy ? g_strdup(json_format(object, true)) : NULL;
}

/* A file that is there keeps its owner. libvirt gives a new one to the right user. */
static void decode_entry(struct firmware_copy *copy, const char *path, json_object *value)
{
    struct entry *entry = g_new0(struct entry, 1);

    entry->path = g_strdup(path);
    if (value) {
        entry->bytes = (char *)g_base64_decode(json_object_get_string(value), &entry->length);
    }
    if (stat(path, &entry->status) < 0) {
        entry->status = (struct stat){ .st_uid = geteuid(),
                                       .st_gid = getegid(),
                                       .st_mode = value ? S_IFREG | 0600 : S_IFDIR | 0711 };
    }
    g_ptr_array_add(copy->entries, entry);
}

static bool decode_tpm(struct firmware_copy *copy, const char *root, json_object *state)
{
    if (!json_object_is_type(state, json_type_object)) {
        return false;
    }
    g_autofree char *parent = g_path_get_dirname(root);

    /* libvirt makes it for a host's first TPM, whose user must get through whatever the umask. */
    if (mkdir(parent, 0711) == 0) {
        chmod(parent, 0711);
    }
    g_ptr_array_add(copy->roots, g_strdup(root));
    json_object_object_foreach(state, name, value)
    {
        g_autofree char *path = g_build_filename(root, name, NULL);

        if (*name == '/' || strstr(name, "..")) {
            return false;
        }
        decode_entry(copy, path, value);
    }
    return true;
}

bool firmware_import(virConnect *connection, xmlDoc *doc, const char *text,
                     struct halite_error *err)
{
    AUTO(firmware_copy) *copy = firmware_copy_new();
    g_autofree char *variables = variables_path(doc), *tpm = tpm_path(connection, doc);
    g_autoptr(json_object) object = json_tokener_parse(text);
    json_object *value;

    if (variables && json_object_object_get_ex(object, "variables", &value)) {
        g_ptr_array_add(copy->roots, g_strdup(variables));
        if (value) {
            decode_entry(copy, variables, value);
        }
    }
    if (!json_object_is_type(object, json_type_object) ||
        (tpm && json_object_object_get_ex(object, "tpm", &value) &&
         !decode_tpm(copy, tpm, value))) {
        return halite_fail(err, HALITE_CORRUPT, "the checkpoint's firmware state is damaged");
    }
    return firmware_copy_put_back(copy, err);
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
