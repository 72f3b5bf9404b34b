/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The text is for people. Scripts use --json, so it may change. */
#include "halite/cli/survey-print.h"

#include <inttypes.h>

#include "halite/text/sizes.h"

enum {
    LISTED_SPACES = 5
};

static struct size_text size_of(json_object *object, const char *key)
{
    return format_size(json_count(object, key));
}

static double percent(json_object *object, const char *part, const char *whole)
{
    return 100 * share_of(json_count(object, part), json_count(object, whole));
}

static const char *plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

static char *origin_label(json_object *object)
{
    const char *name = json_text(object, "origin");

    if (*json_text(object, "root")) {
        return g_strdup_printf("%s 0x%" PRIx64, name, json_count(object, "root"));
    }
    return g_strconcat(name, *json_text(object, "vcpu") ? ", vCPU " : "", json_text(object, "vcpu"),
                       NULL);
}

static void print_overview(json_object *survey, const struct halite_machine *machine)
{
    json_object *libvirt = json_object_object_get(survey, "libvirt");
    json_object *traced =
        json_object_object_get(json_object_object_get(survey, "origins"), "access");
    size_t ancestors = json_length(json_object_object_get(survey, "ancestors"));

    printf("Image        %s, format version %s", size_of(survey, "image_bytes").text,
           json_text(survey, "format_version"));
    if (libvirt) {
        printf(", in a libvirt save file (%s)", json_text(libvirt, "format"));
    }
    putchar('\n');
    if (ancestors) {
        say("Borrows      %s from %zu ancestor%s", size_of(survey, "borrowed_bytes").text,
            ancestors, plural(ancestors));
    }
    say("Machine      %s, %zu vCPU%s, %s of device state", machine->type, machine->cpu_count,
        plural(machine->cpu_count), format_size(machine->state_body.length).text);
    say("Memory       %s: %.1f%% zero, %.1f%% duplicate, %s stored",
        size_of(survey, "ram_bytes").text, percent(survey, "zero_bytes", "ram_bytes"),
        percent(survey, "duplicate_bytes", "ram_bytes"),
        format_size(json_count(survey, "memory_bytes") - json_count(survey, "duplicate_bytes"))
            .text);
    say("Layout       %s memory blocks in %s locality blocks of about %s",
        size_of(survey, "memory_block_bytes").text, json_text(survey, "block_count"),
        size_of(survey, "locality_block_bytes").text);
    if (json_count(traced, "block_count")) {
        say("Working set  %s traced, in %s of the image", size_of(traced, "memory_bytes").text,
            size_of(traced, "stored_bytes").text);
    } else {
        say("Working set  not traced");
    }
    if (*json_text(survey, "compressor")) {
        say("Note         compressed with %s as a whole, so it cannot be restored lazily",
            json_text(survey, "compressor"));
    }
}

static void print_heading(const char *title)
{
    printf("\n%-24s %10s %7s %10s %7s %8s\n", title, "Memory", "Share", "In image", "Ratio",
           "Blocks");
}

static void print_tally(json_object *survey, const char *name, json_object *tally)
{
    uint64_t bytes = json_count(tally, "memory_bytes");

    if (json_count(tally, "block_count")) {
        say("%-24s %10s %6.1f%% %10s %6.2fx %8s", name, format_size(bytes).text,
            100 * share_of(bytes, json_count(survey, "memory_bytes")),
            size_of(tally, "stored_bytes").text, share_of(bytes, json_count(tally, "stored_bytes")),
            json_text(tally, "block_count"));
    }
}

static void print_tallies(json_object *survey, const char *title, const char *key)
{
    struct json_object_iter each;

    print_heading(title);
    json_object_object_foreachC(json_object_object_get(survey, key), each)
    {
        print_tally(survey, each.key, each.val);
    }
}

static int largest_first(const void *left, const void *right)
{
    uint64_t a = json_count(*(json_object *const *)left, "memory_bytes");
    uint64_t b = json_count(*(json_object *const *)right, "memory_bytes");

    return (a < b) - (a > b);
}

/* Names come from the machine, because JSON has lost those of their bytes that are not UTF-8. */
static void print_summary(json_object *survey, const struct halite_machine *machine)
{
    json_object *spaces = json_object_object_get(survey, "address_spaces");
    size_t listed = MIN(json_length(spaces), LISTED_SPACES);
    g_autofree char *title =
        g_strdup_printf("Address space (%zu of %zu)", listed, json_length(spaces));

    print_overview(survey, machine);
    printf("\n%10s %7s  %s\n", "Size", "Zero", "RAM block");
    JSON_FOR_EACH (block, survey, "ram_blocks") {
        say("%10s %6.1f%%  %s", size_of(block, "bytes").text, percent(block, "zero_bytes", "bytes"),
            machine->blocks[block_index].name);
    }
    print_tallies(survey, "Codec", "codecs");
    print_tallies(survey, "Order", "origins");
    if (listed) {
        print_heading(title);
        json_object_array_sort(spaces, largest_first);
    }
    for (size_t i = 0; i < listed; i++) {
        g_autofree char *label = origin_label(json_item(spaces, i));

        print_tally(survey, label, json_item(spaces, i));
    }
}

static void print_blocks(const struct halite_reader *reader, uint32_t first, uint32_t count)
{
    printf("%8s %12s %8s %6s %10s  %-6s %s\n", "Block", "Offset", "Bytes", "Pages", "Duplicates",
           "Codec", "Origin");
    for (uint32_t i = first; i < first + count; i++) {
        g_autoptr(json_object) block = json_object_new_object();

        survey_add_block(block, reader, i);
        g_autofree char *label = origin_label(block);

        printf("%8u %12s %8s %6s %10s  %-6s %s\n", i, json_text(block, "offset"),
               json_text(block, "stored_bytes"), json_text(block, "page_count"),
               json_text(block, "duplicate_count"), json_text(block, "codec"), label);
    }
}

static void print_address(json_object *answer, const struct halite_reader *reader)
{
    json_object *block = json_object_object_get(answer, "block");

    say("0x%" PRIx64 " is in the page at offset 0x%" PRIx64 " of %s%s",
        json_count(answer, "address"), json_count(answer, "offset"), json_text(answer, "ram_block"),
        block ? ":" : ", which is zero and not stored.");
    if (block) {
        print_blocks(reader, (uint32_t)json_count(block, "number"), 1);
    }
}

static void print_cost(json_object *cost)
{
    say("Trace        %s", input_name(json_text(cost, "file")));
    say("Touches      %s memory blocks, of which %s are zero", json_text(cost, "touches"),
        json_text(cost, "zero_touches"));
    say("Reads        %s blocks, %s, in %s run%s", json_text(cost, "block_count"),
        size_of(cost, "stored_bytes").text, json_text(cost, "runs"),
        plural(json_count(cost, "runs")));
    say("Used         %.1f%% of the %s in those blocks",
        percent(cost, "used_bytes", "memory_bytes"), size_of(cost, "memory_bytes").text);
}

void survey_print_text(json_object *survey, const struct halite_reader *reader, bool with_blocks)
{
    json_object *answer = json_object_object_get(survey, "address");
    const char *gap = ""; /* Before the next part. */

    if (with_blocks) {
        print_blocks(reader, 0, halite_reader_info(reader)->block_count);
        gap = "\n";
    }
    if (answer) {
        fputs(gap, stdout);
        print_address(answer, reader);
        gap = "\n";
    }
    JSON_FOR_EACH (cost, survey, "trace_costs") {
        fputs(gap, stdout);
        print_cost(cost);
        gap = "\n";
    }
    if (!*gap) {
        print_summary(survey, halite_reader_machine(reader));
    }
}

bool survey_print_json(json_object *survey, struct halite_reader *reader, bool with_blocks,
                       struct halite_error *err)
{
    if (!with_blocks) {
        json_print(survey);
        return true;
    }
    /* Every page would not fit in memory as JSON, so blocks go in one by one before the last }. */
    const char *text = json_format(survey, true);

    fwrite(text, 1, strlen(text) - strlen("\n}"), stdout);
    fputs(",\n  \"blocks\": [", stdout);
    for (uint32_t i = 0; i < halite_reader_info(reader)->block_count; i++) {
        g_autoptr(json_object) block = json_object_new_object();

        survey_add_block(block, reader, i);
        if (!survey_add_pages(block, reader, i, err)) {
            return false;
        }
        printf("%s\n    %s", i ? "," : "", json_format(block, false));
    }
    puts("\n  ]\n}");
    return true;
}
