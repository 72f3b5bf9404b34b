/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite inspect */
#include <errno.h>
#include <getopt.h>

#include "halite/base/output.h"
#include "halite/cli/about.h"
#include "halite/cli/commands.h"
#include "halite/ops/image/survey.h"
#include "halite/text/sizes.h"

DEFINE_AUTO(survey)
DEFINE_AUTO(halite_output)

struct request {
    bool json, blocks, force, has_address;
    uint64_t address;
    const char *map, *uri, *key_file;
    const char **inputs; /* The image, then traces. */
    size_t input_count;
};

static bool write_map(const struct survey *survey, const char *path, struct halite_error *err)
{
    if (is_standard_stream(path)) {
        return survey_draw_map(survey, stdout, err);
    }
    AUTO_FREE char *text = NULL;
    size_t length = 0;
    FILE *stream = open_memstream(&text, &length);
    bool is_drawn = stream && survey_draw_map(survey, stream, err);

    if (!stream || fclose(stream) != 0) {
        return halite_fail_errno(err, errno, "cannot draw the map");
    }
    AUTO(halite_output) *output = is_drawn ? halite_output_open(path, err) : NULL;

    return output && halite_write_all(halite_output_fd(output), text, length, err) &&
           halite_output_commit(output, err);
}

/* Whether anything was asked for that takes the place of the summary. */
static bool has_questions(const struct request *request)
{
    return request->blocks || request->has_address || request->input_count > 1;
}

static bool inspect_without_memory(const struct request *request, json_object *about,
                                   struct halite_error *err)
{
    if (has_questions(request) || request->map) {
        return halite_fail(err, HALITE_INVALID,
                           "%s is of a shut-off domain, so it has no memory to look into",
                           request->inputs[0]);
    }
    (request->json ? json_print : about_print_text)(about);
    return true;
}

static bool inspect(const struct request *request, struct halite_error *err)
{
    if (request->map &&
        !output_check(request->map, request->force, request->inputs, request->input_count, err)) {
        return false;
    }
    AUTO(operand) *operand = operand_open(request->uri, request->key_file, request->inputs[0],
                                          request->json && request->blocks, err);
    g_autoptr(json_object) about = operand ? about_operand(operand) : NULL;

    if (!operand || !operand->image) {
        return operand && inspect_without_memory(request, about, err);
    }
    AUTO(survey) *survey = survey_new(operand->image, err);

    if (!survey || (request->has_address && !survey_ask_address(survey, request->address, err))) {
        return halite_fail_prefix(err, "%s", input_name(request->inputs[0]));
    }
    for (size_t i = 1; i < request->input_count; i++) {
        if (!survey_ask_trace(survey, request->inputs[i], err)) {
            return false;
        }
    }
    if (request->map && !write_map(survey, request->map, err)) {
        return false;
    }
    if (request->json) {
        survey->about = about;
        return survey_print_json(survey, request->blocks, err);
    }
    if (!request->map || !is_standard_stream(request->map)) {
        if (!has_questions(request)) {
            about_print_text(about);
        }
        survey_print_text(survey, request->blocks);
    }
    return true;
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct option options[] = {
        { "json", no_argument, NULL, 'j' },          { "blocks", no_argument, NULL, 'b' },
        { "address", required_argument, NULL, 'a' }, { "trace", required_argument, NULL, 't' },
        { "map", required_argument, NULL, 'm' },     { "force", no_argument, NULL, 'f' },
        { "connect", required_argument, NULL, 'c' }, { "key-file", required_argument, NULL, 'k' },
        { "help", no_argument, NULL, 'h' },          { 0 },
    };
    struct halite_error err;
    AUTO_FREE const char **inputs = halite_alloc((size_t)argc, sizeof(*inputs), &err);
    struct request request = { .inputs = inputs, .input_count = 1 };

    if (!inputs) {
        return report_failure(&err);
    }
    for (int option; (option = getopt_long(argc, argv, ":fc:h", options, NULL)) != -1;) {
        switch (option) {
        case 'j':
            request.json = true;
            break;
        case 'b':
            request.blocks = true;
            break;
        case 'a':
            request.has_address = true;
            if (!parse_size(optarg, &request.address)) {
                return report_misuse(command, "'%s' is not an address such as 0x1f000 or 16M",
                                     optarg);
            }
            break;
        case 't':
            inputs[request.input_count++] = optarg;
            break;
        case 'm':
            request.map = optarg;
            break;
        case 'k':
            request.key_file = optarg;
            break;
        case 'c':
            request.uri = optarg;
            break;
        case 'f':
            request.force = true;
            break;
        default:
            return finish_options(command, options, option, argv);
        }
    }
    if (argc - optind != 1) {
        return report_misuse(command, "inspect takes one image");
    }
    if (request.map && is_standard_stream(request.map) &&
        (request.json || has_questions(&request))) {
        return report_misuse(command, "--map - leaves standard output no room for anything else");
    }
    inputs[0] = argv[optind];
    return inspect(&request, &err) ? EXIT_SUCCESS : report_failure(&err);
}

const struct command inspect_command = {
    .name = "inspect",
    .summary = "show what an image holds and how it is laid out",
    .help = "Usage: halite inspect [OPTIONS] IMAGE|[URL/]DOMAIN@NAME\n"
            "\n"
            "Show what a Halite image holds and how it is laid out; for a checkpoint, also its\n"
            "domain, date, parent and disks. IMAGE may be a libvirt save file, or - for\n"
            "standard input.\n"
            "\n"
            "      --json             print JSON, the stable form for scripts\n"
            "      --blocks           list the locality blocks; with --json, their pages too\n"
            "      --address ADDRESS  show the block that holds a guest-physical address\n"
            "      --trace FILE       show the reads that a trace would cost (repeatable)\n"
            "      --map FILE.svg     draw guest memory, coloured by why and where it is stored\n"
            "  -f, --force            replace the map if it exists\n"
            "      --key-file FILE    the key that the checkpoints at URL are encrypted with\n"
            "  -c, --connect URI      the libvirt that knows DOMAIN\n"
            "  -h, --help             show this help\n"
            "\n"
            "Examples:\n"
            "  halite inspect db@before-upgrade\n"
            "  halite inspect --address 0x1a2000 web.save\n"
            "  halite inspect --trace monday.trace web.save\n"
            "  halite inspect --map web.svg web.save\n"
            "  halite inspect --json web.save | jq .origins.access.memory_bytes\n",
    .old_run = run,
};
