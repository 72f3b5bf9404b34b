/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/checkpoint/increment.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>

#include "halite/base/output.h"
#include "halite/capture/parent.h"
#include "halite/catalogue/image-file.h"
#include "halite/catalogue/integrity.h"
#include "halite/catalogue/suspects.h"
#include "halite/disk/check.h"
#include "halite/job/interrupt.h"
#include "halite/job/progress.h"
#include "halite/virt/monitor.h"

DEFINE_AUTO(halite_output)
DEFINE_AUTO(halite_source)

/* As halite-save names them. */
enum {
    HASHES,
    PARENT,
    FILES
};
static const char *const arguments_by_file[FILES] = { "hashes", "parent" };

struct increment {
    virDomain *domain;
    char *cache_path;
    int fds[FILES];
    char *names[FILES]; /* QEMU's, for those that it has been given. */
    bool is_kept;
};

/* Whatever the new image might borrow is read, for a checkpoint that succeeds must restore. */
static bool withhold_damage(const struct image_file *image, const char *path,
                            struct halite_hashes *hashes, struct halite_error *err)
{
    struct halite_verify_observer observer = { .progress = show_verifying };
    struct halite_error damage;
    bool is_read = halite_parent_check(image->reader, hashes, &observer, &damage, err);

    if (is_read && damage.code) {
        progress_note(
            "the last checkpoint is damaged, and others may be; this one takes those pages "
            "from the guest again. %s: %s",
            path, damage.message);
        halite_suspects_add_image(path);
    }
    return is_read;
}

static bool describe_parent(const struct increment *increment, const char *path,
                            struct halite_error *err)
{
    AUTO(image_file) *image = image_file_open(path, err);

    if (!image) {
        return false;
    }
    AUTO_CLOSE int cache = open(increment->cache_path, O_RDONLY | O_CLOEXEC);
    HALITE_AUTO_HASHES hashes = { 0 };

    if (!halite_hashes_read(cache, halite_reader_info(image->reader)->id, &hashes)) {
        halite_hashes_clear(&hashes);
        if (!halite_parent_hash(image->reader, &hashes, err)) {
            return halite_fail_prefix(err, "%s", path);
        }
    } else if (!withhold_damage(image, path, &hashes, err)) {
        return halite_fail_prefix(err, "%s", path);
    }
    /* Reading it as QEMU will keeps a damaged index from failing the save. */
    __attribute__((cleanup(halite_parent_clear))) struct halite_parent parent = { 0 };

    return (halite_hashes_write(increment->fds[HASHES], &hashes, err) &&
            halite_parent_read(&parent, image->reader, -1, err) &&
            halite_parent_copy_index(image->reader, increment->fds[PARENT], err)) ||
           halite_fail_prefix(err, "%s", path);
}

static bool pass(struct increment *increment, int file, struct halite_error *err)
{
    g_autofree char *name =
        g_strdup_printf("halite-%s-%08x", arguments_by_file[file], g_random_int());

    lseek(increment->fds[file], 0, SEEK_SET);
    if (!monitor_run(increment->domain, "getfd", json_pair("fdname", json_object_new_string(name)),
                     increment->fds[file], err)) {
        return false;
    }
    increment->names[file] = g_steal_pointer(&name);
    return true;
}

struct increment *increment_offer(virDomain *domain, const char *parent_path,
                                  const char *cache_path, struct halite_error *err)
{
    AUTO(increment) *increment = g_new(struct increment, 1);
    struct halite_error why;

    *increment = (struct increment){ domain, g_strdup(cache_path), .fds = { -1, -1 } };
    for (int file = 0; file < FILES; file++) {
        if ((increment->fds[file] = memfd_create(arguments_by_file[file], MFD_CLOEXEC)) < 0) {
            halite_error_set_errno(err, errno, "cannot make a file in memory");
            return NULL;
        }
    }
    bool has_parent = parent_path && describe_parent(increment, parent_path, &why);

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
    return pass(increment, HASHES, err) && (!has_parent || pass(increment, PARENT, err))
               ? TAKE(increment)
               : NULL;
}

void increment_add_arguments(const struct increment *increment, json_object *arguments)
{
    for (int file = 0; file < FILES; file++) {
        if (increment->names[file]) {
            json_add_text(arguments, arguments_by_file[file], increment->names[file]);
        }
    }
}

static bool write_cache(const struct increment *increment, struct halite_error *err)
{
    AUTO(halite_source) *hashes = halite_source_from_file(increment->fds[HASHES], 0, 0, err);
    AUTO(halite_output) *output = hashes ? halite_output_open(increment->cache_path, err) : NULL;

    return output && halite_source_copy(hashes, 0, hashes->bytes, halite_output_fd(output), err) &&
           halite_output_commit(output, err);
}

void increment_keep(struct increment *increment)
{
    struct halite_error err;

    increment->is_kept = true;
    if (increment->names[HASHES] && !write_cache(increment, &err)) {
        progress_note("the next checkpoint will take longer: %s", err.message);
    }
}

void increment_free(struct increment *increment)
{
    struct halite_error ignored; /* A save that began has taken them. */

    if (!increment) {
        return;
    }
    for (int file = 0; file < FILES; file++) {
        if (increment->names[file] && !increment->is_kept) {
            monitor_run(increment->domain, "closefd",
                        json_pair("fdname", json_object_new_string(increment->names[file])), -1,
                        &ignored);
        }
        g_free(increment->names[file]);
        close_fd(&increment->fds[file]);
    }
    g_free(increment->cache_path);
    g_free(increment);
}
