/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/checkpoint/take.h"

#include "halite/catalogue/memory.h"
#include "halite/disk/stamp.h"
#include "halite/job/interrupt.h"
#include "halite/ops/history/digests.h"
#include "halite/ops/history/media.h"
#include "halite/ops/history/recovery.h"
#include "halite/ops/history/saved.h"
#include "halite/ops/merge/cleanup.h"
#include "halite/ops/merge/external-users.h"
#include "halite/virt/clone-metadata.h"
#include "halite/virt/firmware.h"
#include "halite/virt/monitor.h"
#include "halite/virt/open-files.h"

enum {
    MAX_DESCRIPTION_BYTES = 4096
};

struct taking {
    struct history *history;
    const struct domain_request *request;
    struct halite_checkpoint *entry;
    GHashTable *copies; /* From media_keep(). */
};

/* In UTC, so that names neither repeat nor fall out of order when the clocks go back. */
static char *name_from_time(const struct halite_catalogue *catalogue, uint64_t created_us)
{
    g_autoptr(GDateTime) time =
        g_date_time_new_from_unix_utc((gint64)(created_us / G_USEC_PER_SEC));
    g_autofree char *stem = g_date_time_format(time, "%FT%H-%M-%SZ");
    char *name = g_strdup(stem);

    for (unsigned number = 2; halite_catalogue_named(catalogue, name); number++) {
        g_free(name);
        name = g_strdup_printf("%s-%u", stem, number);
    }
    return name;
}

struct halite_checkpoint *history_new_entry(const struct history *h,
                                            const struct domain_request *request,
                                            uint64_t created_us, struct halite_error *err)
{
    const char *description = request->description;
    g_autofree char *name = g_strdup(request->name) ?: name_from_time(h->catalogue, created_us);

    if (!halite_catalogue_check_name(h->catalogue, name, err)) {
        return NULL;
    }
    if (description &&
        (strlen(description) > MAX_DESCRIPTION_BYTES || !g_utf8_validate(description, -1, NULL))) {
        halite_error_set(err, HALITE_INVALID, "a description is up to %d bytes of UTF-8",
                         MAX_DESCRIPTION_BYTES);
        return NULL;
    }
    struct halite_checkpoint *entry = halite_checkpoint_new(name);

    entry->description = g_strdup(description);
    entry->created_us = created_us;
    return entry;
}

static bool check_domain(const struct taking *t, struct halite_error *err)
{
    const struct history *h = t->history;
    const char *name = h->catalogue->domain;

    if (!h->domain) {
        return halite_fail(err, HALITE_INVALID,
                           "libvirt no longer knows '%s'; 'halite restore' brings it back", name);
    }
    if (!check_no_internal_snapshot(h->domain, err)) {
        return false;
    }
    if (h->live) {
        return monitor_require_halite(h->domain, err);
    }
    if (virDomainHasManagedSaveImage(h->domain, 0) != 0) {
        return halite_fail(err, HALITE_INVALID,
                           "'%s' has a managed save, which would write to the frozen disks; start "
                           "it, or use 'virsh managedsave-remove'",
                           name);
    }
    return !history_is_saved(h) || t->request->force ||
           halite_fail(err, HALITE_INVALID,
                       "'%s' has been saved to a file, which would write to the frozen disks; "
                       "restore it, or use --force if you never will",
                       name);
}

static bool note_left_out(const struct taking *t, struct halite_error *err)
{
    GPtrArray *left_out = t->entry->left_out;

    for (const char **target = t->request->skip_disks; target && *target; target++) {
        xmlNode *element = disk_element(history_machine(t->history), *target);

        if (!element) {
            return halite_fail(err, HALITE_INVALID,
                               "the domain has no disk '%s'; see 'virsh domblklist'", *target);
        }
        if (!xml_find(element, "readonly") &&
            !g_ptr_array_find_with_equal_func(left_out, *target, g_str_equal, NULL)) {
            g_ptr_array_add(left_out, g_strdup(*target));
        }
    }
    return true;
}

static bool keep_media(struct taking *t, struct halite_error *err)
{
    const struct history *h = t->history;
    g_autoptr(GPtrArray) lost = h->live ? open_files_find_lost(h->domain, h->live, err) : NULL;

    return !h->live || (lost && (t->copies = media_keep(h, t->entry, lost, err)));
}

static bool shorten_chains(const struct taking *t, struct halite_error *err)
{
    g_autoptr(xmlDoc) doc = xmlCopyDoc(history_machine(t->history), 1);
    g_autoptr(GPtrArray) targets = xml_find_all(doc, WRITABLE_DISKS "/target/@dev");

    for (guint i = 0; i < targets->len; i++) {
        g_autofree char *target = xml_text(targets->pdata[i], ".");

        if (!g_ptr_array_find_with_equal_func(t->entry->left_out, target, g_str_equal, NULL) &&
            !cleanup_shorten_chain(t->history, target, err)) {
            return false;
        }
    }
    return history_machine(t->history) || halite_fail(err, HALITE_IO, "the domain has gone");
}

static bool write_definition(const struct taking *t, struct halite_error *err)
{
    const struct history *h = t->history;
    g_autofree char *xml = h->defined ? xml_format(h->defined) : NULL;

    return !xml ||
           halite_checkpoint_write(h->catalogue, t->entry, HALITE_DEFINITION_FILE, xml, err);
}

static bool announce(void *opaque, const GPtrArray *disks, struct halite_error *err)
{
    const struct taking *t = opaque;
    struct history *h = t->history;
    struct halite_catalogue *catalogue = h->catalogue;

    halite_intent_reset(&catalogue->intent, "checkpoint");
    catalogue->intent.resumes = virt_state(h->domain) == VIR_DOMAIN_RUNNING;
    for (guint i = 0; i < disks->len; i++) {
        const struct halite_disk *disk = disks->pdata[i];
        g_autofree char *top = history_top(h, history_machine(h), disk->target);

        if (g_strcmp0(top, halite_disk_top(disk)->path) != 0) {
            return halite_fail(err, HALITE_IO, "the domain's disks are changing; try again");
        }
        history_read_chain(
            h, disk_element(history_machine(h), disk->target),
            halite_checkpoint_add_disk(t->entry, disk->target, disk->capacity_bytes));
        halite_catalogue_claim_top(catalogue, halite_disk_top(disk)->path, disk->target);
        halite_catalogue_claim(catalogue, disk->live_overlay);
        halite_intent_add_switch(&catalogue->intent, disk->target, halite_disk_top(disk)->path,
                                 disk->live_overlay);
    }
    return halite_catalogue_commit(catalogue, err);
}

static struct capture *take_running(struct taking *t, struct halite_error *err)
{
    const struct history *h = t->history;
    g_autofree char *path = halite_memory_path(h->catalogue, t->entry->id);
    g_autofree char *for_devices = halite_disk_path(h->catalogue, NULL);
    g_autofree char *hashes = halite_hashes_path(h->catalogue);
    g_autofree char *origin = xml_text(h->live, CLONE_MARK "/@domain");
    g_autofree char *origin_id = xml_text(h->live, CLONE_MARK "/@checkpoint");
    g_autofree char *parent =
        memory_parent(h->catalogue) ?: memory_inherit(h->catalogue, origin, origin_id);
    struct overlay_journal journal = { announce, t };
    struct capture_request wanted = {
        .domain = h->domain,
        .path = path,
        .overlay_dir = t->request->overlay_dir,
        .trace_ms = t->request->trace_ms,
        .no_digest = true,
        .journal = &journal,
        .skipped_disks = t->request->skip_disks,
        .device_overlay_dir = for_devices,
        .hashes_path = hashes,
        .parent_path = parent,
    };
    AUTO(capture) *capture = capture_take(&wanted, err);

    if (!capture || (t->copies && !media_redirect(h, t->copies, path, err)) ||
        !memory_enter(h->catalogue, t->entry, path, err)) {
        return NULL;
    }
    t->entry->was_running = capture->was_running;
    return TAKE(capture);
}

static void close_guard(void *fd)
{
    close(GPOINTER_TO_INT(fd));
}

/* Keeps a guest that is started meanwhile from writing to what is being frozen. */
static GPtrArray *guard_disks(const GPtrArray *disks, struct halite_error *err)
{
    g_autoptr(GPtrArray) guards = g_ptr_array_new_with_free_func(close_guard);

    for (guint i = 0; i < disks->len; i++) {
        int fd = halite_layer_guard(halite_disk_top(disks->pdata[i])->path, err);

        if (fd < 0) {
            return NULL;
        }
        g_ptr_array_add(guards, GINT_TO_POINTER(fd));
    }
    return g_steal_pointer(&guards);
}

static bool define_overlays(const struct taking *t, const GPtrArray *disks,
                            struct halite_error *err)
{
    struct history *h = t->history;
    g_autoptr(xmlDoc) doc = xmlCopyDoc(h->defined, 1);

    for (guint i = 0; i < disks->len; i++) {
        const struct halite_disk *disk = disks->pdata[i];
        xmlNode *element = disk_element(doc, disk->target);

        disk_element_set_chain(element, ((struct halite_disk *)t->entry->disks->pdata[i])->layers);
        disk_element_cover(element, disk, disk->live_overlay);
        disk_element_forget_partial_chain(h->connection, element);
    }
    return xml_define(h->connection, doc, err) && history_refresh(h, err) &&
           (!h->live || halite_fail(err, HALITE_IO, "the domain was started meanwhile; try again"));
}

static struct capture *take_shut_off(struct taking *t, struct halite_error *err)
{
    struct history *h = t->history;
    g_autoptr(GPtrArray) disks =
        disks_of_domain(h->domain, h->defined, t->request->skip_disks, err);
    g_autoptr(GPtrArray) guards = disks ? guard_disks(disks, err) : NULL;
    g_autofree char *firmware = guards ? firmware_export(h->connection, h->defined, err) : NULL;
    g_autofree char *for_devices = halite_disk_path(h->catalogue, NULL);

    if (!firmware ||
        !halite_checkpoint_write(h->catalogue, t->entry, HALITE_FIRMWARE_FILE, firmware, err)) {
        return NULL;
    }
    disks_name_overlays(disks, t->request->overlay_dir, for_devices);
    halite_disks_keep_overlays(disks);
    disks_flush(disks);
    if (!announce(t, disks, err) || !disks_make_overlays(disks, err) || !interrupt_check(err) ||
        !define_overlays(t, disks, err)) {
        return NULL;
    }
    struct capture *capture = g_new0(struct capture, 1);

    capture->disks = g_steal_pointer(&disks);
    return capture;
}

static bool record(struct taking *t, struct halite_error *err)
{
    struct halite_catalogue *catalogue = t->history->catalogue;
    struct halite_checkpoint *entry = g_steal_pointer(&t->entry);
    struct halite_error ignored;

    for (guint i = 0; i < entry->disks->len; i++) {
        const struct halite_disk *disk = entry->disks->pdata[i];

        for (guint j = 0; j < disk->layers->len; j++) {
            struct halite_layer *layer = disk->layers->pdata[j];

            layer->stamp = stamp_of(layer->path);
        }
    }
    entry->parent = catalogue->current;
    catalogue->current = g_strdup(entry->id);
    catalogue->intent.resumes = false;
    halite_catalogue_add(catalogue, entry);
    if (!halite_catalogue_commit(catalogue, err)) {
        halite_catalogue_remove(catalogue, entry);
        return false;
    }
    t->history->checkpoint = entry;
    /* The checkpoint stands; if this fails, the next command does it. */
    history_settle(t->history, true, &ignored);
    return true;
}

/* The clock may have been set back, and the newest must still come last. */
static uint64_t next_time_us(const struct halite_catalogue *catalogue)
{
    const GPtrArray *all = catalogue->checkpoints;
    const struct halite_checkpoint *newest = all->len ? all->pdata[all->len - 1] : NULL;

    return MAX((uint64_t)g_get_real_time(), newest ? newest->created_us : 0);
}

struct capture *history_take(struct history *h, const struct domain_request *request,
                             struct halite_error *err)
{
    struct taking t = { h, request, history_new_entry(h, request, next_time_us(h->catalogue), err),
                        NULL };
    bool is_ready = t.entry && check_domain(&t, err) && note_left_out(&t, err) &&
                    keep_media(&t, err) && shorten_chains(&t, err) && write_definition(&t, err);
    AUTO(capture) *capture = is_ready ? (h->live ? take_running : take_shut_off)(&t, err) : NULL;

    g_clear_pointer(&t.copies, g_hash_table_unref);
    if (capture && record(&t, err)) {
        if (!request->no_digest) {
            history_add_digests(h, h->checkpoint);
        }
        return TAKE(capture);
    }
    halite_checkpoint_free(t.entry);
    if (h->catalogue->intent.kind) {
        history_conclude(h, false, err);
    }
    return NULL;
}
