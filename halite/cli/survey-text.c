/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* `halite inspect` for people. Scripts use --json, so this may change. */
#include <inttypes.h>

#include "halite/base/util.h"
#include "halite/cli/survey-print.h"
#include "halite/text/sizes.h"

enum {
    LISTED_SPACES = 5
};

struct label {
    char text[48];
};

static struct label origin_label(struct halite_origin origin)
{
    const char *name = halite_origin_name(origin.kind);
    struct label label;

    if (origin.kind == HALITE_ORIGIN_USER || origin.kind == HALITE_ORIGIN_KERNEL) {
        snprintf(label.text, sizeof(label.text), "%s 0x%" PRIx64, name, origin.id);
    } else if (origin.kind == HALITE_ORIGIN_ACCESS && origin.id != HALITE_UNKNOWN_CPU) {
        snprintf(label.text, sizeof(label.text), "%s, vCPU %" PRIu64, name, origin.id);
    } else {
        snprintf(label.text, sizeof(label.text), "%s", name);
    }
    return label;
}

static void print_overview(const struct survey *survey)
{
    const struct halite_saved_file *file = survey->image->file;
    const struct halite_image_info *info = survey->info;
    const struct tally *all = &survey->all, *traced = &survey->by_kind[HALITE_ORIGIN_ACCESS];
    uint64_t ram = survey->ram_bytes, zero = ram - MIN(all->memory_bytes, ram);

    printf("Image        %s, format version %u", format_size(info->image_bytes).text,
           info->version);
    if (file->libvirt) {
        printf(", in a libvirt save file (%s)", halite_libvirt_format_name(file->libvirt->format));
    }
    if (info->ancestor_count) {
        printf("\nBorrows      %s from %u ancestor%s", format_size(info->borrowed_bytes).text,
               info->ancestor_count, info->ancestor_count == 1 ? "" : "s");
    }
    fputs("\nMachine      ", stdout);
    print_text(stdout, survey->machine->type);
    printf(", %zu vCPU%s, %s of device state\n", survey->machine->cpu_count,
           survey->machine->cpu_count == 1 ? "" : "s",
           format_size(survey->machine->state_body.length).text);
    printf("Memory       %s: %.1f%% zero, %.1f%% duplicate, %s stored\n", format_size(ram).text,
           100 * share_of(zero, ram), 100 * share_of(all->duplicate_bytes, ram),
           format_size(all->memory_bytes - all->duplicate_bytes).text);
    printf("Layout       %s memory blocks in %u locality blocks of about %s\n",
           format_size(info->memory_block_pages * HALITE_PAGE_BYTES).text, info->block_count,
           format_size(info->locality_block_bytes).text);
    if (traced->blocks) {
        printf("Working set  %s traced, in %s of the image\n",
               format_size(traced->memory_bytes).text, format_size(traced->stored_bytes).text);
    } else {
        puts("Working set  not traced");
    }
    if (file->compressor) {
        printf("Note         compressed with %s as a whole, so it cannot be restored lazily\n",
               file->compressor);
    }
}

static void print_ram_blocks(const struct survey *survey)
{
    printf("\n%10s %7s  %s\n", "Size", "Zero", "RAM block");
    for (size_t i = 0; i < survey->machine->block_count; i++) {
        const struct halite_ram_block *block = &survey->machine->blocks[i];
        uint64_t bytes = block->page_count * HALITE_PAGE_BYTES;

        printf("%10s %6.1f%%  ", format_size(bytes).text,
               100 * share_of(bytes - survey->data_bytes[i], bytes));
        print_text(stdout, block->name);
        putchar('\n');
    }
}

static void print_heading(const char *title)
{
    printf("\n%-24s %10s %7s %10s %7s %8s\n", title, "Memory", "Share", "In image", "Ratio",
           "Blocks");
}

static void print_tally(const struct survey *survey, const char *name, const struct tally *tally)
{
    if (tally->blocks) {
        printf("%-24s %10s %6.1f%% %10s %6.2fx %8" PRIu64 "\n", name,
               format_size(tally->memory_bytes).text,
               100 * share_of(tally->memory_bytes, survey->all.memory_bytes),
               format_size(tally->stored_bytes).text,
               share_of(tally->memory_bytes, tally->stored_bytes), tally->blocks);
    }
}

static void print_largest_spaces(const struct survey *survey)
{
    const struct origin_tally *largest[LISTED_SPACES] = { 0 };
    size_t count = 0;
    char title[48];

    for (size_t i = 0; i < survey->origin_count; i++) {
        const struct origin_tally *space = &survey->origins[i];

        if (space->origin.kind != HALITE_ORIGIN_USER &&
            space->origin.kind != HALITE_ORIGIN_KERNEL) {
            continue;
        }
        count++;
        for (size_t rank = 0; space && rank < LISTED_SPACES; rank++) {
            const struct origin_tally *holder = largest[rank];

            if (!holder || space->tally.memory_bytes > holder->tally.memory_bytes) {
                largest[rank] = space;
                space = holder;
            }
        }
    }
    if (count) {
        snprintf(title, sizeof(title), "Address space (%zu of %zu)", MIN(count, LISTED_SPACES),
                 count);
        print_heading(title);
    }
    for (size_t rank = 0; rank < LISTED_SPACES && largest[rank]; rank++) {
        print_tally(survey, origin_label(largest[rank]->origin).text, &largest[rank]->tally);
    }
}

static void print_summary(const struct survey *survey)
{
    print_overview(survey);
    print_ram_blocks(survey);
    print_heading("Codec");
    for (enum halite_codec codec = 0; codec < ARRAY_COUNT(survey->by_codec); codec++) {
        print_tally(survey, halite_codec_name(codec), &survey->by_codec[codec]);
    }
    print_heading("Order");
    for (enum halite_origin_kind kind = 0; kind < HALITE_ORIGIN_KINDS; kind++) {
        print_tally(survey, halite_origin_name(kind), &survey->by_kind[kind]);
    }
    print_largest_spaces(survey);
}

static void print_blocks(const struct survey *survey, uint32_t first, uint32_t end)
{
    printf("%8s %12s %8s %6s %10s  %-6s %s\n", "Block", "Offset", "Bytes", "Pages", "Duplicates",
           "Codec", "Origin");
    for (uint32_t i = first; i < end; i++) {
        const struct halite_block_info *block = &survey->info->blocks[i];

        printf("%8u %12" PRIu64 " %8u %6u %10u  %-6s %s\n", i, block->offset, block->bytes,
               block->page_count, block->copy_count, halite_codec_name(block->codec),
               origin_label(block->origin).text);
    }
}

static void print_address(const struct survey *survey)
{
    const struct address_answer *answer = &survey->address;
    const struct halite_ram_block *block = halite_machine_block_of(survey->machine, answer->page);

    printf("0x%" PRIx64 " is in the page at offset 0x%zx of ", answer->address,
           (answer->page - block->first_page) * HALITE_PAGE_BYTES);
    print_text(stdout, block->name);
    if (answer->block == HALITE_NO_BLOCK) {
        puts(", which is zero and not stored.");
    } else {
        puts(":");
        print_blocks(survey, answer->block, answer->block + 1);
    }
}

static void print_cost(const struct trace_cost *cost)
{
    fputs("Trace        ", stdout);
    print_text(stdout, input_name(cost->path));
    printf("\nTouches      %" PRIu64 " memory blocks, of which %" PRIu64 " are zero\n",
           cost->touches, cost->zero_touches);
    printf("Reads        %" PRIu64 " blocks, %s, in %" PRIu64 " run%s\n", cost->read.blocks,
           format_size(cost->read.stored_bytes).text, cost->runs, cost->runs == 1 ? "" : "s");
    printf("Used         %.1f%% of the %s in those blocks\n",
           100 * share_of(cost->used_bytes, cost->read.memory_bytes),
           format_size(cost->read.memory_bytes).text);
}

static void separate(unsigned *part_count)
{
    if ((*part_count)++) {
        putchar('\n');
    }
}

void survey_print_text(const struct survey *survey, bool with_blocks)
{
    unsigned part_count = 0;

    if (with_blocks) {
        separate(&part_count);
        print_blocks(survey, 0, survey->info->block_count);
    }
    if (survey->has_address) {
        separate(&part_count);
        print_address(survey);
    }
    for (size_t i = 0; i < survey->cost_count; i++) {
        separate(&part_count);
        print_cost(&survey->costs[i]);
    }
    if (!part_count) {
        print_summary(survey);
    }
}
