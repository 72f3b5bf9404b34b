/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/restore/old-state.h"

#include "halite/disk/qemu-img.h"
#include "halite/text/sizes.h"
#include "halite/virt/firmware.h"

#define NAME_PREFIX "before-restore-"
/* No overlay can stand in for these. Their files stay as they are. */
#define UNFREEZABLE                                                                                \
    "shareable | transient | .//encryption | source/slices | self::*[@device = 'lun']"

static const struct halite_checkpoint *current_of(const struct history *h)
{
    return h->catalogue ? halite_catalogue_find(h->catalogue, h->catalogue->current) : NULL;
}

static char *read_current(const struct history *h, const char *name)
{
    struct halite_error ignored; /* It need not have that file. */

    return current_of(h) ? halite_checkpoint_read(h->catalogue, current_of(h), name, &ignored)
                         : NULL;
}

static const char *last_overlay(const struct halite_catalogue *catalogue, const char *target)
{
    FOR_EACH (const struct halite_claim, claim, catalogue->claims) {
        if (!claim->is_original && !claim->is_detached && g_strcmp0(claim->target, target) == 0 &&
            access(claim->path, F_OK) == 0) {
            return claim->path;
        }
    }
    return NULL;
}

static xmlDoc *describe_forgotten(const struct history *h, xmlDoc *fallback)
{
    g_autofree char *text = read_current(h, HALITE_DEFINITION_FILE);
    xmlDoc *doc = (text ? xml_parse(text, IGNORE_ERROR) : NULL) ?: xmlCopyDoc(fallback, 1);

    XML_FOR_EACH (element, doc, WRITABLE_DISKS) {
        g_autofree char *target = xml_text(element, "target/@dev");
        struct halite_layer top = { .path = (char *)last_overlay(h->catalogue, target),
                                    .format = "qcow2" };
        g_autoptr(GPtrArray) layers = g_ptr_array_new();

        g_ptr_array_add(layers, &top);
        if (top.path) {
            disk_element_set_chain(element, layers);
            xml_remove(element, "backingStore");
        } else {
            xml_remove(element, ".");
        }
    }
    return doc;
}

xmlDoc *old_state_describe(const struct history *h, xmlDoc *fallback, struct halite_error *err)
{
    if (h->live) {
        return xml_of_domain(h->domain, VIR_DOMAIN_XML_MIGRATABLE, err);
    }
    return h->defined ? xmlCopyDoc(h->defined, 1) : describe_forgotten(h, fallback);
}

bool old_state_is_new_firmware(const struct history *h, const char *firmware)
{
    g_autofree char *known = read_current(h, HALITE_FIRMWARE_FILE);
    g_autoptr(json_object) state = json_tokener_parse(firmware);
    json_object *tpm = json_object_object_get(state, "tpm");

    return g_strcmp0(firmware, known) != 0 &&
           (json_object_object_get(state, "variables") || (tpm && json_object_object_length(tpm)));
}

bool old_state_has_firmware(const struct history *h, xmlDoc *machine)
{
    struct halite_error ignored; /* The restore fails on that too, before it changes anything. */
    g_autofree char *firmware = firmware_export(h->connection, machine, &ignored);

    return firmware && old_state_is_new_firmware(h, firmware);
}

/* Whether the disk is an overlay that has never been written, on that of the current checkpoint. */
static bool is_unchanged(const struct history *h, const char *target, const char *top)
{
    const struct halite_checkpoint *current = current_of(h);
    const struct halite_disk *disk = current ? disks_find(current->disks, target) : NULL;
    AUTO(halite_layer_file) *file = halite_layer_file_read(top, IGNORE_ERROR);

    return file && disk && halite_layer_is_same(file->backing, halite_disk_top(disk)->path) &&
           file->capacity_bytes == disk->capacity_bytes && !halite_layer_has_data(top);
}

bool old_state_is_unchanged(const struct history *h, const char *const *skipped)
{
    const struct halite_checkpoint *current = current_of(h);

    XML_FOR_EACH (element, current ? h->defined : NULL, WRITABLE_DISKS) {
        g_autofree char *target = xml_text(element, "target/@dev");
        g_autofree char *top = disk_element_path(h->connection, element);

        if (!(skipped && g_strv_contains(skipped, target)) &&
            !(top && is_unchanged(h, target, top))) {
            return false;
        }
    }
    return current;
}

static bool is_switched(const struct halite_intent *intent, const char *target)
{
    FOR_EACH (const struct halite_switch, change, intent->switches) {
        if (g_str_equal(change->target, target)) {
            return true;
        }
    }
    return false;
}

/* Not a disk that the restored guest goes on with, nor a file of the user's that it only lacks. */
static bool is_to_be_frozen(const struct history *h, xmlNode *element, const char *target,
                            const char *top, xmlDoc *destination)
{
    const struct halite_claim *claim = halite_catalogue_claim_of(h->catalogue, top);
    bool is_overlay = claim && !claim->is_original;

    if (!top || *top != '/' || access(top, F_OK) < 0) {
        return false;
    }
    return is_switched(&h->catalogue->intent, target)
               ? is_overlay || !xml_find(element, UNFREEZABLE)
               : is_overlay && !disk_element(destination, target);
}

/* Returns whether any of them has changed. */
static bool add_disks(const struct history *h, xmlDoc *machine, xmlDoc *destination,
                      struct halite_checkpoint *checkpoint)
{
    bool has_changed = false;

    XML_FOR_EACH (element, machine, WRITABLE_DISKS) {
        g_autofree char *target = xml_text(element, "target/@dev");
        g_autofree char *top = disk_element_path(h->connection, element);

        if (is_to_be_frozen(h, element, target, top, destination)) {
            history_read_chain(h, element, halite_checkpoint_add_disk(checkpoint, target, 0));
            has_changed |= !is_unchanged(h, target, top);
        } else {
            g_ptr_array_add(checkpoint->left_out, g_steal_pointer(&target));
        }
    }
    return has_changed;
}

static bool freeze(struct halite_catalogue *catalogue, struct halite_disk *disk,
                   struct halite_error *err)
{
    const struct halite_layer *top = disk->layers->pdata[0];

    if (!qemu_img_capacity(top, &disk->capacity_bytes, err)) {
        return false;
    }
    halite_catalogue_claim_top(catalogue, top->path, disk->target);
    return halite_layer_sync(top->path, err);
}

bool old_state_keep(struct history *h, xmlDoc *machine, const char *firmware, xmlDoc *destination,
                    struct halite_error *err)
{
    struct halite_catalogue *catalogue = h->catalogue;
    g_autofree char *name = history_name_from_time(h, NAME_PREFIX, g_get_real_time(), "");
    AUTO(halite_checkpoint) *checkpoint = halite_checkpoint_new(name);
    g_autofree char *definition = xml_format(machine);

    if (!add_disks(h, machine, destination, checkpoint) &&
        !old_state_is_new_firmware(h, firmware)) {
        return true;
    }
    FOR_EACH (struct halite_disk, disk, checkpoint->disks) {
        if (!freeze(catalogue, disk, err)) {
            return false;
        }
    }
    if (!halite_checkpoint_write(catalogue, checkpoint, HALITE_DEFINITION_FILE, definition, err) ||
        !halite_checkpoint_write(catalogue, checkpoint, HALITE_FIRMWARE_FILE, firmware, err)) {
        return false;
    }
    history_stamp_layers(checkpoint);
    checkpoint->parent = g_strdup(catalogue->current);
    catalogue->intent.kept = g_strdup(checkpoint->id);
    h->kept = checkpoint;
    halite_catalogue_add(catalogue, TAKE(checkpoint));
    return true;
}

void old_state_list_discarded(const struct history *h, GPtrArray *lines)
{
    const GPtrArray *switches = h->catalogue->intent.switches;
    const struct halite_checkpoint *current = current_of(h);
    g_autofree char *since = current ? g_strdup_printf(" since '%s'", current->name) : NULL;

    FOR_EACH (const struct halite_switch, change, switches) {
        const struct halite_claim *claim = halite_catalogue_claim_of(h->catalogue, change->from);

        if (!change->from || is_unchanged(h, change->target, change->from)) {
            continue;
        }
        g_ptr_array_add(
            lines, claim && !claim->is_original
                       ? g_strdup_printf("%s: discarded what the guest had written%s (%s).",
                                         change->target, since ?: "",
                                         format_size(halite_layer_size_bytes(change->from)).text)
                       : g_strdup_printf("%s: the domain no longer uses %s, which stays as it is.",
                                         change->target, change->from));
    }
}
