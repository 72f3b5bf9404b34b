/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/catalogue/catalogue.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "halite/base/io.h"
#include "halite/base/output.h"
#include "halite/catalogue/last-push.h"
#include "halite/catalogue/record.h"
#include "halite/disk/layer-file.h"
#include "halite/job/lock.h"

#define RECORD "catalogue.json"
#define LOCK "lock"
/* Room for one more record, so that a checkpoint can be deleted when the disk is full. */
#define RESERVE "reserve"
#define HASHES "hashes"
#define MEMORY "memory"
#define FILES "files"
#define DISKS "disks"

enum {
    /* QEMU's user has to reach the disks. */
    DIRECTORY_MODE = 0711,
    RESERVE_MARGIN_BYTES = 32 << 10
};

char *halite_catalogue_root(bool is_session)
{
    const char *chosen = g_getenv("HALITE_CATALOGUE");

    if (chosen && *chosen) {
        return g_canonicalize_filename(chosen, NULL);
    }
    return g_build_filename(is_session ? g_get_user_data_dir() : "/var/lib", "halite", NULL);
}

char *halite_catalogue_own_root(void)
{
    return halite_catalogue_root(geteuid() != 0);
}

char *halite_host_hash(const char *text)
{
    g_autofree char *machine = NULL;
    gsize length = 0;

    g_file_get_contents("/etc/machine-id", &machine, &length, NULL);
    g_autofree char *hash = g_compute_hmac_for_string(
        G_CHECKSUM_SHA256, (const guchar *)machine ?: (const guchar *)"", length, text, -1);

    return g_strndup(hash, 16);
}

static char *path_of(const struct halite_catalogue *catalogue, const char *name)
{
    return g_build_filename(catalogue->directory, name, NULL);
}

char *halite_memory_path(const struct halite_catalogue *catalogue, const char *name)
{
    return g_build_filename(catalogue->directory, MEMORY, name, NULL);
}

char *halite_disk_path(const struct halite_catalogue *catalogue, const char *name)
{
    return g_build_filename(catalogue->directory, DISKS, name, NULL);
}

char *halite_checkpoint_path(const struct halite_catalogue *catalogue,
                             const struct halite_checkpoint *checkpoint, const char *name)
{
    return g_build_filename(catalogue->directory, FILES, checkpoint->id, name, NULL);
}

char *halite_hashes_path(const struct halite_catalogue *catalogue)
{
    return path_of(catalogue, HASHES);
}

static bool fail_on(const char *verb, const char *path, struct halite_error *err)
{
    halite_error_set_errno(err, errno, "cannot %s %s", verb, path);
    return err->os_errno == EACCES && halite_fail_advise(err, "use sudo");
}

GPtrArray *halite_catalogue_list(const char *root, struct halite_error *err)
{
    g_autoptr(GDir) directory = g_dir_open(root, 0, NULL);

    if (!directory && access(root, R_OK) < 0 && errno != ENOENT) {
        fail_on("read", root, err);
        return NULL;
    }
    GPtrArray *uuids = g_ptr_array_new_with_free_func(g_free);

    for (const char *name; directory && (name = g_dir_read_name(directory));) {
        if (g_uuid_string_is_valid(name)) {
            g_ptr_array_add(uuids, g_strdup(name));
        }
    }
    g_ptr_array_sort(uuids, compare_strings);
    return uuids;
}

/* Whatever the umask, and so that it outlasts a crash. */
static bool make_directory(const char *path, struct halite_error *err)
{
    g_autofree char *parent = g_path_get_dirname(path);

    if (g_file_test(path, G_FILE_TEST_IS_DIR)) {
        return true;
    }
    if (g_mkdir_with_parents(path, DIRECTORY_MODE) < 0 || chmod(path, DIRECTORY_MODE) < 0) {
        return fail_on("make", path, err);
    }
    AUTO_CLOSE int fd = open(parent, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    return fd < 0 || halite_sync(fd, err);
}

bool halite_root_make_directory(const char *root, const char *name, struct halite_error *err)
{
    g_autofree char *directory = g_build_filename(root, name, NULL);

    return make_directory(root, err) && make_directory(directory, err);
}

static char *read_text(const char *path, struct halite_error *err)
{
    g_autoptr(GError) error = NULL;
    char *text = NULL;

    if (access(path, R_OK) < 0) {
        fail_on("read", path, err);
    } else if (!g_file_get_contents(path, &text, NULL, &error)) {
        halite_error_set(err, HALITE_IO, "%s", error->message);
    }
    return text;
}

static bool write_text(const char *path, const char *text, struct halite_error *err)
{
    return halite_output_store(path, text, strlen(text), err);
}

/* An empty catalogue is removed by the holder of its lock, which then locks nothing. */
static bool take_lock(struct halite_catalogue *catalogue, const char *root, bool changes,
                      struct halite_error *err)
{
    g_autofree char *path = path_of(catalogue, LOCK);

    do {
        if (changes && !halite_root_make_directory(root, catalogue->uuid, err)) {
            return false;
        }
        catalogue->lock_fd = lock_file_take(path, changes ? LOCK_EX : LOCK_SH);
    } while (changes && catalogue->lock_fd < 0 && errno == ENOENT);
    return catalogue->lock_fd >= 0 || errno == ENOENT || fail_on("lock", path, err);
}

bool halite_catalogue_reload(struct halite_catalogue *catalogue, struct halite_error *err)
{
    g_autofree char *path = path_of(catalogue, RECORD), *text = read_text(path, err);

    halite_catalogue_reset(catalogue);
    if (!text) {
        return err->os_errno == ENOENT;
    }
    return halite_catalogue_decode(catalogue, text, err) || halite_fail_prefix(err, "%s", path);
}

static bool is_empty_directory(const char *path)
{
    g_autoptr(GDir) directory = g_dir_open(path, 0, NULL);

    return !directory || !g_dir_read_name(directory);
}

/* A record is committed before any other file, so a sweep must not take its loss for the truth. */
static bool prepare_change(const struct halite_catalogue *catalogue, struct halite_error *err)
{
    static const char *const names[] = { MEMORY, FILES, DISKS };

    for (size_t i = 0; i < G_N_ELEMENTS(names); i++) {
        g_autofree char *path = path_of(catalogue, names[i]);

        if (!catalogue->domain && !is_empty_directory(path)) {
            return halite_fail(err, HALITE_CORRUPT,
                               "%s has lost its " RECORD "; put that back from a backup, or move "
                               "the directory away",
                               catalogue->directory);
        }
        if (!make_directory(path, err)) {
            return false;
        }
    }
    return true;
}

struct halite_catalogue *halite_catalogue_open(const char *root, const char *uuid,
                                               enum halite_access access, struct halite_error *err)
{
    AUTO(halite_catalogue) *catalogue = g_new0(struct halite_catalogue, 1);

    catalogue->lock_fd = -1;
    if (!g_uuid_string_is_valid(uuid)) {
        return halite_fail_null(err, HALITE_INVALID, "'%s' is not a UUID", uuid);
    }
    catalogue->uuid = g_ascii_strdown(uuid, -1);
    catalogue->directory = g_build_filename(root, catalogue->uuid, NULL);
    bool is_open =
        (access == HALITE_PEEK || take_lock(catalogue, root, access == HALITE_CHANGE, err)) &&
        halite_catalogue_reload(catalogue, err) &&
        (access != HALITE_CHANGE || prepare_change(catalogue, err));

    return is_open ? TAKE(catalogue) : NULL;
}

struct halite_catalogue *halite_catalogue_around(const char *memory_path)
{
    AUTO_FREE char *real = realpath(memory_path, NULL);
    g_autofree char *memory = g_path_get_dirname(real ?: "/");
    g_autofree char *directory = g_path_get_dirname(memory), *root = g_path_get_dirname(directory);
    g_autofree char *uuid = g_path_get_basename(directory);
    struct halite_error ignored = { 0 };
    AUTO(halite_catalogue) *catalogue =
        g_str_has_suffix(memory, "/" MEMORY)
            ? halite_catalogue_open(root, uuid, HALITE_PEEK, &ignored)
            : NULL;

    return catalogue && catalogue->domain ? TAKE(catalogue) : NULL;
}

struct halite_checkpoint *halite_catalogue_owner(const struct halite_catalogue *catalogue,
                                                 const char *memory_path)
{
    AUTO_FREE char *real = realpath(memory_path, NULL);
    g_autofree char *name = g_path_get_basename(real ?: memory_path);

    FOR_EACH (struct halite_checkpoint, checkpoint, catalogue->checkpoints) {
        if (g_strcmp0(checkpoint->memory, name) == 0) {
            return checkpoint;
        }
    }
    return NULL;
}

bool halite_catalogue_commit(struct halite_catalogue *catalogue, struct halite_error *err)
{
    g_autofree char *path = path_of(catalogue, RECORD), *reserve = path_of(catalogue, RESERVE);
    g_autofree char *text = halite_catalogue_encode(catalogue);

    if (!write_text(path, text, err) && !((err->os_errno == ENOSPC || err->os_errno == EDQUOT) &&
                                          unlink(reserve) == 0 && write_text(path, text, err))) {
        return false;
    }
    AUTO_CLOSE int fd = open(reserve, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);

    /* As much of it as there is room for. */
    for (off_t bytes = (off_t)strlen(text) + RESERVE_MARGIN_BYTES;
         fd >= 0 && bytes > 0 && posix_fallocate(fd, 0, bytes) == ENOSPC;) {
        bytes -= RESERVE_MARGIN_BYTES / 4;
    }
    return true;
}

bool halite_checkpoint_make_directory(const struct halite_catalogue *catalogue,
                                      const struct halite_checkpoint *checkpoint,
                                      struct halite_error *err)
{
    g_autofree char *directory = halite_checkpoint_path(catalogue, checkpoint, NULL);

    return make_directory(directory, err);
}

bool halite_checkpoint_write(const struct halite_catalogue *catalogue,
                             const struct halite_checkpoint *checkpoint, const char *name,
                             const char *text, struct halite_error *err)
{
    g_autofree char *path = halite_checkpoint_path(catalogue, checkpoint, name);

    return halite_checkpoint_make_directory(catalogue, checkpoint, err) &&
           write_text(path, text, err);
}

char *halite_checkpoint_read(const struct halite_catalogue *catalogue,
                             const struct halite_checkpoint *checkpoint, const char *name,
                             struct halite_error *err)
{
    g_autofree char *path = halite_checkpoint_path(catalogue, checkpoint, name);

    return read_text(path, err);
}

uint64_t halite_catalogue_size_bytes(const struct halite_catalogue *catalogue)
{
    g_autofree char *memory = halite_memory_path(catalogue, NULL);
    g_autoptr(GDir) directory = g_dir_open(memory, 0, NULL);
    uint64_t bytes = 0;

    for (const char *name; directory && (name = g_dir_read_name(directory));) {
        g_autofree char *path = halite_memory_path(catalogue, name);

        bytes += halite_layer_size_bytes(path);
    }
    FOR_EACH (const struct halite_claim, claim, catalogue->claims) {
        bytes += claim->is_original ? 0 : halite_layer_size_bytes(claim->path);
    }
    return bytes;
}

static int remove_one(const char *path, G_GNUC_UNUSED const struct stat *status,
                      G_GNUC_UNUSED int type, G_GNUC_UNUSED struct FTW *place)
{
    remove(path);
    return 0;
}

static void remove_all_but(const struct halite_catalogue *catalogue, const char *within,
                           GHashTable *kept)
{
    g_autofree char *parent = path_of(catalogue, within);
    g_autoptr(GDir) directory = g_dir_open(parent, 0, NULL);

    for (const char *name; directory && (name = g_dir_read_name(directory));) {
        g_autofree char *path = g_build_filename(parent, name, NULL);

        /* At the top, only what a killed halite_output has left. */
        if (within ? !g_hash_table_contains(kept, name) : g_str_has_prefix(name, ".halite-")) {
            nftw(path, remove_one, 8, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
        }
    }
}

static void remove_if_empty(const struct halite_catalogue *catalogue)
{
    static const char *const names[] = { DISKS,  MEMORY, FILES, RESERVE, HALITE_LAST_PUSH_FILE,
                                         RECORD, LOCK,   NULL };

    if (catalogue->checkpoints->len || catalogue->claims->len || catalogue->intent.kind) {
        return;
    }
    for (size_t i = 0; i < G_N_ELEMENTS(names); i++) {
        g_autofree char *path = path_of(catalogue, names[i]);

        if (remove(path) < 0 && errno != ENOENT) {
            return;
        }
    }
}

void halite_catalogue_sweep(struct halite_catalogue *catalogue)
{
    g_autoptr(GHashTable) kept = g_hash_table_new(g_str_hash, g_str_equal);

    FOR_EACH (struct halite_checkpoint, checkpoint, catalogue->checkpoints) {
        g_hash_table_add(kept, checkpoint->id);
        g_hash_table_add(kept, checkpoint->memory ?: checkpoint->id);
        FOR_EACH (char, ancestor, checkpoint->ancestors) {
            g_hash_table_add(kept, ancestor);
        }
    }
    remove_all_but(catalogue, MEMORY, kept);
    remove_all_but(catalogue, FILES, kept);
    remove_all_but(catalogue, NULL, kept);
    g_autofree char *memory = path_of(catalogue, MEMORY), *hashes = path_of(catalogue, HASHES);

    if (is_empty_directory(memory)) {
        unlink(hashes);
    }
}

void halite_catalogue_finish(struct halite_catalogue *catalogue)
{
    struct halite_error ignored = { 0 };

    if (halite_catalogue_reload(catalogue, &ignored)) {
        halite_catalogue_sweep(catalogue);
        remove_if_empty(catalogue);
    }
}

void halite_catalogue_free(struct halite_catalogue *catalogue)
{
    if (catalogue) {
        halite_catalogue_clear(catalogue);
        close_fd(&catalogue->lock_fd);
        g_free(catalogue->directory);
        g_free(catalogue->uuid);
        g_free(catalogue);
    }
}
