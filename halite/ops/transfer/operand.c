/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/transfer/operand.h"

#include "halite/ops/history/cookie.h"
#include "halite/ops/history/recorded.h"
#include "halite/ops/transfer/inventory.h"
#include "halite/remote/remote-image.h"

static bool read_checkpoint(struct operand *operand, struct halite_error *err)
{
    AUTO(halite_checkpoint) *checkpoint = halite_checkpoint_new(NULL);

    checkpoint->created_us = 0;
    checkpoint->memory = g_path_get_basename(operand->path);
    checkpoint->was_running = operand->image->file->libvirt->was_running;
    if (!operand->domain || !operand->uuid) {
        return halite_fail(err, HALITE_CORRUPT, "its XML names no domain");
    }
    if (!cookie_read(operand->cookie, operand->machine, checkpoint, err)) {
        return false;
    }
    operand->checkpoint = TAKE(checkpoint);
    return true;
}

static bool read_header(struct operand *operand, struct halite_error *err)
{
    const struct halite_libvirt_header *header = operand->image->file->libvirt;

    if (!header) {
        return !operand->history || halite_fail(err, HALITE_CORRUPT, "it lacks libvirt's header");
    }
    operand->cookie = xml_parse(header->cookie ?: "<cookie/>", err);
    operand->machine = xml_parse(header->xml, err);
    if (operand->history) {
        return operand->cookie && operand->machine;
    }
    if (operand->machine) {
        operand->domain = xml_text(operand->machine, "/domain/name");
        operand->uuid = xml_text(operand->machine, "/domain/uuid");
    }
    /* The XML of a plain save is libvirt's business. */
    return !operand->cookie || operand->is_left_over || !cookie_is_checkpoint(operand->cookie) ||
           (operand->machine && read_checkpoint(operand, err));
}

static bool take_history(struct operand *operand, struct history *h)
{
    if (!h) {
        return false;
    }
    operand->history = h;
    operand->checkpoint = h->checkpoint;
    operand->domain = g_strdup(h->catalogue->domain);
    operand->uuid = g_strdup(h->catalogue->uuid);
    if (h->checkpoint->memory) {
        operand->path = halite_memory_path(h->catalogue, h->checkpoint->memory);
    }
    return true;
}

/* It may be in a copy of a catalogue, which has its own record. */
static void find_file(struct operand *operand, const char *path)
{
    AUTO(halite_catalogue) *catalogue = halite_catalogue_around(path);
    struct halite_checkpoint *owner = catalogue ? halite_catalogue_owner(catalogue, path) : NULL;

    operand->is_left_over = catalogue && !owner;
    if (!owner) {
        operand->path = g_strdup(path);
        return;
    }
    struct history *h = g_new0(struct history, 1);

    h->catalogue = TAKE(catalogue);
    h->checkpoint = owner;
    take_history(operand, h);
}

static bool find_pushed(struct operand *operand, const char *url, const char *key_file,
                        struct halite_error *err)
{
    if (!(operand->location = location_open(url, key_file, false, err)) ||
        !(operand->manifest = location_read_manifest(operand->location, err))) {
        return false;
    }
    inventory_describe(operand->manifest);
    operand->checkpoint = operand->manifest->checkpoint;
    operand->domain = g_strdup(operand->manifest->domain);
    operand->uuid = g_strdup(operand->manifest->uuid);
    return true;
}

static bool open_pushed_image(struct operand *operand, struct halite_error *err)
{
    if (!operand->checkpoint->memory) {
        return true;
    }
    operand->image = g_new0(struct image_file, 1);
    operand->image->file = g_new0(struct halite_saved_file, 1);
    operand->image->file->fd = -1;
    operand->image->reader =
        halite_remote_image_open(&operand->location->transfer, operand->manifest, NULL, NULL, err);
    return operand->image->reader;
}

struct operand *operand_open(const char *uri, const char *key_file, const char *text, bool is_whole,
                             struct halite_error *err)
{
    AUTO(operand) *operand = g_new0(struct operand, 1);

    if (location_is_named(text)) {
        return find_pushed(operand, text, key_file, err) && open_pushed_image(operand, err)
                   ? TAKE(operand)
                   : NULL;
    }
    g_autofree char *resolved = recorded_resolve(text);

    if (!history_is_reference(resolved)) {
        find_file(operand, text);
    } else if (!take_history(operand, history_open(uri, resolved,
                                                   is_whole ? HALITE_READ : HALITE_PEEK, err))) {
        return NULL;
    }
    if (!operand->path) {
        return TAKE(operand);
    }
    operand->image = (is_whole ? image_file_open : image_file_open_index)(operand->path, err);
    if (!operand->image) {
        return NULL;
    }
    if (!read_header(operand, err) && is_whole) {
        return halite_fail_prefix_null(err, "%s", input_name(operand->path));
    }
    return TAKE(operand);
}

struct operand *operand_open_disks(const char *uri, const char *key_file, const char *text,
                                   struct halite_error *err)
{
    AUTO(operand) *operand = g_new0(struct operand, 1);
    g_autofree char *resolved = recorded_resolve(text);

    if (location_is_named(text)) {
        return find_pushed(operand, text, key_file, err) ? TAKE(operand) : NULL;
    }
    if (!history_is_reference(resolved)) {
        return operand_open(uri, key_file, text, true, err);
    }
    return take_history(operand, history_open(uri, resolved, HALITE_READ, err)) ? TAKE(operand)
                                                                                : NULL;
}

void operand_free(struct operand *operand)
{
    if (!operand) {
        return;
    }
    if (!operand->history && !operand->location) {
        halite_checkpoint_free(operand->checkpoint);
    }
    history_free(operand->history);
    image_file_free(operand->image);
    halite_manifest_free(operand->manifest);
    location_free(operand->location);
    xmlFreeDoc(operand->machine);
    xmlFreeDoc(operand->cookie);
    g_free(operand->path);
    g_free(operand->domain);
    g_free(operand->uuid);
    g_free(operand);
}
