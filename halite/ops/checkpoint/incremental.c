/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/checkpoint/incremental.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>

#include "halite/base/output.h"
#include "halite/capture/parent.h"
#include "halite/catalogue/image-file.h"
#include "halite/catalogue/integrity.h"
#include "halite/catalogue/suspects.h"
#include "halite/job/interrupt.h"
#include "halite/job/progress.h"

/* Whatever the new image might use is read, for a checkpoint that succeeds must restore. */
static bool exclude_damage(const struct image_file *image, const char *path,
                           struct halite_hashes *hashes, struct halite_error *err)
{
    struct halite_verify_observer observer = { .progress = show_verifying };
    struct halite_error damage;
    bool is_read = halite_parent_check(image->reader, hashes, &observer, &damage, err);

    if (is_read && damage.code) {
        progress_note("the last checkpoint is damaged, and others may be ('halite verify' tells); "
                      "this one takes those pages from the guest again. %s: %s",
                      path, damage.message);
        halite_suspects_add_image(path);
    }
    return is_read;
}

static bool describe_parent(const struct incremental *incremental, const char *path,
                            struct halite_error *err)
{
    AUTO(image_file) *image = image_file_open(path, err);

    if (!image) {
        return false;
    }
    AUTO_CLOSE int cache = open(incremental->cache_path, O_RDONLY | O_CLOEXEC);
    HALITE_AUTO_HASHES hashes = { 0 };
    /* Reading it as QEMU will keeps a damaged index from failing the save. */
    __attribute__((cleanup(halite_parent_clear))) struct halite_parent parent = { 0 };
    bool is_cached = halite_hashes_read(cache, halite_reader_info(image->reader)->id, &hashes);

    if (!is_cached) {
        halite_hashes_clear(&hashes);
    }
    return ((is_cached ? exclude_damage(image, path, &hashes, err)
                       : halite_parent_hash(image->reader, &hashes, err)) &&
            halite_hashes_write(incremental->hashes_fd, &hashes, err) &&
            halite_parent_read(&parent, image->reader, -1, err) &&
            halite_parent_copy_index(image->reader, incremental->parent_fd, err)) ||
           halite_fail_prefix(err, "%s", path);
}

struct incremental *incremental_new(const char *parent_path, const char *cache_path,
                                    struct halite_error *err)
{
    AUTO(incremental) *incremental = g_new(struct incremental, 1);
    struct halite_error why;

    *incremental =
        (struct incremental){ memfd_create("hashes", MFD_CLOEXEC),
                              memfd_create("parent", MFD_CLOEXEC), g_strdup(cache_path) };
    if (incremental->hashes_fd < 0 || incremental->parent_fd < 0) {
        return halite_fail_errno_null(err, errno, "cannot make a file in memory");
    }
    bool has_parent = parent_path && describe_parent(incremental, parent_path, &why);

    if (!interrupt_check(err)) {
        return NULL;
    }
    if (parent_path && !has_parent) {
        progress_note("all of memory is stored, because the last checkpoint cannot be used: %s",
                      why.message);
        if (why.code == HALITE_CORRUPT) {
            halite_suspects_add_image(parent_path);
        }
    }
    lseek(incremental->hashes_fd, 0, SEEK_SET);
    lseek(incremental->parent_fd, 0, SEEK_SET);
    if (!has_parent) {
        close_fd(&incremental->parent_fd);
    }
    return TAKE(incremental);
}

void incremental_store_hashes(const struct incremental *incremental)
{
    struct halite_error err;
    AUTO(halite_source) *hashes = halite_source_from_file(incremental->hashes_fd, 0, 0, &err);
    AUTO(halite_output) *output = hashes ? halite_output_open(incremental->cache_path, &err) : NULL;

    if (!output || !halite_source_copy(hashes, 0, hashes->bytes, halite_output_fd(output), &err) ||
        !halite_output_commit(output, &err)) {
        progress_note("the next checkpoint will take longer: %s", err.message);
    }
}

void incremental_free(struct incremental *incremental)
{
    if (incremental) {
        close_fd(&incremental->hashes_fd);
        close_fd(&incremental->parent_fd);
        g_free(incremental->cache_path);
        g_free(incremental);
    }
}
