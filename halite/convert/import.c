/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * An image is unpacked into a temporary file first. Reading it in place in another order would
 * decompress each large unit once for every page in it.
 */
#include "halite/convert/guest.h"

#include "halite/convert/spool.h"
#include "halite/guest/installer.h"
#include "halite/job/progress.h"

struct unpacking {
    struct halite_guest *guest;
    int spool;
    struct halite_loader *loader;
    uint64_t total_bytes;
};

static bool spool_pages(void *opaque, uint32_t first_page, uint32_t count, const uint8_t *bytes,
                        struct halite_error *err)
{
    struct unpacking *job = opaque;

    progress_report("Unpacking", halite_loader_stats(job->loader).block_bytes, job->total_bytes);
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

struct halite_guest *halite_guest_read_image(struct halite_loader *loader, uint64_t total_bytes,
                                             struct halite_error *err)
{
    AUTO(halite_guest) *guest = g_new0(struct halite_guest, 1);
    AUTO_CLOSE int spool = halite_spool_new(err);
    struct unpacking job = { guest, spool, loader, total_bytes };
    struct halite_installer sink = { .put = spool_pages, .opaque = &job };
    bool ok = spool >= 0 && copy_machine(guest, halite_loader_machine(loader), err) &&
              (guest->store = halite_page_store_new(spool, guest->machine->page_count,
                                                    HALITE_PAGES_BY_NUMBER, err)) &&
              halite_loader_run(loader, &sink, &guest->trace, err) &&
              halite_page_store_seal(guest->store, err);

    return ok ? TAKE(guest) : NULL;
}
