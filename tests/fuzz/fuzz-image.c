/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Reads an image by random access, as restores, verify and inspect do, and front to back. The
 * checksums are put right first, as someone who forges an image would, so that the decoders behind
 * them are reached.
 */
#include <xxhash.h>

#include "halite/cli/image/survey.h"
#include "halite/format/record.h"
#include "halite/read/load.h"
#include "halite/read/verify.h"
#include "tests/fuzz/fuzz.h"

DEFINE_AUTO(halite_reader)
DEFINE_AUTO(halite_loader)
DEFINE_AUTO(halite_source)
DEFINE_AUTO(survey)

/* From docs/format.md. */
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
        at += halite_record_seal(image + at, &preamble, at);
    }
}

static void inspect(struct halite_reader *reader)
{
    struct image_file image = { .file = &(struct halite_saved_file){ 0 }, .reader = reader };
    struct halite_error err;
    AUTO(survey) *survey = survey_new(&image, &err);

    if (survey) {
        survey->has_address = survey_ask_address(survey, HALITE_PAGE_BYTES, &err);
        survey_print_text(survey, false);
        survey_print_text(survey, true);
        survey_print_json(survey, true, &err);
        survey_draw_map(survey, stdout, &err);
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

static void read_front_to_back(int fd)
{
    struct halite_trace trace = { 0 };
    struct halite_error err;
    AUTO(halite_source) *source = halite_source_from_input(halite_input_from_fd(&fd), &err);
    AUTO(halite_loader) *loader = halite_loader_open(source, &err);

    if (loader) {
        struct halite_installer sink = { check_pages, (void *)halite_loader_machine(loader) };

        halite_loader_run(loader, &sink, &trace, &err);
        halite_trace_clear(&trace);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static bool is_silenced;
    struct halite_error err;
    AUTO_FREE uint8_t *image = halite_alloc(size, 1, &err);
    uint8_t choice = size >= HALITE_PREAMBLE_BYTES ? data[PREAMBLE_AT_ID] : LEAVE_DAMAGED;

    require(image && (is_silenced || freopen("/dev/null", "w", stdout)));
    is_silenced = true;
    memcpy(image, data, size);
    if (choice != LEAVE_DAMAGED) {
        reseal(image, size);
    }
    AUTO_CLOSE int fd = memory_file(image, size);
    AUTO(halite_reader) *reader = halite_reader_open_file(fd, 0, &err);

    if (reader) {
        halite_verify(reader, NULL, &err);
    }
    if (reader && choice == ALSO_INSPECT) {
        inspect(reader);
    }
    read_front_to_back(fd);
    return 0;
}
