/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * An image is unpacked into a temporary file first. Reading it in place in another order would
 * decompress each large unit once for every page in it.
 */
#include "halite/convert/import.h"

#include <errno.h>

#include "halite/base/util.h"
#include "halite/convert/spool.h"
#include "halite/convert/stream-read.h"
#include "halite/guest/installer.h"
#include "halite/read/load.h"

DEFINE_AUTO(halite_guest)
DEFINE_AUTO(halite_loader)
DEFINE_AUTO(halite_source)

struct unpacking {
    struct halite_guest *guest;
    int spool;

    /* The loader's reading thread only. */
    struct halite_source *file;
    uint64_t position;
    halite_progress_fn *progress;
};

static ssize_t read_image(void *opaque, void *buffer, size_t length, struct halite_error *err)
{
    struct unpacking *job = opaque;

    length = MIN(length, job->file->bytes - job->position);
    if (!halite_source_read(job->file, buffer, length, job->position, err)) {
        return -1;
    }
    job->position += length;
    halite_progress_report(job->progress, "Unpacking", job->position, job->file->bytes);
    return (ssize_t)length;
}

static bool spool_pages(void *opaque, uint32_t first_page, uint32_t count, const uint8_t *bytes,
                        struct halite_error *err)
{
    struct unpacking *job = opaque;

    for (uint32_t page = first_page; page < first_page + count; page++) {
        if (!halite_page_store_set(job->guest->store, page, page * HALITE_PAGE_BYTES, err)) {
            return false;
        }
    }
    return halite_spool_write(job->spool, bytes, count * HALITE_PAGE_BYTES,
                              first_page * HALITE_PAGE_BYTES, err);
}

static bool copy_machine(struct halite_guest *guest, const struct halite_machine *from,
                         struct halite_error *err)
{
    struct halite_machine *to = guest->machine = halite_machine_new(from->type, err);
    bool ok =
        to &&
        halite_blob_set(&to->state_head, from->state_head.bytes, from->state_head.length, err) &&
        halite_blob_set(&to->state_body, from->state_body.bytes, from->state_body.length, err) &&
        halite_machine_add_blocks_of(to, from, err);

    for (size_t i = 0; ok && i < from->range_count; i++) {
        ok = halite_machine_add_range(to, from->ranges[i], err);
    }
    for (size_t i = 0; ok && i < from->cpu_count; i++) {
        ok = halite_machine_add_cpu(to, from->cpus[i], err);
    }
    return ok;
}

static bool unpack_image(const struct halite_saved_file *file, struct halite_guest *guest,
                         halite_progress_fn *progress, struct halite_error *err)
{
    AUTO(halite_source) *image = halite_source_from_file(file->fd, file->base, 0, err);
    AUTO_CLOSE int spool = image ? halite_spool_new(err) : -1;
    struct unpacking job = { .guest = guest, .spool = spool, .file = image, .progress = progress };
    AUTO(halite_source) *watched =
        spool < 0 ? NULL : halite_source_from_input((struct halite_input){ read_image, &job }, err);
    struct halite_installer sink = { .put = spool_pages, .opaque = &job };
    AUTO(halite_loader) *loader = watched ? halite_loader_open(watched, err) : NULL;

    return loader && copy_machine(guest, halite_loader_machine(loader), err) &&
           (guest->store = halite_page_store_new(spool, guest->machine->page_count,
                                                 HALITE_PAGES_BY_NUMBER, err)) &&
           halite_loader_run(loader, &sink, &guest->trace, err) &&
           halite_page_store_seal(guest->store, err);
}

struct halite_guest *halite_guest_read(const struct halite_saved_file *file,
                                       halite_progress_fn *progress, struct halite_error *err)
{
    AUTO(halite_guest) *guest = halite_alloc(1, sizeof(*guest), err);

    if (!guest) {
        return NULL;
    }
    bool ok = file->content == HALITE_CONTENT_IMAGE
                  ? unpack_image(file, guest, progress, err)
                  : halite_qemu_stream_read(file->fd, file->base, guest, progress, err);

    return ok ? TAKE(guest) : NULL;
}
