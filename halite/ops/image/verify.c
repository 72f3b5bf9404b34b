/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/image/verify.h"

#include <errno.h>

#include "halite/catalogue/integrity.h"
#include "halite/catalogue/read-only.h"
#include "halite/catalogue/suspects.h"
#include "halite/convert/lineage.h"
#include "halite/ops/image/rotation.h"
#include "halite/ops/transfer/inventory.h"
#include "halite/ops/transfer/operand.h"
#include "halite/read/verify.h"
#include "halite/remote/share.h"
#include "halite/virt/preflight.h"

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

    if (check->damage_count++ < LISTED_DAMAGE) {
        progress_note("%s: %s", check->name, damage->message);
    }
}

static bool verify_memory(const struct image_file *image, const char *name, json_object *result,
                          struct halite_error *err)
{
    struct check check = { .name = name };
    struct halite_verify_observer observer = { report_damage, show_verifying, &check };
    const struct halite_image_info *info = halite_reader_info(image->reader);
    bool is_intact = halite_verify(image->reader, &observer, err);

    json_add_number(result, "image_bytes", info->image_bytes);
    json_add_number(result, "block_count", info->block_count);
    json_add_number(result, "damaged_block_count", check.damage_count);
    /* The library's message would name the first block again. */
    if (!is_intact && check.damage_count) {
        halite_error_set(err, err->code, "%u of %u blocks cannot be used", check.damage_count,
                         info->block_count);
    }
    return is_intact;
}

static void add_disk(json_object *entry, const char *target, const char *checked_by,
                     const struct halite_error *failure)
{
    json_add_text(entry, "target", target);
    json_add_text(entry, "checked_by", checked_by);
    json_add_text(entry, "error", failure ? failure->message : NULL);
}

static bool verify_disk(const struct operand *operand, const struct halite_disk *disk,
                        const char *name, json_object *entry, struct halite_error *err)
{
    const struct history *h = operand->history;
    bool is_intact = h ? integrity_check_disk(h->catalogue, h->checkpoint, disk, CHECK_ALL, err)
                       : disk_data_check(disk, CHECK_ALL, err);
    bool is_unchecked = !is_intact && !disk->digest && err->code == HALITE_UNSUPPORTED;

    add_disk(entry, disk->target,
             is_unchecked   ? NULL
             : disk->digest ? "digest"
                            : "time",
             is_intact ? NULL : err);
    if (is_unchecked) {
        progress_note("%s: disk %s is not checked: %s", name, disk->target, err->message);
    }
    return is_intact || is_unchecked || halite_fail_prefix(err, "disk %s", disk->target);
}

/* The first failure is the result's; each is reported as it is found. */
static void add_failure(json_object *result, const char *name, struct halite_error *err)
{
    if (name) {
        halite_error_prefix(err, "%s", name);
    }
    if (json_flag(result, "intact")) {
        json_add_flag(result, "intact", false);
        json_add_text(result, "error", err->message);
    }
    progress_note("%s", err->message);
}

static json_object *add_result(json_object *results, const char *name)
{
    json_object *result = json_append_object(results);

    json_add_text(result, "name", name);
    json_add_flag(result, "intact", true);
    json_add_null(result, "error");
    json_add_array(result, "disks");
    return result;
}

static void record_memory(const struct operand *operand, bool is_intact)
{
    const struct history *h = operand->history;

    if (!is_intact) {
        halite_suspects_add_image(operand->path);
    } else if (h) {
        halite_suspects_remove(h->catalogue, h->checkpoint, NULL);
    }
}

/* A plain save need not be meant for this host. */
static bool verify_needs(const struct operand *operand, const char *name, struct halite_error *err)
{
    if (!operand->machine || operand->is_left_over ||
        preflight_check_read_only(operand->history ? operand->history->connection : NULL,
                                  operand->machine, "a restore", err)) {
        return true;
    }
    if (!operand->checkpoint) {
        progress_note("%s: on this host, %s", name, err->message);
    }
    return !operand->checkpoint;
}

/* In a catalogue, what remains of a deleted checkpoint is in its place, and is no failure. */
static bool is_partial(const char *path)
{
    AUTO(halite_catalogue) *catalogue = halite_catalogue_around(path);
    struct halite_kinship kinship;

    return catalogue && halite_lineage_read(path, &kinship, IGNORE_ERROR) && kinship.is_partial;
}

static void verify_partial_image(const char *path, json_object *result)
{
    struct halite_error err;
    AUTO_CLOSE int fd = input_open(path, &err);
    AUTO(halite_source) *source = fd < 0 ? NULL : halite_source_from_file(fd, 0, 0, &err);
    uint32_t count = 0;

    if (!source || !halite_verify_partial_image(source, &count, &err)) {
        add_failure(result, path, &err);
        halite_suspects_add_image(path);
        return;
    }
    json_add_number(result, "image_bytes", source->bytes);
    json_add_number(result, "block_count", count);
    json_add_number(result, "damaged_block_count", 0);
}

static void verify(const struct verify_request *request, const char *text, json_object *result)
{
    const char *name = input_name(text);
    struct halite_error err;
    AUTO(operand) *operand = operand_open(request->uri, NULL, text, true, &err);
    json_object *disks = json_object_object_get(result, "disks");

    if (!operand) {
        add_failure(result, NULL, &err);
        return;
    }
    if (operand->image) {
        bool is_intact = verify_memory(operand->image, name, result, &err);

        record_memory(operand, is_intact);
        if (!is_intact) {
            add_failure(result, name, &err);
        }
    }
    if (request->skips_disks) {
        return;
    }
    for (guint i = 0; operand->checkpoint && i < operand->checkpoint->disks->len; i++) {
        if (!verify_disk(operand, operand->checkpoint->disks->pdata[i], name,
                         json_append_object(disks), &err)) {
            add_failure(result, name, &err);
        }
    }
    if (!verify_needs(operand, name, &err) ||
        (operand->history &&
         !read_only_check(operand->history->catalogue, operand->checkpoint, CHECK_ALL, &err))) {
        add_failure(result, name, &err);
    }
}

/* Returns whether all that was due has been judged, as intact or not. */
static bool verify_pushed(const struct verify_request *request, struct location *location,
                          const char *label, json_object *results)
{
    g_autofree char *name = g_strconcat(location->plain->url, "/", label, NULL);
    json_object *result = add_result(results, name);
    struct halite_error err;
    AUTO(halite_manifest) *manifest = halite_reference_read(&location->transfer, label, &err);

    bool is_judged = manifest || halite_is_lost(&err);

    if (!manifest) {
        add_failure(result, NULL, &err);
    }
    if (request->share_percent) {
        json_add_number(result, "share_percent", request->share_percent);
    }
    for (guint i = 0; manifest && i < manifest->parts->len; i++) {
        const struct halite_part *part = manifest->parts->pdata[i];

        if (request->skips_disks && halite_part_is_disk(part)) {
            continue;
        }
        bool is_intact = inventory_verify_part(location, part, &err);

        if (part->kind == HALITE_PART_DISK) {
            add_disk(json_append_object(json_object_object_get(result, "disks")), part->name,
                     "digest", is_intact ? NULL : &err);
        }
        if (!is_intact) {
            is_judged &= halite_is_lost(&err) || err.os_errno == EIO;
            add_failure(result, name, &err);
        }
    }
    return is_judged;
}

static void verify_location(const struct verify_request *request, const char *text,
                            json_object *results)
{
    struct halite_error err;
    AUTO(location) *location = location_open(text, request->key_file, false, &err);
    const char *selection = location ? location->full_name ?: request->domain : NULL;
    g_autoptr(GPtrArray) labels = location ? location_choose(location, selection, &err) : NULL;
    unsigned first = labels ? rotation_read(location->plain->url, selection) : 0;
    unsigned count = request->share_percent ?: HALITE_SHARE_SLOTS;
    AUTO(halite_share) *share =
        labels ? halite_share_new(&location->transfer, first, count, &err) : NULL;
    bool is_judged = true;

    if (!share) {
        add_failure(add_result(results, text), NULL, &err);
        return;
    }
    location->transfer.share = share;
    FOR_EACH (const char, label, labels) {
        is_judged &= verify_pushed(request, location, label, results);
    }
    if (!location->full_name && !inventory_verify_index(location, &err)) {
        add_failure(add_result(results, text), NULL, &err);
    }
    /* Damage must not hold the rotation up. It has been noted, and so is read by every run. */
    if (request->share_percent && is_judged &&
        !rotation_write(location->plain->url, selection, (first + count) % HALITE_SHARE_SLOTS,
                        &err)) {
        add_failure(add_result(results, text), NULL, &err);
    }
}

void verify_run(const struct verify_request *request, const char *operand, json_object *results)
{
    if (location_is_named(operand)) {
        verify_location(request, operand, results);
    } else if (is_partial(operand)) {
        verify_partial_image(operand, add_result(results, operand));
    } else {
        verify(request, operand, add_result(results, operand));
    }
}
