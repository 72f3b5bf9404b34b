/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite push */
#include <sys/stat.h>

#include "halite/cli/commands.h"
#include "halite/cli/domain/disk-data.h"
#include "halite/cli/domain/options.h"
#include "halite/cli/image/progress-bar.h"
#include "halite/cli/image/sizes.h"
#include "halite/cli/transfer/departure.h"

/* The same at each push, so that the file is known again. */
static char *id_of_image(const struct image_file *image)
{
    char hex[HALITE_ID_TEXT_BYTES];

    halite_id_format(halite_reader_info(image->reader)->id, hex);
    return g_strdup_printf("%.8s-%.4s-%.4s-%.4s-%s", hex, hex + 8, hex + 12, hex + 16, hex + 20);
}

/* Gives the checkpoint of a file what one in the catalogue has. */
static bool name_file(const struct operand *operand, const char *name, struct halite_error *err)
{
    struct halite_checkpoint *checkpoint = operand->checkpoint;
    g_autoptr(GPtrArray) none = g_ptr_array_new();
    struct halite_catalogue empty = { .checkpoints = none };
    struct stat status;

    g_free(checkpoint->id);
    checkpoint->id = id_of_image(operand->image);
    checkpoint->name = name ? g_strdup(name) : g_path_get_basename(operand->path);
    if (!name && strrchr(checkpoint->name, '.') > checkpoint->name) {
        *strrchr(checkpoint->name, '.') = '\0';
    }
    if (!checkpoint->created_us && fstat(operand->image->file->fd, &status) == 0) {
        checkpoint->created_us = MAX(status.st_mtime, 0) * G_USEC_PER_SEC;
    }
    return halite_catalogue_check_name(&empty, checkpoint->name, err) ||
           halite_fail_advise(err, "--name gives it one");
}

static bool check_operand(const struct operand *operand, const char *name, struct halite_error *err)
{
    if (!operand->checkpoint) {
        return halite_fail(err, HALITE_INVALID,
                           "%s is not a checkpoint, so no disks belong to it; make one with "
                           "'halite checkpoint'",
                           input_name(operand->path));
    }
    if (!operand->history) {
        return name_file(operand, name, err);
    }
    return !name || halite_fail(err, HALITE_INVALID,
                                "a checkpoint in the catalogue keeps its name; leave out --name");
}

static void report(const struct operand *operand, const struct halite_transfer *transfer, bool json)
{
    g_autoptr(json_object) result = json_object_new_object();

    if (!json) {
        say("Pushed %s@%s to %s: %s sent.", operand->domain, operand->checkpoint->name,
            transfer->remote->url, format_size(transfer->sent_bytes).text);
        return;
    }
    json_add_text(result, "domain", operand->domain);
    json_add_text(result, "uuid", operand->uuid);
    json_add_text(result, "name", operand->checkpoint->name);
    json_add_text(result, "url", transfer->remote->url);
    json_add_number(result, "sent_bytes", transfer->sent_bytes);
    json_print(result);
}

static bool push(const struct domain_request *request, struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect(request->uri, err);
    AUTO(operand) *operand = connection && virt_require_local(connection, err)
                                 ? operand_open(request->uri, request->operands[0], true, err)
                                 : NULL;
    AUTO(halite_remote) *remote = operand && check_operand(operand, request->name, err)
                                      ? halite_remote_open(request->operands[1], true, err)
                                      : NULL;
    struct halite_transfer transfer = { remote, show_step, .resends = request->force };
    bool is_pushed = remote && depart(&transfer, connection, operand, err);

    progress_bar_clear();
    if (is_pushed) {
        report(operand, &transfer, request->json);
    }
    return is_pushed;
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = {
        OPTION_FORCE | OPTION_NAME,
        "a checkpoint and a directory",
        2,
        2,
        .guarded = true,
        .run = push,
    };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command push_command = {
    .name = "push",
    .summary = "copy a checkpoint, with its disks, to a directory",
    .help =
        "Usage: halite push [OPTIONS] DOMAIN@NAME|FILE DIRECTORY\n\n"
        "Copies a checkpoint with its disks, UEFI variables, TPM state and definition. It\n"
        "sends only what the directory lacks, and the checkpoint appears whole or not at all.\n"
        "'halite pull' fetches it on any host.\n\n"
        "  --name NAME            what to call a FILE (default: its own name)\n"
        "  --force                replace another checkpoint of that name, and send\n"
        "                         everything again, which repairs damage\n" HELP_JSON HELP_CONNECT
        "\nExample:\n"
        "  halite push db@before-upgrade /mnt/backup\n",
    .run = run,
};
