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

#include "halite/disk/check.h"
#include "halite/disk/copy.h"
#include "halite/disk/qemu-img.h"
#include "halite/disk/stamp.h"
#include "halite/ops/history/recovery.h"
#include "halite/text/sizes.h"
#include "halite/virt/block-job.h"
#include "halite/virt/monitor.h"

/* The first libvirt whose AppArmor profiles let QEMU commit. */
#define LIBVIRT_WITH_CONFINED_COMMIT VERSION(12, 1)

struct graph *history_graph(const struct history *h)
{
    g_autoptr(GPtrArray) disks = history_read_disks(h, history_machine(h), WRITABLE_DISKS);

    return graph_build(h->catalogue, disks);
}

/* qemu-img goes by the headers, and we by the record. */
static bool check_headers(const struct node *node, const struct node *base,
                          struct halite_error *err)
{
    g_autoptr(GPtrArray) chain = halite_chain_probe(node->path);

    for (guint i = 1; node != base; i++, node = node->backing) {
        if (!halite_layer_is_same(halite_chain_path(chain, i), node->backing->path)) {
            return halite_fail(err, HALITE_CORRUPT,
                               "%s is missing, or no longer lies on %s; put it back", node->path,
                               node->backing->path);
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
           halite_fail(err, HALITE_IO, "merging needs about %s free in %s", format_size(bytes).text,
                       directory);
}

/* About how much data of the layers between the two shows through `node`. */
static uint64_t bytes_between(const struct node *node, const struct node *base)
{
    uint64_t bytes = 0;

    for (; node->backing != base; node = node->backing) {
        uint64_t size_bytes = halite_layer_size_bytes(node->backing->path);

        bytes += size_bytes -
                 MIN(size_bytes, halite_layer_hidden_bytes(node->backing->path, node->path));
    }
    return bytes;
}

static bool check_room(const struct node *node, const struct node *base, bool is_copied,
                       struct halite_error *err)
{
    uint64_t own_bytes = is_copied ? halite_layer_size_bytes(node->path) : 0;

    return check_room_beside(node->path, own_bytes + bytes_between(node, base), err);
}

/* A base grows only where it has no data yet, and a block device not at all. */
static bool check_room_beneath(const struct node *head, const struct node *base,
                               struct halite_error *err)
{
    AUTO(halite_layer_file) *file = halite_layer_file_read(head->path, err);

    if (!file || !g_file_test(base->path, G_FILE_TEST_IS_REGULAR)) {
        return file;
    }
    uint64_t bytes = halite_layer_size_bytes(head->path) + bytes_between(head, base);
    uint64_t used_bytes = MIN(halite_layer_size_bytes(base->path), file->capacity_bytes);

    bytes -= MIN(bytes, halite_layer_hidden_bytes(base->path, head->path));
    return check_room_beside(base->path, MIN(bytes, file->capacity_bytes - used_bytes), err);
}

static char *claim_beside(struct history *h, const struct node *node)
{
    g_autofree char *directory = g_path_get_dirname(node->path);
    char *path = disk_overlay_name(node->path, directory);

    halite_catalogue_claim(h->catalogue, path);
    return path;
}

/* An empty overlay on `backing`, with the size and the owner of `model`. */
static bool make_like(const char *path, const struct node *model, const struct node *backing,
                      struct halite_error *err)
{
    AUTO(halite_layer_file) *file = halite_layer_file_read(model->path, err);
    AUTO(halite_disk) *disk = halite_disk_new(model->target ?: "", file ? file->capacity_bytes : 0);
    struct stat status;

    halite_chain_add(disk->layers, backing->path, backing->format);
    if (!file || !disk_make_overlay(disk, path, err)) {
        return false;
    }
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);

    return (fd >= 0 && stat(model->path, &status) == 0 &&
            fchown(fd, status.st_uid, status.st_gid) == 0 &&
            fchmod(fd, status.st_mode & ACCESSPERMS) == 0) ||
           halite_fail_errno(err, errno, "cannot set the owner of %s", path);
}

/* Only qemu-img can follow a chain onto the network. It looks at all of the disk's empty space. */
static bool merge_by_rebase(const char *path, const struct node *node, const struct node *base,
                            struct halite_error *err)
{
    return make_like(path, node, node, err) &&
           qemu_img_copy_layer(&(struct halite_layer){ .path = node->path, .format = node->format },
                               path, err) &&
           qemu_img_rebase(
               path, &(struct halite_layer){ .path = base->path, .format = base->format }, err);
}

/* Appends the layers from `node` down, and returns how many lie above `base`. */
static unsigned add_layers(struct halite_disk *disk, const struct node *node,
                           const struct node *base)
{
    unsigned depth = 0;

    for (unsigned count = 0; node; node = node->backing, count++) {
        halite_disk_add_layer(disk, node->path, node->format, NULL);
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
    AUTO(halite_checkpoint) *scratch = halite_checkpoint_new(NULL);
    struct halite_disk *disk = halite_checkpoint_add_disk(scratch, NULL, 0);
    unsigned depth = add_layers(disk, node, base);
    const struct halite_layer *bottom = disk->layers->pdata[disk->layers->len - 1];
    AUTO(halite_layer_file) *file = halite_layer_file_read(bottom->path, err);

    if (!file) {
        return false;
    }
    bool is_local = g_str_equal(bottom->format, "raw") || (file->is_qcow2 && !file->backing);

    return (is_local ? make_like(path, node, base, err) &&
                           halite_disk_copy_top(disk->layers, depth, path, err)
                     : merge_by_rebase(path, node, base, err)) &&
           halite_layer_sync(path, err);
}

/* What has changed behind our back must not look unchanged once it has a new stamp. */
static void distrust_if_changed(struct halite_disk *disk, const struct node *node,
                                const struct node *base)
{
    struct halite_layer *rewritten = NULL;

    for (guint i = 0; i < disk->layers->len; i++) {
        struct halite_layer *layer = disk->layers->pdata[i];

        if (!rewritten && halite_layer_is_same(layer->path, node->path)) {
            rewritten = layer;
        }
        if (!rewritten) {
            continue;
        }
        if (halite_layer_is_same(layer->path, base->path)) {
            return;
        }
        g_autofree char *stamp = stamp_of(layer->path);

        if (g_strcmp0(stamp, layer->stamp) != 0) {
            g_clear_pointer(&rewritten->stamp, g_free);
        }
    }
}

static bool rewrite_frozen(struct history *h, const struct node *node, const struct node *base,
                           struct halite_error *err)
{
    struct halite_catalogue *catalogue = h->catalogue;
    g_autofree char *merged = claim_beside(h, node);

    if (!halite_catalogue_commit(catalogue, err) || !make_merged(merged, node, base, err)) {
        return false;
    }
    for (guint i = 0; i < catalogue->checkpoints->len; i++) {
        const struct halite_checkpoint *checkpoint = catalogue->checkpoints->pdata[i];

        for (guint j = 0; j < checkpoint->disks->len; j++) {
            distrust_if_changed(checkpoint->disks->pdata[j], node, base);
        }
    }
    halite_intent_reset(&catalogue->intent, "rewrite");
    catalogue->intent.layer = g_strdup(node->path);
    catalogue->intent.backing = g_strdup(base->path);
    catalogue->intent.stamp = stamp_of(merged);
    return history_conclude(
        h, halite_catalogue_commit(catalogue, err) && halite_layer_rename(merged, node->path, err),
        err);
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

static bool announce(struct history *h, const char *kind, const struct node *head, const char *to,
                     struct halite_error *err)
{
    activate_disks(h);
    halite_intent_reset(&h->catalogue->intent, kind);
    halite_intent_add_switch(&h->catalogue->intent, head->target, head->path, to);
    return halite_catalogue_commit(h->catalogue, err);
}

/* The caller has kept the guest's layer from being written since `to` was made to match it. */
static bool redefine(struct history *h, const struct node *head, const char *to,
                     struct halite_error *err)
{
    if (!history_refresh(h, err)) {
        return false;
    }
    g_autofree char *top = history_top(h, h->defined, head->target);
    bool is_off = !h->live && halite_layer_is_same(top, head->path);

    if (is_off &&
        !history_define_disk(h, head->target, disk_element(h->defined, head->target), to, err)) {
        return false;
    }
    return (is_off && !h->live) ||
           halite_fail(err, HALITE_IO, "the domain was started or changed meanwhile");
}

static bool rewrite_head(struct history *h, const struct node *head, const struct node *base,
                         struct halite_error *err)
{
    AUTO_CLOSE int guard = halite_layer_guard(head->path, err);
    g_autofree char *merged = guard < 0 ? NULL : claim_beside(h, head);

    return merged && history_conclude(h,
                                      announce(h, "merge", head, merged, err) &&
                                          make_merged(merged, head, base, err) &&
                                          redefine(h, head, merged, err),
                                      err);
}

static bool pull(struct history *h, const struct node *head, const struct node *base,
                 struct halite_error *err)
{
    if (virDomainBlockRebase(h->domain, head->target, base->path, 0, 0) < 0) {
        return virt_fail(err, "libvirt cannot pull into disk %s", head->target);
    }
    if (!block_job_await(h->domain, head->target, err)) {
        return false;
    }
    return halite_layer_has_backing(head->path, base->path) ||
           halite_fail(err, HALITE_IO, "the pull into %s failed; is its file system full?",
                       head->path);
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
        return history_conclude(
            h, announce(h, "pull", node, node->path, err) && pull(h, node, base, err), err);
    }
    return check_headers(node, base, err) &&
           (node->target ? rewrite_head : rewrite_frozen)(h, node, base, err);
}

static bool commit_live(struct history *h, const struct node *head, const struct node *base,
                        struct halite_error *err)
{
    return virDomainBlockCommit(h->domain, head->target, base->path, NULL, 0,
                                VIR_DOMAIN_BLOCK_COMMIT_ACTIVE) < 0
               ? virt_fail(err, "libvirt cannot commit disk %s", head->target)
               : block_job_pivot(h->domain, head->target, true, err);
}

/* qemu-img wants the layer for itself, so only its stamp shows that no guest came in between. */
static bool commit_offline(struct history *h, const struct node *head, const struct node *base,
                           struct halite_error *err)
{
    g_autofree char *before = stamp_of(head->path);

    if (!check_headers(head, base, err) || !qemu_img_commit(head->path, base->path, err) ||
        !halite_layer_sync(base->path, err)) {
        return false;
    }
    AUTO_CLOSE int guard = halite_layer_guard(head->path, err);
    g_autofree char *after = stamp_of(head->path);

    if (guard >= 0 && g_strcmp0(before, after) != 0) {
        return halite_fail(err, HALITE_IO, "%s was written meanwhile", head->path);
    }
    return guard >= 0 && redefine(h, head, base->path, err);
}

bool merge_down(struct history *h, const struct node *head, const struct node *base,
                struct halite_error *err)
{
    if (h->live && !check_room_beneath(head, base, err)) {
        return false;
    }
    return history_conclude(h,
                            announce(h, "merge", head, base->path, err) &&
                                (h->live ? commit_live : commit_offline)(h, head, base, err),
                            err);
}

static bool is_confined(const struct history *h)
{
    return h->live && xml_find(h->live, "/domain/seclabel[@model = 'apparmor']/label");
}

bool merge_down_is_allowed(const struct history *h)
{
    return !is_confined(h) || virt_version(h->connection) >= LIBVIRT_WITH_CONFINED_COMMIT;
}

static bool copy_live(struct history *h, const struct node *head, const char *copy,
                      struct halite_error *err)
{
    g_autoptr(xmlDoc) doc = xmlNewDoc(NULL);
    xmlNode *element = xmlDocCopyNode(disk_element(h->live, head->target), doc, 1);
    AUTO(halite_checkpoint) *scratch = halite_checkpoint_new(NULL);
    struct halite_disk *disk = halite_checkpoint_add_disk(scratch, head->target, 0);

    xmlDocSetRootElement(doc, element);
    halite_disk_add_layer(disk, copy, "qcow2", NULL);
    add_layers(disk, head->backing, NULL);
    disk_element_set_chain(element, disk->layers);
    xml_remove(element, "*[not(self::driver | self::source | self::backingStore)]");
    g_autofree char *xml = xml_format(doc);
    unsigned flags = VIR_DOMAIN_BLOCK_COPY_SHALLOW | VIR_DOMAIN_BLOCK_COPY_REUSE_EXT |
                     VIR_DOMAIN_BLOCK_COPY_TRANSIENT_JOB;

    return virDomainBlockCopy(h->domain, head->target, xml, NULL, 0, flags) < 0
               ? virt_fail(err, "libvirt cannot copy disk %s", head->target)
               : block_job_pivot(h->domain, head->target, true, err);
}

/*
 * When a copy pivots, libvirt writes the AppArmor profile anew for the chain that the guest has
 * just left. QEMU could then not reopen its new layer, which the next checkpoint has it do to give
 * up writing. The end of any other copy has the profile written once more, so one is begun and
 * given up.
 */
static bool renew_profile(struct history *h, const struct node *head, struct halite_error *err)
{
    g_autofree char *scratch = claim_beside(h, head);
    g_autoptr(xmlDoc) doc = xmlNewDoc(NULL);
    xmlNode *element = xmlNewDocNode(doc, NULL, BAD_CAST "disk", NULL);

    xmlDocSetRootElement(doc, element);
    xml_set(element, "type", "file");
    xml_add(element, "driver", "type", "qcow2", NULL);
    xml_add(element, "source", "file", scratch, NULL);
    g_autofree char *xml = xml_format(doc);
    bool has_begun = announce(h, "merge", head, scratch, err) &&
                     (virDomainBlockCopy(h->domain, head->target, xml, NULL, 0,
                                         VIR_DOMAIN_BLOCK_COPY_TRANSIENT_JOB) == 0 ||
                      virt_fail(err, "cannot renew the domain's AppArmor profile"));

    return has_begun ? history_settle(h, false, err) : history_conclude(h, false, err);
}

bool merge_reopen(struct history *h, const struct node *head, struct halite_error *err)
{
    if (!check_headers(head, head->backing, err) || !check_room(head, head->backing, true, err)) {
        return false;
    }
    g_autofree char *copy = claim_beside(h, head);
    const struct node moved = { .path = copy, .target = head->target };

    return history_conclude(h,
                            announce(h, "merge", head, copy, err) &&
                                make_like(copy, head, head->backing, err) &&
                                copy_live(h, head, copy, err),
                            err) &&
           (!is_confined(h) || renew_profile(h, &moved, err));
}
