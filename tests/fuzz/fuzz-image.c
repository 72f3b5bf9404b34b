/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Reads an image by random access, as restores, verify and inspect do, and front to back. The
 * checksums are put right first, as someone who forges an image would, so that the decoders behind
 * them are reached. Each further preamble in the input starts a file that is offered as an
 * ancestor.
 */
#include <xxhash.h>

#include "halite/capture/parent.h"
#include "halite/cli/survey-print.h"
#include "halite/read/ancestors.h"
#include "halite/read/fd-server.h"
#include "halite/read/load.h"
#include "halite/read/verify.h"
#include "tests/fuzz/fuzz.h"

/* From docs/internals/format.md. */
enum {
    PREAMBLE_AT_ID = 24,
    PREAMBLE_AT_CHECKSUM = 40,
    AT_LENGTH = 4,
    AT_CHECKSUM = 8
};

/* The first byte of the image's id has no meaning, so it chooses what is done. */
enum {
    LEAVE_DAMAGED = 0xff,
    ALSO_INSPECT = 0x01
};

static void reseal(uint8_t *image, size_t size)
{
    struct halite_preamble preamble = { 0 };

    memcpy(preamble.id, image + PREAMBLE_AT_ID, sizeof(preamble.id));
    store_le64(image + PREAMBLE_AT_CHECKSUM, XXH3_64bits(image, PREAMBLE_AT_CHECKSUM));
    for (size_t at = HALITE_PREAMBLE_BYTES; at + HALITE_RECORD_HEADER_BYTES <= size;) {
        size_t payload = at + HALITE_RECORD_HEADER_BYTES;
        size_t length = MIN(load_le32(image + at + AT_LENGTH), size - payload);

        store_le64(image + at + AT_CHECKSUM, XXH3_64bits(image + payload, length));
        bool is_partial = memcmp(image + at, "KEPT", AT_LENGTH) == 0;

        at += halite_record_seal(image + at, &preamble, at);
        at = is_partial ? size : at;
    }
}

static void inspect(struct halite_reader *reader)
{
    struct image_file image = { .file = &(struct halite_saved_file){ 0 }, .reader = reader };
    struct halite_error err;
    g_autoptr(json_object) survey = json_object_new_object();
    g_autoptr(GString) svg = g_string_new(NULL);

    if (survey_add_summary(survey, &image, &err)) {
        survey_print_text(survey, reader, false);
        survey_add_address(survey, reader, HALITE_PAGE_BYTES, &err);
        survey_print_text(survey, reader, true);
        survey_print_json(survey, reader, true, &err);
        survey_draw_map(survey, reader, svg, &err);
    }
}

/* A restore copies to these pages without asking again. */
static bool check_pages(void *opaque, uint32_t first_page, uint32_t count, const uint8_t *bytes,
                        struct halite_error *err)
{
    const struct halite_ram_block *block = halite_machine_block_of(opaque, first_page);

    (void)err;
    require(block && count && count <= block->page_count - (first_page - block->first_page));
    (void)*(const volatile uint8_t *)(bytes + count * HALITE_PAGE_BYTES - 1);
    return true;
}

static void load(struct halite_loader *loader)
{
    struct halite_trace trace = { 0 };
    struct halite_error err;

    if (loader) {
        struct halite_installer sink = { .put = check_pages,
                                         .opaque = (void *)halite_loader_machine(loader) };

        halite_loader_run(loader, &sink, &trace, &err);
        halite_trace_clear(&trace);
        halite_loader_free(loader);
    }
}

static void read_by_index(struct halite_reader *reader, const struct halite_sources *files)
{
    __attribute__((cleanup(halite_parent_clear))) struct halite_parent parent = { 0 };
    struct halite_error err;

    if (halite_ancestors_attach(reader, files->items + 1, files->count - 1, &err)) {
        halite_verify(reader, NULL, &err);
    }
    if (halite_reader_info(reader)->ancestor_count) {
        load(halite_loader_from_reader(reader, &err));
    }
    halite_parent_read(&parent, reader, -1, &err);
}

static void split(uint8_t *bytes, size_t size, bool reseals, struct halite_sources *files)
{
    struct halite_error err;

    do {
        const uint8_t *next =
            size ? memmem(bytes + 1, size - 1, HALITE_MAGIC, HALITE_MAGIC_BYTES) : NULL;
        size_t length = next ? (size_t)(next - bytes) : size;

        if (reseals && length >= HALITE_PREAMBLE_BYTES) {
            reseal(bytes, length);
        }
        AUTO_CLOSE int fd = memory_file(bytes, length);

        require(files->items[files->count++] = halite_source_from_file(fd, 0, 0, &err));
        bytes += length;
        size -= length;
    } while (size && files->count < ARRAY_COUNT(files->items));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static bool is_silenced;
    struct halite_error err;
    AUTO_FREE uint8_t *bytes = halite_alloc(size, 1, &err);
    uint8_t choice = size >= HALITE_PREAMBLE_BYTES ? data[PREAMBLE_AT_ID] : LEAVE_DAMAGED;
    HALITE_AUTO_SOURCES files = { 0 };

    require(bytes && (is_silenced || freopen("/dev/null", "w", stdout)));
    is_silenced = true;
    memcpy(bytes, data, size);
    split(bytes, size, choice != LEAVE_DAMAGED, &files);

    AUTO(halite_reader) *reader = halite_reader_open(files.items[0], &err);
    AUTO(halite_source) *pipe =
        halite_source_from_input(halite_input_from_fd(&files.items[0]->fd), &err);

    if (reader) {
        read_by_index(reader, &files);
    }
    if (reader && choice == ALSO_INSPECT) {
        inspect(reader);
    }
    load(halite_loader_open(pipe, &err));
    return 0;
}
