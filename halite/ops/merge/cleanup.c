/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Each step is planned from a fresh look at the domain and the files, since steps can take long. */
#include "halite/ops/merge/cleanup.h"

#include <errno.h>

#include "halite/catalogue/overlays.h"
#include "halite/disk/nbd.h"
#include "halite/disk/stub.h"
#include "halite/job/interrupt.h"
#include "halite/ops/merge/disk-source.h"
#include "halite/ops/merge/external-users.h"
#include "halite/ops/merge/merge.h"

enum {
    /* What every libvirt can run, whatever the images hold, so that a checkpoint can travel. */
    MAX_LAYERS = 22,
    /* So that the next checkpoints need not shorten again. */
    MIN_SHORTENING = 7
};

/* What needs which layer, at one moment. */
struct usage {
    struct history *history;
    struct graph *graph;
    struct external_users *users;
    GHashTable *tried; /* Steps and their nodes, for once(). */
};

static void usage_forget(struct usage *u)
{
    g_clear_pointer(&u->graph, graph_free);
    g_clear_pointer(&u->users, external_users_free);
}

static void usage_clear(struct usage *u)
{
    usage_forget(u);
    g_clear_pointer(&u->tried, g_hash_table_unref);
}

static bool usage_update(struct usage *u, struct halite_error *err)
{
    usage_forget(u);
    if (!history_refresh(u->history, err) || !disk_source_put_back(u->history, err)) {
        return false;
    }
    u->graph = history_graph(u->history);
    return (u->users = external_users_find(u->history, err));
}

/* A merge would have to read what is not there yet. */
static bool is_being_fetched(const struct node *node)
{
    while (node->backing && node->backing->backing) {
        node = node->backing;
    }
    /* A stub has a base. The lowest layer may be raw, and then the guest writes its header. */
    g_autofree char *socket = node->backing ? halite_stub_socket(node->layer.path) : NULL;

    return socket;
}

static bool may_change(const struct usage *u, const struct node *node)
{
    return node->is_claimed && !is_being_fetched(node) &&
           !external_users_reason(u->users, node->layer.path);
}

/* The nearest layer beneath that has to stay. */
static const struct node *base_of(const struct usage *u, const struct node *node)
{
    for (node = node->backing; node && node_is_mergeable(node) && may_change(u, node);) {
        node = node->backing;
    }
    return node;
}

/*
 * Whether no checkpoint is left between the guest's layer and the disk that it began with. A layer
 * that Halite has made is never written again: an overlay that we cannot see may lie on it.
 */
static bool can_commit(const struct usage *u, const struct node *head, const struct node *base)
{
    return base && may_change(u, base) && base->is_original && !base->is_listed && !base->target &&
           base->overlays->len == 1 && !head->is_listed && !head->is_original;
}

static bool lists_merged_layers(const struct history *h, xmlDoc *doc, const struct node *head)
{
    xmlNode *element = doc ? disk_element(doc, head->target) : NULL;

    return element && history_read_chain(h, element, NULL) > 0;
}

/* Takes the layers that have been merged away out of the definition. */
static bool redefine(struct history *h, const struct node *head,
                     G_GNUC_UNUSED const struct node *base, struct halite_error *err)
{
    return history_define_disk(h, head->target, disk_element(h->defined, head->target),
                               head->layer.path, err);
}

/* NULL if it has been tried on this node, so that a step that fails is not repeated. */
static merge_fn *once(struct usage *u, merge_fn *step, const struct node *node)
{
    char *key = g_strdup_printf("%p %s", (void *)step, node->target ?: node->layer.path);

    return g_hash_table_add(u->tried, key) ? step : NULL;
}

static merge_fn *step_for_frozen(struct usage *u, const struct node *node)
{
    return node->target || node_is_mergeable(node) || base_of(u, node) == node->backing
               ? NULL
               : once(u, merge_up, node);
}

static merge_fn *step_for_head(struct usage *u, const struct node *node)
{
    struct history *h = u->history;
    const struct node *base = base_of(u, node);

    if (!node->target || node->is_listed) {
        return NULL;
    }
    if (lists_merged_layers(h, h->live, node)) {
        return once(u, merge_reopen, node);
    }
    if (lists_merged_layers(h, h->defined, node) && once(u, redefine, node)) {
        return redefine;
    }
    /* During a commit the layers between would read other data, so they go first if they can. */
    if (can_commit(u, node, base) && merge_down_is_allowed(h) &&
        (base == node->backing || !merge_up_has_room(h, node, base, IGNORE_ERROR))) {
        return once(u, merge_down, node);
    }
    return base == node->backing ? NULL : once(u, merge_up, node);
}

/* NULL if none is left. Frozen layers go first, so that a running guest is moved only once. */
static merge_fn *choose_step(struct usage *u, const struct node **node)
{
    const GPtrArray *nodes = u->graph->nodes;
    merge_fn *step = NULL;

    for (guint i = 0; !step && i < 2 * nodes->len; i++) {
        *node = nodes->pdata[i < nodes->len ? i : i - nodes->len];
        if (may_change(u, *node)) {
            step = (i < nodes->len ? step_for_frozen : step_for_head)(u, *node);
        }
    }
    return step;
}

static void add_named(GHashTable *set, const struct history *h, xmlDoc *doc)
{
    XML_FOR_EACH (element, doc, "//disk | //backingStore | //mirror") {
        g_autofree char *path = disk_element_path(h->connection, element);

        if (path) {
            g_hash_table_add(set, halite_layer_key(path));
        }
    }
}

/* All that the record, the domain's XML or the header of a needed layer names. */
static GHashTable *find_needed(const struct usage *u)
{
    GHashTable *needed = string_set_new();

    add_named(needed, u->history, u->history->live);
    add_named(needed, u->history, u->history->defined);
    FOR_EACH (const struct node, node, u->graph->nodes) {
        g_autoptr(GPtrArray) chain =
            node->overlays->len ? NULL : halite_chain_probe(node->layer.path);

        g_hash_table_add(needed, halite_layer_key(node->layer.path));
        FOR_EACH (const struct halite_layer, layer, chain) {
            g_hash_table_add(needed, halite_layer_key(layer->path));
        }
    }
    return needed;
}

static bool is_missing(const char *path)
{
    return access(path, F_OK) < 0 && errno == ENOENT;
}

/*
 * An overlay of the domain's that can no longer be merged because the claim's file has been moved,
 * or NULL. Its name is no proof that it is ours, so it serves only for a message.
 */
static const struct node *orphaned_by(const struct usage *u, const struct halite_claim *claim)
{
    const char *name = strrchr(claim->path, '/');
    bool is_last = claim->is_original && !u->history->catalogue->checkpoints->len;

    for (guint i = is_missing(claim->path) ? u->graph->nodes->len : 0; i > 0; i--) {
        const struct node *node = u->graph->nodes->pdata[i - 1];

        if (node->backing && disk_has_overlay_name(node->layer.path) &&
            !g_str_equal(node->layer.path, claim->path) &&
            (g_str_has_suffix(node->layer.path, name) || (is_last && node->target))) {
            return node;
        }
    }
    return NULL;
}

/*
 * Moves the top of a clone's disk, or the like, to the host's record of overlays once there is
 * nothing left to merge it with.
 */
static bool move_to_host_record(const struct usage *u, const struct node *node)
{
    const struct history *h = u->history;
    struct halite_error ignored; /* Then the claim stays. */

    if (h->catalogue->checkpoints->len) {
        return false;
    }
    FOR_EACH (const struct halite_claim, claim, h->catalogue->claims) {
        if (orphaned_by(u, claim)) {
            return false;
        }
    }
    return node && node->target && !(node->backing && node->backing->is_claimed) &&
           !g_str_has_prefix(node->layer.path, h->catalogue->directory) &&
           halite_overlay_record(h->root, node->layer.path,
                                 node->backing ? node->backing->layer.path : "", NULL, &ignored);
}

/* Deletes the layer if it can go. Returns whether the claim on it can. */
static bool release_claim(const struct usage *u, const struct halite_claim *claim,
                          GHashTable *needed)
{
    const struct node *node = graph_find(u->graph, claim->path);
    g_autofree char *identity = halite_layer_identity(claim->path);

    if (!identity) {
        return !node && halite_file_is_gone(claim->path) && !orphaned_by(u, claim);
    }
    if (claim->is_original) {
        return node ? node->target && !node->is_listed
                    : !claim->target && !external_users_reason(u->users, claim->path);
    }
    if (claim->target) {
        return move_to_host_record(u, node);
    }
    if (g_hash_table_contains(needed, identity) || external_users_reason(u->users, claim->path) ||
        halite_layer_is_open(claim->path) || unlink(claim->path) < 0) {
        return false;
    }
    halite_overlay_forget(u->history->root, claim->path);
    return true;
}

static bool delete_unneeded(const struct usage *u, struct halite_error *err)
{
    struct halite_catalogue *catalogue = u->history->catalogue;
    g_autoptr(GHashTable) needed = find_needed(u);
    guint before = catalogue->claims->len + catalogue->holds->len;

    for (guint i = catalogue->claims->len; i > 0; i--) {
        if (release_claim(u, catalogue->claims->pdata[i - 1], needed)) {
            g_ptr_array_remove_index(catalogue->claims, i - 1);
        }
    }
    for (guint i = catalogue->holds->len; i > 0; i--) {
        if (halite_file_is_gone(((struct halite_hold *)catalogue->holds->pdata[i - 1])->file)) {
            g_ptr_array_remove_index(catalogue->holds, i - 1);
        }
    }
    return catalogue->claims->len + catalogue->holds->len == before ||
           halite_catalogue_commit(catalogue, err);
}

static const char *why_kept(const struct usage *u, const struct halite_claim *claim)
{
    const struct node *node = graph_find(u->graph, claim->path);
    const char *reason = external_users_reason(u->users, claim->path);

    if (claim->is_original || (node && node->top_count)) {
        return NULL;
    }
    if (!node) {
        return reason
                   ?: halite_layer_is_open(claim->path) ? "a QEMU process still has it open"
                                                        : NULL;
    }
    if (!node->target) {
        return node_is_mergeable(node) ? reason : NULL;
    }
    if (!node->backing || node->backing->is_listed) {
        return NULL;
    }
    if (can_commit(u, node, node->backing) && !merge_down_is_allowed(u->history)) {
        return "AppArmor keeps a running guest from merging into the disk beneath; 'halite prune' "
               "does that while the domain is shut off";
    }
    return reason ?: external_users_reason(u->users, node->backing->layer.path);
}

static void explain_kept(const struct usage *u, GPtrArray *kept)
{
    FOR_EACH (const struct halite_claim, claim, u->history->catalogue->claims) {
        const struct node *orphan = orphaned_by(u, claim);
        const struct node *node = graph_find(u->graph, claim->path);
        const struct node *base = node && node->target ? node->backing : NULL;
        const char *reason = why_kept(u, claim);

        if (orphan) {
            lines_add(kept,
                      "%s is not merged, because %s has been moved or "
                      "removed. Put that back and run 'halite prune', "
                      "or merge the overlays with 'virsh blockcommit'.",
                      orphan->layer.path, claim->path);
        } else if (reason && base && reason == external_users_reason(u->users, base->layer.path)) {
            lines_add(kept, "%s is kept, and not merged into %s, which must not change because %s.",
                      claim->path, base->layer.path, reason);
        } else if (reason) {
            lines_add(kept, "%s is kept, because %s.", claim->path, reason);
        }
    }
}

/* As beneath a checkpoint whose base image is lost. That must not fail every later prune. */
static bool explain_unreadable(const struct node *node, GPtrArray *kept)
{
    g_autoptr(GPtrArray) chain = g_ptr_array_new();
    struct halite_error err;

    for (const struct node *below = node; below; below = below->backing) {
        if (!below->layer.path || *below->layer.path != '/' || !below->layer.format) {
            return false;
        }
        g_ptr_array_add(chain, (struct halite_layer *)&below->layer);
    }
    AUTO(halite_nbd) *view = halite_nbd_open(chain, 0, false, &err);

    if (!view && kept) {
        lines_add(kept,
                  "%s is not merged: %s. Put that right, or delete the checkpoints that 'halite "
                  "verify' finds damaged.",
                  node->layer.path, err.message);
    }
    return !view;
}

bool cleanup_layers(struct history *h, GPtrArray *kept, struct halite_error *err)
{
    __attribute__((cleanup(usage_clear))) struct usage u = { .history = h,
                                                             .tried = string_set_new() };
    struct halite_error later;
    bool has_worked = true;

    for (;;) {
        struct halite_error *next = has_worked ? err : &later;
        guint hold_count = h->catalogue->holds->len;
        const struct node *node;

        /* A job that is neither finished nor undone may have left any layer in use. */
        if (h->catalogue->intent.kind) {
            return halite_fail(next, HALITE_IO,
                               "an interrupted %s of '%s' has to be cleaned up first",
                               h->catalogue->intent.kind, h->catalogue->domain);
        }
        if (!usage_update(&u, next) || !delete_unneeded(&u, next) || !interrupt_check(next)) {
            return false;
        }
        /* The usage may have counted a hold that has now lapsed. */
        if (h->catalogue->holds->len < hold_count) {
            continue;
        }
        merge_fn *step = choose_step(&u, &node);

        if (!step) {
            break;
        }
        has_worked &=
            step(h, node, base_of(&u, node), next) ||
            (!node->target && interrupt_check(IGNORE_ERROR) && explain_unreadable(node, kept));
    }
    if (kept) {
        explain_kept(&u, kept);
    }
    return has_worked;
}

/*
 * The layers that are skipped stay, for their checkpoints, so their data is then held twice. Going
 * on only while they are small beside what has been taken keeps any from being copied often.
 */
static const struct node *choose_base(const struct node *head, guint excess)
{
    const struct node *base = head->backing;
    uint64_t taken_bytes = 0;

    for (guint count = 0; base->backing; count++, base = base->backing) {
        uint64_t bytes = halite_layer_size_bytes(base->layer.path);
        bool is_ours = base->is_claimed && !base->is_original;

        if (count >= excess + MIN_SHORTENING && (!is_ours || bytes > taken_bytes / 2)) {
            break;
        }
        taken_bytes += bytes;
    }
    return base;
}

static struct node *find_head(const struct graph *graph, const char *target, guint *depth)
{
    FOR_EACH (struct node, head, graph->nodes) {
        if (g_strcmp0(head->target, target) == 0) {
            for (const struct node *node = head; node; node = node->backing) {
                ++*depth;
            }
            return head;
        }
    }
    return NULL;
}

bool cleanup_shorten_chain(struct history *h, const char *target, struct halite_error *err)
{
    __attribute__((cleanup(usage_clear))) struct usage u = { h, .graph = history_graph(h) };
    guint depth = 0;
    const struct node *head = find_head(u.graph, target, &depth);

    if (depth < MAX_LAYERS || head->is_listed) {
        return true;
    }
    halite_catalogue_claim_top(h->catalogue, head->layer.path, target);
    if (!(u.users = external_users_find(h, err))) {
        return false;
    }
    /* Then the checkpoint goes ahead, as long as this libvirt can handle the chain. */
    if (external_users_reason(u.users, head->layer.path)) {
        return true;
    }
    return (merge_up(h, head, choose_base(head, depth - MAX_LAYERS), err) ||
            halite_fail_prefix(err, "cannot shorten the chain of disk %s", target)) &&
           history_refresh(h, err);
}

bool cleanup_after_job(struct history *h, GPtrArray *kept)
{
    struct halite_error err;
    bool has_worked = cleanup_layers(h, kept, &err);

    if (!has_worked && err.code != HALITE_CANCELLED) {
        progress_note("no data is lost, but some disk images could not be merged: %s; run 'halite "
                      "prune' to try again",
                      err.message);
    }
    return has_worked;
}
