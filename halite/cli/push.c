/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite push */
#include <sys/stat.h>

#include "halite/cli/commands.h"
#include "halite/cli/options.h"
#include "halite/cli/progress-bar.h"
#include "halite/ops/transfer/push.h"
#include "halite/text/sizes.h"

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
    if (location_is_named(request->operands[0])) {
        return halite_fail(err, HALITE_INVALID,
                           "name the checkpoint first, and then where it goes; one that has been "
                           "pushed must be pulled before it can go elsewhere");
    }
    g_autoptr(virConnect) connection = virt_connect(request->uri, err);
    AUTO(operand) *operand = connection && virt_require_local(connection, err)
                                 ? operand_open(request->uri, NULL, request->operands[0], true, err)
                                 : NULL;
    AUTO(location) *location =
        operand && check_operand(operand, request->name, err)
            ? location_open(request->operands[1], request->key_file, true, err)
            : NULL;

    if (!location) {
        return false;
    }
    location->transfer.resends = request->force;
    bool is_pushed = push_checkpoint(location, connection, operand, err);

    progress_bar_clear();
    if (!is_pushed) {
        return false;
    }
    report(operand, &location->transfer, request->json);
    return true;
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = {
        OPTION_FORCE | OPTION_NAME | OPTION_KEY_FILE,
        "a checkpoint, and a directory or a URL",
        2,
        2,
        .guarded = true,
        .run = push,
    };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command push_command = {
    .name = "push",
    .summary = "copy a checkpoint, with its disks, to a directory or to S3",
    .help =
        "Usage: halite push [OPTIONS] DOMAIN@NAME|FILE URL\n\n"
        "Copies a checkpoint with its disks, UEFI variables, TPM state and definition to URL,\n"
        "which is a directory or s3://BUCKET/PATH. It sends only what is missing there, and\n"
        "the checkpoint appears whole or not at all. 'halite pull' fetches it on any host.\n"
        "For S3, the AWS_* variables and profiles apply, as for the AWS CLI.\n\n"
        "  --name NAME            what to call a FILE (default: its own name)\n"
        "  --force                replace another checkpoint of that name, and send\n"
        "                         everything again, which repairs all damage at once\n"
        "  --key-file FILE        encrypt with this key, from 'openssl rand -hex 32'\n" HELP_JSON
            HELP_CONNECT "\nExamples:\n"
        "  halite push db@before-upgrade /mnt/backup\n"
        "  halite push --key-file fleet.key db@before-upgrade s3://fleet/parked\n",
    .old_run = run,
};
