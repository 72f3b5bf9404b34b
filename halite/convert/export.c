/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Writes a guest: as an image, as a stock QEMU stream, or as raw guest-physical memory. */
#include "halite/convert/guest.h"

#include <errno.h>

#include "halite/base/io.h"
#include "halite/convert/physical-map.h"
#include "halite/convert/qemu-stream.h"
#include "halite/job/progress.h"

enum {
    TOUCHES_PER_REPORT = 256,
    BUFFER_BYTES = 512 * 1024,
    /* Any but 0 will do, as RAM is over before the first device uses an id. */
    RAM_SECTION_ID = 2,
    PAGES_PER_REPORT = 1024,
};

/* Buffered output. Failure is sticky, so a run of calls needs one check at its end. */
struct exporter {
    const struct halite_memory *memory;
    uint64_t done_pages, total_pages;
    struct halite_error *err;
    bool failed;

    int fd;
    size_t length;
    uint8_t buffer[BUFFER_BYTES];
    uint8_t scratch[HALITE_PAGE_BYTES];
};

static struct exporter *exporter_new(const struct halite_guest *guest, int fd,
                                     struct halite_error *err)
{
    struct exporter *out = g_new0(struct exporter, 1);

    out->memory = halite_page_store_memory(guest->store);
    out->err = err;
    out->fd = fd;
    return out;
}

static bool flush(struct exporter *out)
{
    out->failed = out->failed || !halite_write_all(out->fd, out->buffer, out->length, out->err);
    out->length = 0;
    return !out->failed;
}

/* NULL bytes are zeros. */
static void put_bytes(struct exporter *out, const void *bytes, uint64_t length)
{
    for (uint64_t done = 0, step; done < length && !out->failed; done += step) {
        step = MIN(length - done, BUFFER_BYTES - out->length);
        if (bytes) {
            memcpy(out->buffer + out->length, (const uint8_t *)bytes + done, step);
        } else {
            memset(out->buffer + out->length, 0, step);
        }
        if ((out->length += step) == BUFFER_BYTES) {
            flush(out);
        }
    }
}

static void put_number(struct exporter *out, uint64_t value, size_t length)
{
    uint8_t bytes[sizeof(value)];

    store_be(bytes, value, length);
    put_bytes(out, bytes, length);
}

static void put_name(struct exporter *out, const char *name)
{
    put_number(out, strlen(name), 1);
    put_bytes(out, name, strlen(name));
}

/* NULL if the page is zero, or after a failure. */
static const uint8_t *next_page(struct exporter *out, uint32_t page)
{
    if (out->done_pages++ % PAGES_PER_REPORT == 0) {
        progress_report("Writing", out->done_pages * HALITE_PAGE_BYTES,
                        out->total_pages * HALITE_PAGE_BYTES);
    }
    if (out->failed || !halite_memory_populated(out->memory, page)) {
        return NULL;
    }
    const uint8_t *bytes = out->memory->page(out->memory->opaque, page, out->scratch, out->err);

    out->failed = !bytes;
    return bytes && !halite_page_is_zero(bytes) ? bytes : NULL;
}

static void end_ram_section(struct exporter *out)
{
    put_number(out, QEMU_RAM_END, 8);
    put_number(out, QEMU_SECTION_FOOTER, 1);
    put_number(out, RAM_SECTION_ID, 4);
}

static void put_block_table(struct exporter *out, const struct halite_machine *machine)
{
    put_number(out, QEMU_SECTION_START, 1);
    put_number(out, RAM_SECTION_ID, 4);
    put_name(out, "ram");
    put_number(out, 0, 4);
    put_number(out, QEMU_RAM_VERSION, 4);
    put_number(out, out->total_pages * HALITE_PAGE_BYTES | QEMU_RAM_BLOCK_TABLE, 8);
    for (size_t i = 0; i < machine->block_count; i++) {
        put_name(out, machine->blocks[i].name);
        put_number(out, machine->blocks[i].page_count * HALITE_PAGE_BYTES, 8);
    }
    end_ram_section(out);
}

/* Zero pages are sent too, because the QEMU that loads them has put firmware in some. */
static void put_block_pages(struct exporter *out, const struct halite_ram_block *block)
{
    for (uint32_t i = 0; i < block->page_count && !out->failed; i++) {
        const uint8_t *bytes = next_page(out, block->first_page + i);
        unsigned flags = (bytes ? QEMU_RAM_PAGE : QEMU_RAM_ZERO) | (i ? QEMU_RAM_SAME_BLOCK : 0);

        put_number(out, i * HALITE_PAGE_BYTES | flags, 8);
        if (!i) {
            put_name(out, block->name);
        }
        put_bytes(out, bytes, bytes ? HALITE_PAGE_BYTES : 1);
    }
}

bool halite_guest_write_stream(const struct halite_guest *guest, int fd, struct halite_error *err)
{
    const struct halite_machine *machine = guest->machine;
    g_autofree struct exporter *out = exporter_new(guest, fd, err);

    out->total_pages = halite_machine_ram_pages(machine);
    put_bytes(out, machine->state_head.bytes, machine->state_head.length);
    put_block_table(out, machine);
    put_number(out, QEMU_SECTION_END, 1);
    put_number(out, RAM_SECTION_ID, 4);
    for (size_t i = 0; i < machine->block_count; i++) {
        put_block_pages(out, &machine->blocks[i]);
    }
    end_ram_section(out);
    put_bytes(out, machine->state_body.bytes, machine->state_body.length);
    return flush(out);
}

/* Goes on from `from` to `to`, past zeros. */
static void put_gap(struct exporter *out, uint64_t from, uint64_t to, bool as_hole)
{
    if (!as_hole) {
        put_bytes(out, NULL, to - from);
    } else if (to > from && flush(out) && lseek(out->fd, (off_t)to, SEEK_SET) < 0) {
        out->failed = !halite_fail_errno(out->err, errno, "cannot seek");
    }
}

/* Firmware and device memory beyond that would stretch the file by gigabytes, or terabytes. */
static size_t ranges_to_end_of_memory(const struct halite_machine *machine)
{
    size_t count = machine->range_count;

    while (count && !halite_ram_block_is_memory(
                        halite_machine_block_of(machine, machine->ranges[count - 1].first_page))) {
        count--;
    }
    return count;
}

bool halite_guest_write_raw(const struct halite_guest *guest, int fd, bool is_new_file,
                            struct halite_error *err)
{
    const struct halite_machine *machine = guest->machine;
    g_autofree struct exporter *out = exporter_new(guest, fd, err);
    const struct halite_page_set *pages = halite_page_store_memory(guest->store)->populated_set;
    size_t range_count = ranges_to_end_of_memory(machine);
    uint64_t written = 0, address = 0;

    if (!range_count) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "the stream does not tell where the guest's RAM blocks are mapped; "
                           "restore the guest and save it with Halite, which records that");
    }
    for (size_t i = 0; i < range_count; i++) {
        const struct halite_range *range = &machine->ranges[i];

        out->total_pages += halite_page_set_rank(pages, range->first_page + range->page_count) -
                            halite_page_set_rank(pages, range->first_page);
    }
    for (size_t i = 0; i < range_count; i++) {
        const struct halite_range *range = &machine->ranges[i];

        for (uint32_t page = halite_page_set_next(pages, range->first_page);
             page < range->first_page + range->page_count && !out->failed;
             page = halite_page_set_next(pages, page + 1)) {
            const uint8_t *bytes = next_page(out, page);

            address = range->address + (page - range->first_page) * HALITE_PAGE_BYTES;
            if (bytes) {
                put_gap(out, written, address, is_new_file);
                put_bytes(out, bytes, HALITE_PAGE_BYTES);
                written = address + HALITE_PAGE_BYTES;
            }
        }
        address = range->address + range->page_count * HALITE_PAGE_BYTES;
    }
    put_gap(out, written, address, is_new_file);
    return flush(out) && (!is_new_file || ftruncate(fd, (off_t)address) == 0 ||
                          halite_fail_errno(err, errno, "cannot write"));
}

static void report_packing(struct halite_packer *packer)
{
    struct halite_pack_stats stats = halite_packer_stats(packer);

    progress_report("Packing", stats.done_pages * HALITE_PAGE_BYTES,
                    stats.total_pages * HALITE_PAGE_BYTES);
}

bool halite_guest_write_image(const struct halite_guest *guest, int fd,
                              const struct halite_pack_options *options, struct halite_error *err)
{
    const struct halite_trace *trace = &guest->trace;
    AUTO(halite_packer) *packer =
        halite_packer_new(fd, guest->machine, halite_page_store_memory(guest->store), options, err);

    if (!packer || !halite_packer_survey(packer, err)) {
        return false;
    }
    for (size_t at = 0; at < trace->count; at += TOUCHES_PER_REPORT) {
        if (!halite_packer_touch(packer, trace->touches + at,
                                 MIN(trace->count - at, TOUCHES_PER_REPORT), err)) {
            return false;
        }
        report_packing(packer);
    }
    for (bool done = false; !done; report_packing(packer)) {
        if (!halite_packer_step(packer, &done, err)) {
            return false;
        }
    }
    return halite_packer_finish(packer, err);
}
