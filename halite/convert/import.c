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
    struct halite_loader *loader;
    uint64_t total_bytes;
    halite_progress_fn *progress;
    pthread_t reporter;
};

static bool spool_pages(void *opaque, uint32_t first_page, uint32_t count, const uint8_t *bytes,
                        struct halite_error *err)
{
    struct unpacking *job = opaque;

    if (pthread_equal(pthread_self(), job->reporter)) {
        halite_progress_report(job->progress, "Unpacking",
                               halite_loader_stats(job->loader).block_bytes, job->total_bytes);
    }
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

static bool unpack(struct halite_loader *loader, uint64_t total_bytes, struct halite_guest *guest,
                   halite_progress_fn *progress, struct halite_error *err)
{
    AUTO_CLOSE int spool = halite_spool_new(err);
    struct unpacking job = { guest, spool, loader, total_bytes, progress, pthread_self() };
    struct halite_installer sink = { .put = spool_pages, .opaque = &job };

    return spool >= 0 && copy_machine(guest, halite_loader_machine(loader), err) &&
           (guest->store = halite_page_store_new(spool, guest->machine->page_count,
                                                 HALITE_PAGES_BY_NUMBER, err)) &&
           halite_loader_run(loader, &sink, &guest->trace, err) &&
           halite_page_store_seal(guest->store, err);
}

static bool unpack_image(const struct halite_saved_file *file, struct halite_guest *guest,
                         halite_progress_fn *progress, struct halite_error *err)
{
    AUTO(halite_source) *image = halite_source_from_file(file->fd, file->base, 0, err);
    AUTO(halite_loader) *loader = image ? halite_loader_open(image, err) : NULL;

    return loader && unpack(loader, image->bytes, guest, progress, err);
}

struct halite_guest *halite_guest_read_image(struct halite_reader *reader,
                                             halite_progress_fn *progress, struct halite_error *err)
{
    AUTO(halite_guest) *guest = halite_alloc(1, sizeof(*guest), err);
    AUTO(halite_loader) *loader = guest ? halite_loader_from_reader(reader, err) : NULL;

    return loader && unpack(loader, halite_reader_info(reader)->block_bytes, guest, progress, err)
               ? TAKE(guest)
               : NULL;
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
