/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite verify */
#include "halite/read/verify.h"

#include <getopt.h>

#include "halite/base/util.h"
#include "halite/cli/commands.h"
#include "halite/cli/image/image-file.h"
#include "halite/cli/image/progress-bar.h"
#include "halite/cli/image/sizes.h"

enum {
    LISTED_DAMAGE = 20
};

struct check {
    const char *name;
    unsigned damage_count;
};

static void report_damage(void *opaque, const struct halite_error *damage)
{
    struct check *check = opaque;
    struct halite_error err = *damage;

    if (check->damage_count++ < LISTED_DAMAGE) {
        halite_error_prefix(&err, "%s", check->name);
        progress_bar_clear();
        report_failure(&err);
    }
}

static bool report_progress(void *opaque, uint64_t done_bytes, uint64_t total_bytes)
{
    (void)opaque;
    progress_bar_draw("Verifying", done_bytes, total_bytes);
    return true;
}

static bool verify(const char *path, bool quiet, struct halite_error *err)
{
    struct check check = { .name = input_name(path) };
    struct halite_verify_observer observer = { report_damage, report_progress, &check };
    AUTO(image_file) *image = image_file_open(path, err);

    if (!image) {
        return false;
    }
    const struct halite_image_info *info = halite_reader_info(image->reader);
    bool is_intact = halite_verify(image->reader, &observer, err);

    progress_bar_clear();
    if (!is_intact) {
        /* The library's message would name the first block again. */
        if (check.damage_count) {
            halite_error_set(err, err->code, "%u of %u blocks cannot be used", check.damage_count,
                             info->block_count);
        }
        return halite_fail_prefix(err, "%s", check.name);
    }
    if (!quiet) {
        print_text(stdout, check.name);
        printf(": OK, %u blocks, %s\n", info->block_count, format_size(info->image_bytes).text);
    }
    return true;
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct option options[] = {
        { "quiet", no_argument, NULL, 'q' },
        { "help", no_argument, NULL, 'h' },
        { 0 },
    };
    int status = EXIT_SUCCESS;
    bool quiet = false;

    for (int option; (option = getopt_long(argc, argv, ":qh", options, NULL)) != -1;) {
        if (option != 'q') {
            return finish_options(command, options, option, argv);
        }
        quiet = true;
    }
    if (optind == argc) {
        return report_misuse(command, "verify needs an image");
    }
    for (int i = optind; i < argc; i++) {
        struct halite_error err;

        if (!verify(argv[i], quiet, &err)) {
            status = report_failure(&err);
        }
    }
    return status;
}

const struct command verify_command = {
    .name = "verify",
    .summary = "check every byte of an image",
    .help = "Usage: halite verify [OPTIONS] IMAGE...\n"
            "\n"
            "Check every byte of a Halite image, and name up to 20 damaged blocks. IMAGE may\n"
            "be a libvirt save file, or - for standard input. Exits with 0 if all are intact.\n"
            "\n"
            "  -q, --quiet  say nothing of intact images\n"
            "  -h, --help   show this help\n"
            "\n"
            "Examples:\n"
            "  halite verify web.save\n"
            "  halite verify --quiet /var/lib/libvirt/qemu/save/*.save\n",
    .run = run,
};
