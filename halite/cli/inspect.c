/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite inspect */
#include "halite/base/output.h"
#include "halite/cli/command.h"
#include "halite/cli/progress-bar.h"
#include "halite/cli/survey-print.h"
#include "halite/text/sizes.h"

#define NO_ADDRESS UINT64_MAX

static bool blocks, force;
static uint64_t address = NO_ADDRESS;
static const char *map, *key_file;
static const char *const *traces;

static void print_member(const char *title, json_object *object, const char *key)
{
    if (*json_text(object, key)) {
        say("%-12s %s", title, json_text(object, key));
    }
}

static void print_disk(json_object *disk)
{
    json_object *layers = json_object_object_get(disk, "layers");

    say("Disk         %s, %s%s", json_text(disk, "target"),
        format_size(json_count(disk, "capacity_bytes")).text,
        *json_text(disk, "digest") ? "" : ", without a digest");
    for (size_t i = 0; i < json_length(layers); i++) {
        const char *path = json_text(json_item(layers, i), "path");

        say("               %s%s", i ? "on " : "", *path ? path : "an image on the network");
    }
}

static void print_about(json_object *about)
{
    json_object *checkpoint = json_object_object_get(about, "checkpoint");

    print_member("Domain", about, "domain");
    print_member("UUID", about, "uuid");
    if (!checkpoint) {
        return;
    }
    print_member("Checkpoint", checkpoint, "name");
    print_member("Description", checkpoint, "description");
    print_member("Date", checkpoint, "created");
    print_member("Parent", checkpoint, "parent");
    print_member("State", checkpoint, "state");
    JSON_FOR_EACH (disk, checkpoint, "disks") {
        print_disk(disk);
    }
    JSON_FOR_EACH (target, checkpoint, "left_out") {
        say("Disk         %s, left out", json_object_get_string(target));
    }
}

static bool write_map(json_object *survey, struct halite_reader *reader, struct halite_error *err)
{
    g_autoptr(GString) svg = g_string_new(NULL);

    if (!survey_draw_map(survey, reader, svg, err)) {
        return false;
    }
    if (is_standard_stream(map)) {
        fputs(svg->str, stdout);
        return true;
    }
    return halite_output_store(map, svg->str, svg->len, err);
}

/* Whether anything was asked for that takes the place of the summary. */
static bool has_questions(void)
{
    return blocks || address != NO_ADDRESS || traces;
}

static bool print_survey(const struct image_file *image, const char *name, json_object *survey,
                         struct halite_error *err)
{
    if (!survey_add_summary(survey, image, err) ||
        (address != NO_ADDRESS && !survey_add_address(survey, image->reader, address, err))) {
        return halite_fail_prefix(err, "%s", input_name(name));
    }
    for (const char *const *trace = traces; trace && *trace; trace++) {
        if (!survey_add_trace(survey, image->reader, *trace, err)) {
            return false;
        }
    }
    progress_bar_clear();
    if (map && !write_map(survey, image->reader, err)) {
        return false;
    }
    if (common.json) {
        return survey_print_json(survey, image->reader, blocks, err);
    }
    if (!map || !is_standard_stream(map)) {
        if (!has_questions()) {
            print_about(survey);
        }
        survey_print_text(survey, image->reader, blocks);
    }
    return true;
}

static bool run(char **operands, struct halite_error *err)
{
    if (map &&
        (!output_check(map, true, traces, traces ? g_strv_length((char **)traces) : 0, err) ||
         !output_check(map, force, (const char *const *)operands, 1, err))) {
        return false;
    }
    AUTO(operand) *operand =
        operand_open(common.uri, key_file, operands[0], common.json && blocks, err);
    g_autoptr(json_object) about = operand ? survey_new(operand) : NULL;

    if (!operand || operand->image) {
        return operand && print_survey(operand->image, operands[0], about, err);
    }
    if (has_questions() || map) {
        return halite_fail(err, HALITE_INVALID,
                           "%s is of a shut-off domain, so it has no memory to look into",
                           operands[0]);
    }
    return command_print(g_steal_pointer(&about), print_about);
}

static const char *find_misuse(G_GNUC_UNUSED char **operands)
{
    return map && is_standard_stream(map) && (common.json || has_questions())
               ? "--map - needs standard output for itself; name a file, or leave the other "
                 "options out"
               : NULL;
}

static const struct command_option options[] = {
    { "blocks", .help = "list the locality blocks; with --json, their pages too", .flag = &blocks },
    { "address", "ADDRESS", "show the block that holds a guest-physical address",
      .size = &address },
    { "trace", "FILE", "show the reads that a trace would cost (repeatable)", .texts = &traces },
    { "map", "FILE.svg", "draw guest memory, coloured by why and where it is stored",
      .text = &map },
    { "force", .help = "replace the map if it exists", .flag = &force, .letter = 'f' },
    KEY_FILE_OPTION(&key_file),
    { 0 },
};

const struct command inspect_command = {
    .summary = "show what an image holds and how it is laid out",
    .operands = "IMAGE|[URL/]DOMAIN@NAME",
    .description =
        "Shows what a Halite image holds and how it is laid out; for a checkpoint, also its\n"
        "domain, date, parent and disks. IMAGE may be a libvirt save file, or - for\n"
        "standard input.",
    .examples = "  halite inspect db@before-upgrade\n"
                "  halite inspect --address 0x1a2000 web.save\n"
                "  halite inspect --trace monday.trace web.save\n"
                "  halite inspect --map web.svg web.save\n"
                "  halite inspect --json web.save | jq .origins.access.memory_bytes",
    .options = options,
    .find_misuse = find_misuse,
    .run = run,
};
