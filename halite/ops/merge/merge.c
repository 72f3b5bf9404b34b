/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A running QEMU may write only its top layer: AppArmor forbids it the others, and libvirt can pull
 * into no other. So a frozen layer is merged into a new file, which reads the same and takes its
 * name. QEMU goes on with the old files until a shallow block copy of the guest's own layer
 * moves it onto the new ones.
 */
#include "halite/ops/merge/merge.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "halite/disk/qemu-img.h"
#include "halite/disk/stamp.h"
#include "halite/ops/history/recovery.h"
#include "halite/text/sizes.h"
#include "halite/virt/block-job.h"
#include "halite/virt/monitor.h"

/* The first libvirt whose AppArmor profiles let QEMU commit. */
#define LIBVIRT_WITH_CONFINED_COMMIT VERSION(12, 1)

/* A job that moves the domain's disk from `head` to `to`, or else gives `head` that file's data. */
struct merge {
    struct history *history;
    const struct node *head, *base;
    const char *to;
    bool has_begun;
};

struct graph *history_graph(const struct history *h)
{
    g_autoptr(GPtrArray) disks = history_read_disks(h, history_machine(h), WRITABLE_DISKS);

    return graph_build(h->catalogue, disks);
}

/* qemu-img goes by the headers, and we by the record. */
static bool check_headers(const struct node *node, const struct node *base,
                          struct halite_error *err)
{
    g_autoptr(GPtrArray) chain = halite_chain_probe(node->layer.path);

    for (guint i = 1; node != base; i++, node = node->backing) {
        if (!halite_layer_is_same(halite_chain_path(chain, i), node->backing->layer.path)) {
            return halite_fail(
                err, HALITE_CORRUPT,
                "%s is missing, or its backing file is no longer %s; put it back as it was",
                node->layer.path, node->backing->layer.path);
        }
    }
    return true;
}

/* A guest is paused when its file system fills, so a merge that cannot fit is not begun. */
static bool check_room_beside(const char *path, uint64_t bytes, struct halite_error *err)
{
    g_autofree char *directory = g_path_get_dirname(path);
    struct statvfs status;

    return statvfs(directory, &status) < 0 || !status.f_blocks ||
           (uint64_t)status.f_bavail * status.f_frsize >= bytes ||
           halite_fail(err, HALITE_IO, "merging needs about %s free in %s; make room there",
                       format_size(bytes).text, directory);
}

/* About how much data of the layers between the two shows through `node`. */
static uint64_t bytes_between(const struct node *node, const struct node *base)
{
    uint64_t bytes = 0;

    for (; node->backing != base; node = node->backing) {
        uint64_t size_bytes = halite_layer_size_bytes(node->backing->layer.path);

        bytes += size_bytes - MIN(size_bytes, halite_layer_hidden_bytes(node->backing->layer.path,
                                                                        node->layer.path));
    }
    return bytes;
}

static bool check_room(const struct node *node, const struct node *base, bool is_copied,
                       struct halite_error *err)
{
    uint64_t own_bytes = is_copied ? halite_layer_size_bytes(node->layer.path) : 0;

    return check_room_beside(node->layer.path, own_bytes + bytes_between(node, base), err);
}

/* A base grows only where it has no data yet, and a block device not at all. */
static bool check_room_beneath(const struct node *head, const struct node *base,
                               struct halite_error *err)
{
    AUTO(halite_layer_file) *file = halite_layer_file_read(head->layer.path, err);

    if (!file || !g_file_test(base->layer.path, G_FILE_TEST_IS_REGULAR)) {
        return file;
    }
    uint64_t bytes = halite_layer_size_bytes(head->layer.path) + bytes_between(head, base);
    uint64_t used_bytes = MIN(halite_layer_size_bytes(base->layer.path), file->capacity_bytes);

    bytes -= MIN(bytes, halite_layer_hidden_bytes(base->layer.path, head->layer.path));
    return check_room_beside(base->layer.path, MIN(bytes, file->capacity_bytes - used_bytes), err);
}

static char *claim_beside(struct history *h, const struct node *node)
{
    g_autofree char *directory = g_path_get_dirname(node->layer.path);
    char *path = disk_overlay_name(node->layer.path, directory);

    halite_catalogue_claim(h->catalogue, path);
    return path;
}

/* An empty overlay on `backing`, with the size and the owner of `model`. */
static bool make_like(const char *path, const struct node *model, const struct node *backing,
                      struct halite_error *err)
{
    AUTO(halite_layer_file) *file = halite_layer_file_read(model->layer.path, err);
    AUTO(halite_disk) *disk = halite_disk_new(model->target ?: "", file ? file->capacity_bytes : 0);
    struct stat status;

    halite_chain_add(disk->layers, backing->layer.path, backing->layer.format);
    if (!file || !disk_make_overlay(disk, path, err)) {
        return false;
    }
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);

    return (fd >= 0 && stat(model->layer.path, &status) == 0 &&
            fchown(fd, status.st_uid, status.st_gid) == 0 &&
            fchmod(fd, status.st_mode & ACCESSPERMS) == 0) ||
           halite_fail_errno(err, errno, "cannot set the owner of %s", path);
}

/* Appends the layers from `node` down, and returns how many lie above `base`. */
static unsigned add_layers(GPtrArray *chain, const struct node *node, const struct node *base)
{
    unsigned depth = 0;

    for (unsigned count = 0; node; node = node->backing, count++) {
        halite_chain_add(chain, node->layer.path, node->layer.format);
        depth = node == base ? count : depth;
    }
    return depth;
}

/*
 * Makes a layer on `base` that reads as `node` does. libvirt goes by the chain in the XML, which
 * lists the layers between until the domain is moved, so it must read the same on those. That is
 * why it keeps even what `node` has in common with `base`.
 */
static bool make_merged(const char *path, const struct node *node, const struct node *base,
                        struct halite_error *err)
{
    g_autoptr(GPtrArray) chain = halite_chain_new();
    unsigned depth = add_layers(chain, node, base);
    const struct halite_layer *bottom = chain->pdata[chain->len - 1];
    AUTO(halite_layer_file) *file = halite_layer_file_read(bottom->path, err);

    if (!file) {
        return false;
    }
    /* Only qemu-img can follow a chain onto the network, but it looks at all empty space too. */
    bool is_local = g_str_equal(bottom->format, "raw") || (file->is_qcow2 && !file->backing);

    return make_like(path, node, is_local ? base : node, err) &&
           (is_local ? halite_disk_copy_top(chain, depth, path, err)
                     : qemu_img_copy_layer(&node->layer, path, err) &&
                           qemu_img_rebase(path, &base->layer, err)) &&
           halite_layer_sync(path, err);
}

/* What has changed behind our back must not look unchanged once it has a new stamp. */
static void drop_stamp_if_changed(struct halite_disk *disk, const struct node *node,
                                  const struct node *base)
{
    struct halite_layer *rewritten = NULL;

    FOR_EACH (struct halite_layer, layer, disk->layers) {
        if (!rewritten && halite_layer_is_same(layer->path, node->layer.path)) {
            rewritten = layer;
        }
        if (!rewritten) {
            continue;
        }
        if (halite_layer_is_same(layer->path, base->layer.path)) {
            return;
        }
        g_autofree char *stamp = stamp_of(layer->path);

        if (g_strcmp0(stamp, layer->stamp) != 0) {
            g_clear_pointer(&rewritten->stamp, g_free);
        }
    }
}

static bool replace_file(void *opaque, struct halite_error *err)
{
    const struct merge *m = opaque;

    return halite_layer_rename(m->to, m->head->layer.path, err);
}

static bool rewrite_frozen(struct history *h, const struct node *node, const struct node *base,
                           struct halite_error *err)
{
    struct halite_catalogue *catalogue = h->catalogue;
    g_autoptr(GPtrArray) disks = halite_catalogue_disks(catalogue);
    g_autofree char *merged = claim_beside(h, node);

    if (!halite_catalogue_commit(catalogue, err) || !make_merged(merged, node, base, err)) {
        return false;
    }
    FOR_EACH (struct halite_disk, disk, disks) {
        drop_stamp_if_changed(disk, node, base);
    }
    halite_intent_reset(&catalogue->intent, "rewrite");
    catalogue->intent.layer = g_strdup(node->layer.path);
    catalogue->intent.backing = g_strdup(base->layer.path);
    catalogue->intent.stamp = stamp_of(merged);
    return history_run_job(h, replace_file, &(struct merge){ .head = node, .to = merged }, err);
}

/* QEMU leaves the disks of a guest that it has restored paused inactive, and so unfit for jobs. */
static void activate_disks(const struct history *h)
{
    struct halite_error ignored; /* A QEMU before 10.0 has neither the command nor the need. */
    g_autoptr(json_object) status =
        h->live && virt_state(h->domain) == VIR_DOMAIN_PAUSED
            ? monitor_call(h->domain, "query-status", NULL, -1, &ignored)
            : NULL;

    if (json_is(status, "status", "paused")) {
        monitor_run(h->domain, "blockdev-set-active",
                    json_pair("active", json_object_new_boolean(true)), -1, &ignored);
    }
}

static bool run_merge(struct merge *m, const char *kind, job_step_fn *step,
                      struct halite_error *err)
{
    struct halite_intent *intent = &m->history->catalogue->intent;

    activate_disks(m->history);
    halite_intent_reset(intent, kind);
    halite_intent_add_switch(intent, m->head->target, m->head->layer.path, m->to);
    return history_run_job(m->history, step, m, err);
}

/* The caller has kept the guest's layer from being written since `to` was made to match it. */
static bool redefine(const struct merge *m, struct halite_error *err)
{
    struct history *h = m->history;
    const char *target = m->head->target;

    if (!history_refresh(h, err)) {
        return false;
    }
    g_autofree char *top = history_top(h, h->defined, target);
    bool is_off = !h->live && halite_layer_is_same(top, m->head->layer.path);

    if (is_off && !history_define_disk(h, target, disk_element(h->defined, target), m->to, err)) {
        return false;
    }
    return (is_off && !h->live) ||
           halite_fail(err, HALITE_IO,
                       "the domain was started or changed during the merge of disk %s", target);
}

static bool pull_offline(void *opaque, struct halite_error *err)
{
    const struct merge *m = opaque;

    return make_merged(m->to, m->head, m->base, err) && redefine(m, err);
}

static bool pull_live(void *opaque, struct halite_error *err)
{
    const struct merge *m = opaque;

    return block_job_pull(m->history->domain, m->head->target, m->base->layer.path, err) &&
           (halite_layer_has_backing(m->to, m->base->layer.path) ||
            halite_fail(err, HALITE_IO, "the block pull into %s failed; is its file system full?",
                        m->to));
}

bool merge_up_has_room(const struct history *h, const struct node *node, const struct node *base,
                       struct halite_error *err)
{
    return check_room(node, base, !node->target || !h->live, err);
}

bool merge_up(struct history *h, const struct node *node, const struct node *base,
              struct halite_error *err)
{
    if (!merge_up_has_room(h, node, base, err)) {
        return false;
    }
    if (node->target && h->live) {
        return run_merge(&(struct merge){ h, node, base, .to = node->layer.path }, "pull",
                         pull_live, err);
    }
    if (!check_headers(node, base, err)) {
        return false;
    }
    if (!node->target) {
        return rewrite_frozen(h, node, base, err);
    }
    AUTO_CLOSE int guard = halite_layer_guard(node->layer.path, err);
    g_autofree char *merged = guard < 0 ? NULL : claim_beside(h, node);

    return merged &&
           run_merge(&(struct merge){ h, node, base, .to = merged }, "merge", pull_offline, err);
}

static bool commit_live(void *opaque, struct halite_error *err)
{
    const struct merge *m = opaque;

    return block_job_commit(m->history->domain, m->head->target, m->to, err);
}

/* qemu-img wants the layer for itself, so only its stamp shows that no guest came in between. */
static bool commit_offline(void *opaque, struct halite_error *err)
{
    const struct merge *m = opaque;
    const char *path = m->head->layer.path;
    g_autofree char *before = stamp_of(path);

    if (!check_headers(m->head, m->base, err) || !qemu_img_commit(path, m->to, err) ||
        !halite_layer_sync(m->to, err)) {
        return false;
    }
    AUTO_CLOSE int guard = halite_layer_guard(path, err);
    g_autofree char *after = stamp_of(path);

    if (guard >= 0 && g_strcmp0(before, after) != 0) {
        return halite_fail(err, HALITE_IO, "%s was written while it was being merged", path);
    }
    return guard >= 0 && redefine(m, err);
}

bool merge_down(struct history *h, const struct node *head, const struct node *base,
                struct halite_error *err)
{
    return (!h->live || check_room_beneath(head, base, err)) &&
           run_merge(&(struct merge){ h, head, base, .to = base->layer.path }, "merge",
                     h->live ? commit_live : commit_offline, err);
}

static bool is_confined(const struct history *h)
{
    return h->live && xml_find(h->live, "/domain/seclabel[@model = 'apparmor']/label");
}

bool merge_down_is_allowed(const struct history *h)
{
    return !is_confined(h) || virt_version(h->connection) >= LIBVIRT_WITH_CONFINED_COMMIT;
}

static bool copy_live(void *opaque, struct halite_error *err)
{
    const struct merge *m = opaque;
    const struct history *h = m->history;
    const struct node *head = m->head;

    if (!make_like(m->to, head, head->backing, err)) {
        return false;
    }
    g_autoptr(xmlDoc) doc = xml_copy_element(disk_element(h->live, head->target));
    xmlNode *element = xmlDocGetRootElement(doc);
    g_autoptr(GPtrArray) chain = halite_chain_new();

    halite_chain_add(chain, m->to, "qcow2");
    add_layers(chain, head->backing, NULL);
    disk_element_set_chain(element, chain);
    xml_remove(element, "*[not(self::driver | self::source | self::backingStore)]");
    return block_job_copy_top(h->domain, head->target, doc, err);
}

/* It fails in any case, which has the job runner abort the copy. */
static bool begin_copy(void *opaque, struct halite_error *err)
{
    struct merge *m = opaque;
    g_autoptr(xmlDoc) doc = xml_parse("<disk type='file'><driver type='qcow2'/></disk>", err);

    xml_add(xmlDocGetRootElement(doc), "source", "file", m->to, NULL);
    m->has_begun = block_job_begin_copy(m->history->domain, m->head->target, doc, 0);
    return m->has_begun ? halite_fail(err, HALITE_IO, "cannot abort a block copy of disk %s",
                                      m->head->target)
                        : virt_fail(err, "cannot renew the domain's AppArmor profile");
}

/*
 * When a copy pivots, libvirt writes the AppArmor profile anew for the chain that the guest has
 * just left. QEMU could then not reopen its new layer, which the next checkpoint has it do to give
 * up writing. The end of any other copy has the profile written once more, so one is begun and
 * aborted.
 */
static bool renew_profile(struct history *h, const struct node *head, struct halite_error *err)
{
    g_autofree char *scratch = claim_beside(h, head);
    struct merge m = { h, head, .to = scratch };

    run_merge(&m, "merge", begin_copy, err);
    return m.has_begun && !h->catalogue->intent.kind;
}

bool merge_reopen(struct history *h, const struct node *head, G_GNUC_UNUSED const struct node *base,
                  struct halite_error *err)
{
    if (!check_headers(head, head->backing, err) || !check_room(head, head->backing, true, err)) {
        return false;
    }
    g_autofree char *copy = claim_beside(h, head);
    const struct node moved = { .layer.path = copy, .target = head->target };

    return run_merge(&(struct merge){ h, head, .to = copy }, "merge", copy_live, err) &&
           (!is_confined(h) || renew_profile(h, &moved, err));
}
