/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* halite adopt */
#include <errno.h>
#include <sys/stat.h>

#include "halite/catalogue/image-file.h"
#include "halite/catalogue/memory.h"
#include "halite/cli/commands.h"
#include "halite/cli/options.h"
#include "halite/disk/stamp.h"
#include "halite/ops/checkpoint/take.h"
#include "halite/ops/history/cookie.h"
#include "halite/ops/history/open.h"
#include "halite/ops/history/report.h"
#include "halite/ops/merge/cleanup.h"
#include "halite/read/verify.h"
#include "halite/virt/save-file.h"

static char *spare_of(const struct history *h, const struct save_file *file, const char *target)
{
    return history_top(h, file->doc, target);
}

static void add_disks(const struct history *h, const struct save_file *file, const GPtrArray *disks,
                      struct halite_checkpoint *entry)
{
    for (guint i = 0; i < disks->len; i++) {
        const struct halite_disk *disk = disks->pdata[i];
        struct halite_disk *added =
            halite_checkpoint_add_disk(entry, disk->target, disk->capacity_bytes);

        added->digest = g_strdup(disk->digest);
        history_read_chain(h, xml_find(disk_element(file->doc, disk->target), "backingStore"),
                           added);
        for (guint j = 0; j < added->layers->len; j++) {
            struct halite_layer *layer = added->layers->pdata[j];

            layer->stamp = stamp_of(layer->path);
        }
    }
}

static const char *layer_of(const struct halite_checkpoint *checkpoint, guint at)
{
    const struct halite_disk *disk = checkpoint->disks->len ? checkpoint->disks->pdata[0] : NULL;

    return disk && at < disk->layers->len ? ((struct halite_layer *)disk->layers->pdata[at])->path
                                          : NULL;
}

/* A file does not say where it came from, but its first disk lies on that checkpoint's. */
static char *find_parent(const struct halite_catalogue *catalogue, const GPtrArray *chain)
{
    for (guint at = 1; at < chain->len; at++) {
        for (guint i = 0; i < catalogue->checkpoints->len; i++) {
            const struct halite_checkpoint *other = catalogue->checkpoints->pdata[i];

            if (halite_layer_is_same(layer_of(other, 0), halite_chain_path(chain, at))) {
                return g_strdup(other->id);
            }
        }
    }
    return NULL;
}

static void find_parents(const struct history *h)
{
    struct halite_catalogue *catalogue = h->catalogue;
    g_autofree char *target =
        history_machine(h) ? xml_text(history_machine(h), WRITABLE_DISKS "/target/@dev") : NULL;
    g_autofree char *top = target ? history_top(h, history_machine(h), target) : NULL;

    for (guint i = 0; i < catalogue->checkpoints->len; i++) {
        struct halite_checkpoint *checkpoint = catalogue->checkpoints->pdata[i];

        if (!checkpoint->parent && layer_of(checkpoint, 0)) {
            g_autoptr(GPtrArray) chain = halite_chain_probe(layer_of(checkpoint, 0));

            checkpoint->parent = find_parent(catalogue, chain);
        }
    }
    if (top && !catalogue->current) {
        g_autoptr(GPtrArray) chain = halite_chain_probe(top);

        catalogue->current = find_parent(catalogue, chain);
    }
}

/*
 * The file shows that its frozen layer was the domain's own, and so is the overlay on it that the
 * domain is on. The name only tells the first disk, which is never deleted, from later overlays.
 */
static void claim_layers(struct history *h, const struct halite_disk *disk)
{
    g_autofree char *top = history_top(h, history_machine(h), disk->target);

    if (!halite_catalogue_claim_of(h->catalogue, halite_disk_top(disk)->path)) {
        halite_catalogue_claim(h->catalogue, halite_disk_top(disk)->path)->is_original =
            !disk_has_overlay_name(halite_disk_top(disk)->path) ||
            !halite_layer_has_backing(halite_disk_top(disk)->path, NULL);
    }
    if (halite_layer_has_backing(top, halite_disk_top(disk)->path) && disk_has_overlay_name(top) &&
        !halite_catalogue_claim_of(h->catalogue, top)) {
        halite_catalogue_claim(h->catalogue, top)->target = g_strdup(disk->target);
    }
}

/* Once it has been used, by virsh restore, it holds a guest's data and is none of ours. */
static void claim_spare(struct history *h, const struct save_file *file,
                        const struct halite_disk *disk)
{
    g_autofree char *spare = spare_of(h, file, disk->target);

    if (halite_layer_has_backing(spare, halite_disk_top(disk)->path) &&
        !halite_layer_has_data(spare)) {
        halite_catalogue_claim(h->catalogue, spare);
    }
}

static void take_over_disks(struct history *h, const struct save_file *file, const GPtrArray *disks)
{
    for (guint i = 0; i < disks->len; i++) {
        const struct halite_disk *disk = disks->pdata[i];
        g_autofree char *spare = spare_of(h, file, disk->target);

        claim_layers(h, disk);
        claim_spare(h, file, disk);
        /* For as long as the file is there, should we be killed before it is removed. */
        halite_catalogue_hold(h->catalogue, file->path,
                              spare && *spare == '/' ? spare : halite_disk_top(disk)->path);
    }
}

/* What is verified is the copy, for the file may be about to go. */
static bool copy_memory(const struct history *h, const struct save_file *file,
                        struct halite_checkpoint *entry, struct halite_error *err)
{
    g_autofree char *path = halite_memory_path(h->catalogue, entry->id);
    struct halite_verify_observer observer = { 0 };
    AUTO(image_file) *image = save_file_copy(file, path, err) ? image_file_open(path, err) : NULL;

    entry->was_running = file->header->was_running;
    return (image && halite_verify(image->reader, &observer, err) &&
            memory_enter(h->catalogue, entry, path, err)) ||
           halite_fail_prefix(err, "cannot adopt %s", file->path);
}

static bool enter(struct history *h, const struct domain_request *request,
                  const struct save_file *file, struct halite_error *err)
{
    struct stat status;

    if (stat(file->path, &status) < 0) {
        return halite_fail_errno(err, errno, "cannot read %s", file->path);
    }
    uint64_t created_us =
        MIN((uint64_t)g_get_real_time(), (uint64_t)status.st_mtim.tv_sec * G_USEC_PER_SEC +
                                             (uint64_t)status.st_mtim.tv_nsec / 1000);
    AUTO(halite_checkpoint) *entry = history_new_entry(h, request, created_us, err);
    g_autoptr(GPtrArray) disks =
        entry ? cookie_disks(file->cookie, file->doc, request->trust_disks, err) : NULL;
    g_autofree char *definition = h->defined ? xml_format(h->defined) : NULL;

    if (!disks || !copy_memory(h, file, entry, err) ||
        (definition &&
         !halite_checkpoint_write(h->catalogue, entry, HALITE_DEFINITION_FILE, definition, err))) {
        return false;
    }
    add_disks(h, file, disks, entry);
    if (request->move) {
        take_over_disks(h, file, disks);
    }
    h->checkpoint = entry;
    halite_catalogue_add(h->catalogue, TAKE(entry));
    find_parents(h);
    return halite_catalogue_commit(h->catalogue, err);
}

static bool check_is_adoptable(const struct save_file *file, virConnect *connection,
                               struct halite_error *err)
{
    g_autofree char *root = halite_catalogue_root(virt_is_session(connection));
    AUTO_FREE char *real = realpath(root, NULL);

    if (real && g_str_has_prefix(file->path, real) && file->path[strlen(real)] == '/' &&
        strstr(file->path + strlen(real), "/memory/")) {
        return halite_fail(err, HALITE_INVALID, "%s is in the catalogue already", file->path);
    }
    return cookie_is_checkpoint(file->cookie) ||
           halite_fail(err, HALITE_INVALID,
                       "%s is a save, not a checkpoint: its disks have moved on without it",
                       file->path);
}

static bool adopt(const struct domain_request *request, struct halite_error *err)
{
    AUTO(save_file) *file = save_file_open(request->operands[0], err);
    g_autoptr(virConnect) connection = file ? virt_connect(request->uri, err) : NULL;
    AUTO(history) *h =
        connection && virt_require_local(connection, err) &&
                check_is_adoptable(file, connection, err)
            ? history_open_uuid(connection, file->uuid, file->name, HALITE_CHANGE, err)
            : NULL;

    if (!h || !enter(h, request, file, err)) {
        return false;
    }
    if (request->move && unlink(file->path) < 0) {
        progress_note("cannot remove %s: %s; its disks stay until you do", file->path,
                      g_strerror(errno));
    }
    cleanup_after_job(h, NULL);
    g_autoptr(json_object) result = report_start(h);

    report_checkpoint(result, h->catalogue, h->checkpoint);
    if (request->json) {
        json_print(result);
    } else {
        say("Adopted %s as %s@%s.", file->path, h->catalogue->domain, h->checkpoint->name);
    }
    return true;
}

static int run(const struct command *command, int argc, char **argv)
{
    static const struct domain_syntax syntax = { OPTION_NAME | OPTION_DESCRIPTION | OPTION_MOVE |
                                                     OPTION_TRUST_DISKS,
                                                 "FILE",
                                                 1,
                                                 1,
                                                 .guarded = true,
                                                 .run = adopt };

    return run_domain_command(command, &syntax, argc, argv);
}

const struct command adopt_command = {
    .name = "adopt",
    .summary = "bring a checkpoint file into the catalogue",
    .help = "Usage: halite adopt [OPTIONS] FILE\n\n"
            "Copies a checkpoint file into its domain's catalogue. FILE keeps working, and its\n"
            "frozen disks are never merged or deleted, unless you give --move.\n\n"
            "  --name NAME            what to call it (default: the time of FILE)\n"
            "  --description TEXT     a note for 'halite list'\n"
            "  --move                 remove FILE, and give its disks to the catalogue\n"
            "  --trust-disks          accept frozen disks that seem to have changed\n" HELP_JSON
                HELP_CONNECT "\nExample:\n"
            "  halite adopt --move --name before-upgrade before-upgrade.sav\n",
    .old_run = run,
};
