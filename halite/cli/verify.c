/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite verify */
#include "halite/ops/image/verify.h"

#include "halite/catalogue/image-file.h"
#include "halite/cli/command.h"
#include "halite/ops/transfer/location.h"
#include "halite/text/sizes.h"

static struct verify_request request;
static bool is_quiet;

static void print_intact(json_object *result)
{
    g_autoptr(GString) line = g_string_new(NULL);

    if (json_count(result, "image_bytes")) {
        g_string_printf(line, ", %u blocks, %s", (unsigned)json_count(result, "block_count"),
                        format_size(json_count(result, "image_bytes")).text);
    }
    JSON_FOR_EACH (disk, result, "disks") {
        g_string_append_printf(line, ", disk %s%s", json_text(disk, "target"),
                               json_is(disk, "checked_by", "digest") ? ""
                               : json_is(disk, "checked_by", "time") ? " (by size and time only)"
                                                                     : " (not checked)");
    }
    if (json_count(result, "share_percent")) {
        g_string_append_printf(line, " (a share of %u%%)", request.share_percent);
    }
    say("%s: OK%s", input_name(json_text(result, "name")), line->str);
}

static bool run(char **operands, G_GNUC_UNUSED struct halite_error *err)
{
    g_autoptr(json_object) root = json_object_new_object();
    json_object *results = json_add_array(root, "results");
    bool is_intact = true;

    request.uri = common.uri;
    for (size_t shown = 0; *operands; operands++) {
        verify_run(&request, *operands, results);
        for (json_object *result; (result = json_item(results, shown)); shown++) {
            is_intact &= json_flag(result, "intact");
            if (json_flag(result, "intact") && !is_quiet && !common.json) {
                print_intact(result);
            }
        }
    }
    if (common.json) {
        json_print(root);
    }
    return is_intact;
}

static const char *find_misuse(char **operands)
{
    for (; request.share_percent && *operands; operands++) {
        if (!location_is_named(*operands)) {
            return "--share is only for a directory or a bucket that 'halite push' has written to";
        }
    }
    return NULL;
}

static const struct command_option options[] = {
    { "no-disks", .help = "check only memory", .flag = &request.skips_disks },
    { "quiet", .help = "say nothing of intact images", .flag = &is_quiet, .letter = 'q' },
    { "share", "PERCENT", "read so much of URL, going on from where the last run ended",
      .number = &request.share_percent, .least = 1, .most = 100 },
    BWLIMIT_OPTION,
    KEY_FILE_OPTION(&request.key_file),
    { 0 },
};

const struct command verify_command = {
    .summary = "check every byte of an image or a checkpoint",
    .operands = "IMAGE|DOMAIN@NAME|URL[/DOMAIN@NAME]...",
    .description =
        "Checks every byte of a Halite image, and names up to 20 damaged blocks. For a\n"
        "checkpoint, also reads its disks as the guest would, and looks for the other files\n"
        "that a restore needs. IMAGE may be a libvirt save file, or - for standard input.\n"
        "What is at a URL is fetched and checked against its hashes. Exits 0 if all is intact.",
    .examples = "  halite verify db@before-upgrade\n"
                "  halite verify --quiet /var/lib/libvirt/qemu/save/*.save",
    .options = options,
    .find_misuse = find_misuse,
    .run = run,
};
