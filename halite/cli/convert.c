/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite convert */
#include "halite/ops/image/convert.h"

#include "halite/catalogue/image-file.h"
#include "halite/cli/command.h"

#define UNSET UINT32_MAX

static struct convert_request request = { .traces = (const char *[]){ NULL } };
static uint32_t target, order = UNSET;
static const char *codec;

static const struct command_option options[] = {
    { "to", "FORMAT", "halite (default), qemu (a stock stream) or raw (memory)", .number = &target,
      .choices = "halite, qemu, raw" },
    { "update-xml", .help = "make libvirt's XML name the QEMU that suits FORMAT",
      .flag = &request.update_xml },
    { "force", .help = "replace OUT if it exists", .flag = &request.force, .letter = 'f' },
    { "codec", "CODEC", "auto (default), lz4, zlib, zstd or none", .text = &codec,
      .choices = "auto, lz4, zlib, zstd, none" },
    { "level", "N", "from 1 to 12 (lz4), 9 (zlib) or 22 (zstd, auto)",
      .number = &request.pack.layout.level, .least = 1, .most = 22 },
    { "memory-block-size", "SIZE", "memory that stays together: 4k to 2M (default: 8k)",
      .size = &request.pack.layout.memory_block_bytes, .least = 1 },
    { "locality-block-size", "SIZE", "what a fault reads: 4k to 4M (default: 64k)",
      .size = &request.pack.layout.locality_block_bytes, .least = 1 },
    { "order", "ORDER", "access (default), virtual, physical or random", .number = &order,
      .choices = "access, virtual, physical, random" },
    { "trace", "FILE", "put what this trace touches first (repeatable)", .texts = &request.traces },
    { "keep-duplicates", .help = "store equal pages separately",
      .flag = &request.pack.keep_duplicates },
    { 0 },
};

static const char *find_misuse(char **operands)
{
    static struct halite_error err;
    struct halite_layout *layout = &request.pack.layout;

    request.target = target;
    request.pack.order = order == UNSET ? HALITE_ORDER_ACCESS : order;
    layout->has_codec = codec;
    while (codec && !g_str_equal(codec, halite_codec_name(layout->codec))) {
        layout->codec++;
    }
    if (target != TO_HALITE &&
        (codec || layout->level || layout->memory_block_bytes || layout->locality_block_bytes ||
         order != UNSET || *request.traces || request.pack.keep_duplicates)) {
        return "--codec, --level, --order, --trace, --keep-duplicates and the block sizes go only "
               "with --to halite";
    }
    if (request.update_xml && target == TO_RAW) {
        return "--to raw writes no XML to update";
    }
    if (*request.traces && request.pack.order != HALITE_ORDER_ACCESS) {
        return "--trace goes only with --order access";
    }
    if (is_standard_stream(operands[1]) && common.json) {
        return "--json needs standard output; name a file";
    }
    if (is_standard_stream(operands[1]) && isatty(STDOUT_FILENO)) {
        return "standard output is a terminal; name a file instead";
    }
    return halite_layout_settle(layout, &err) ? NULL : err.message;
}

static bool run(char **operands, struct halite_error *err)
{
    request.uri = common.uri;
    request.input = operands[0];
    request.output = operands[1];
    g_autoptr(json_object) result = convert_run(&request, err);

    if (result && common.json) {
        json_print(result);
    }
    return result;
}

const struct command convert_command = {
    .summary = "turn a stock save into an image, repack one, or turn it back",
    .operands = "IN OUT",
    .description =
        "Converts a saved guest. IN is a Halite image, a QEMU stream or a libvirt save\n"
        "file, compressed or not. libvirt's header and XML are kept. IN and OUT may be -.\n"
        "An incremental image, or the memory of DOMAIN@NAME, becomes self-contained.",
    .examples =
        "  halite convert --update-xml stock.save web.save\n"
        "  halite convert --trace 1.trace --trace 2.trace web.save template.save\n"
        "  halite convert --codec zstd --level 19 --locality-block-size 4M web.save small.save\n"
        "  halite convert --to qemu web.save - | ssh other 'cat > stock.save'\n"
        "  halite convert --to raw web.save web.mem",
    .options = options,
    .find_misuse = find_misuse,
    .run = run,
};
