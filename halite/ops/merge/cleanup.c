/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Each step is planned from a fresh look at the domain and the files, since steps can take long. */
#include "halite/ops/merge/cleanup.h"

#include <errno.h>

#include "halite/catalogue/overlays.h"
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

struct survey {
    struct history *history;
    struct graph *graph;
    struct external_users *external_users;
    GHashTable *tried; /* Steps, so that one that fails is not repeated. */
};

static void survey_forget(struct survey *s)
{
    g_clear_pointer(&s->graph, graph_free);
    g_clear_pointer(&s->external_users, external_users_free);
}

static void survey_clear(struct survey *s)
{
    survey_forget(s);
    g_clear_pointer(&s->tried, g_hash_table_unref);
}

static bool survey_take(struct survey *s, struct halite_error *err)
{
    survey_forget(s);
    if (!history_refresh(s->history, err) || !disk_source_put_back(s->history, err)) {
        return false;
    }
    s->graph = history_graph(s->history);
    return (s->external_users = external_users_find(s->history, err));
}

static bool is_free(const struct survey *s, const struct node *node)
{
    return node->is_claimed && !external_users_reason(s->external_users, node->path);
}

static bool is_first_try(struct survey *s, const char *step, const struct node *node)
{
    return g_hash_table_add(s->tried, g_strconcat(step, " ", node->target ?: node->path, NULL));
}

/* The nearest layer beneath that has to stay. */
static const struct node *base_of(const struct survey *s, const struct node *node)
{
    for (node = node->backing; node && node_is_spare(node) && is_free(s, node);) {
        node = node->backing;
    }
    return node;
}

/*
 * Whether no checkpoint is left between the guest's layer and the disk that it began with. A layer
 * that Halite has made is never written again: an overlay that we cannot see may lie on it.
 */
static bool can_return(const struct survey *s, const struct node *head, const struct node *base)
{
    return base && is_free(s, base) && base->is_original && !base->is_listed && !base->target &&
           base->overlays->len == 1 && !head->is_listed && !head->is_original;
}

static bool lists_merged_layers(const struct history *h, xmlDoc *doc, const struct node *head)
{
    xmlNode *element = doc ? disk_element(doc, head->target) : NULL;

    return element && history_lists_merged_layers(h, element);
}

enum outcome {
    NOTHING_TO_DO,
    DONE,
    FAILED
};

static enum outcome outcome_of(bool has_worked)
{
    return has_worked ? DONE : FAILED;
}

static enum outcome step_on_frozen(struct survey *s, const struct node *node,
                                   struct halite_error *err)
{
    const struct node *base = base_of(s, node);

    if (node->target || node_is_spare(node) || base == node->backing ||
        !is_first_try(s, "up", node)) {
        return NOTHING_TO_DO;
    }
    return outcome_of(merge_up(s->history, node, base, err));
}

static enum outcome step_on_head(struct survey *s, const struct node *node,
                                 struct halite_error *err)
{
    struct history *h = s->history;
    const struct node *base = base_of(s, node);

    if (!node->target || node->is_listed) {
        return NOTHING_TO_DO;
    }
    if (lists_merged_layers(h, h->live, node)) {
        return is_first_try(s, "reopen", node) ? outcome_of(merge_reopen(h, node, err))
                                               : NOTHING_TO_DO;
    }
    if (lists_merged_layers(h, h->defined, node) && is_first_try(s, "define", node)) {
        xmlNode *element = disk_element(h->defined, node->target);

        return outcome_of(history_define_disk(h, node->target, element, node->path, err));
    }
    struct halite_error ignored;

    /* During a commit the layers between would read other data, so they go first if they can. */
    if (can_return(s, node, base) && merge_down_is_allowed(h) &&
        (base == node->backing || !merge_up_has_room(h, node, base, &ignored))) {
        return is_first_try(s, "down", node) ? outcome_of(merge_down(h, node, base, err))
                                             : NOTHING_TO_DO;
    }
    if (base == node->backing || !is_first_try(s, "up", node)) {
        return NOTHING_TO_DO;
    }
    return outcome_of(merge_up(h, node, base, err));
}

typedef enum outcome step_fn(struct survey *s, const struct node *node, struct halite_error *err);

static enum outcome step_on_any(struct survey *s, step_fn *step, struct halite_error *err)
{
    const GPtrArray *nodes = s->graph->nodes;
    enum outcome outcome = NOTHING_TO_DO;

    for (guint i = 0; outcome == NOTHING_TO_DO && i < nodes->len; i++) {
        if (is_free(s, nodes->pdata[i])) {
            outcome = step(s, nodes->pdata[i], err);
        }
    }
    return outcome;
}

/* Frozen layers go first, so that a running guest is moved only once. */
static enum outcome take_step(struct survey *s, struct halite_error *err)
{
    enum outcome outcome = step_on_any(s, step_on_frozen, err);

    return outcome == NOTHING_TO_DO ? step_on_any(s, step_on_head, err) : outcome;
}

static void add_identity(GHashTable *set, const char *path)
{
    char *identity = halite_layer_identity(path);

    if (identity) {
        g_hash_table_add(set, identity);
    }
}

static void add_named(GHashTable *set, const struct history *h, xmlDoc *doc)
{
    g_autoptr(GPtrArray) elements =
        doc ? xml_find_all(doc, "//disk | //backingStore | //mirror") : NULL;

    for (guint i = 0; elements && i < elements->len; i++) {
        g_autofree char *path = disk_element_path(h->connection, elements->pdata[i]);

        add_identity(set, path);
    }
}

/* All that the record, the domain's XML or the header of a needed layer names. */
static GHashTable *find_needed(const struct survey *s)
{
    GHashTable *needed = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);

    add_named(needed, s->history, s->history->live);
    add_named(needed, s->history, s->history->defined);
    for (guint i = 0; i < s->graph->nodes->len; i++) {
        const struct node *node = s->graph->nodes->pdata[i];
        g_autoptr(GPtrArray) chain = node->overlays->len ? NULL : halite_chain_probe(node->path);

        add_identity(needed, node->path);
        for (guint j = 0; chain && j < chain->len; j++) {
            add_identity(needed, halite_chain_path(chain, j));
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
 * or NULL. Its name is no proof that it is ours, so it is only for telling.
 */
static const struct node *stranded_by(const struct survey *s, const struct halite_claim *claim)
{
    const char *name = strrchr(claim->path, '/');
    bool is_last = claim->is_original && !s->history->catalogue->checkpoints->len;

    for (guint i = is_missing(claim->path) ? s->graph->nodes->len : 0; i > 0; i--) {
        const struct node *node = s->graph->nodes->pdata[i - 1];

        if (node->backing && disk_has_overlay_name(node->path) &&
            !g_str_equal(node->path, claim->path) &&
            (g_str_has_suffix(node->path, name) || (is_last && node->target))) {
            return node;
        }
    }
    return NULL;
}

/* The top of a clone's disk, or the like, once there is nothing left to merge it with. */
static bool hand_over(const struct survey *s, const struct node *node)
{
    const struct history *h = s->history;
    struct halite_error ignored; /* Then the claim stays. */

    for (guint i = 0; !h->catalogue->checkpoints->len && i < h->catalogue->claims->len; i++) {
        if (stranded_by(s, h->catalogue->claims->pdata[i])) {
            return false;
        }
    }
    return node && node->target && !h->catalogue->checkpoints->len &&
           !(node->backing && node->backing->is_claimed) &&
           !g_str_has_prefix(node->path, h->catalogue->directory) &&
           halite_overlay_record(h->root, node->path, node->backing ? node->backing->path : "",
                                 &ignored);
}

/* Deletes the layer if it can go. Returns whether the claim on it can. */
static bool release(const struct survey *s, const struct halite_claim *claim, GHashTable *needed)
{
    const struct node *node = graph_find(s->graph, claim->path);
    g_autofree char *identity = halite_layer_identity(claim->path);

    if (!identity) {
        return !node && halite_file_is_gone(claim->path) && !stranded_by(s, claim);
    }
    if (claim->is_original) {
        return node ? node->target && !node->is_listed
                    : !claim->target && !external_users_reason(s->external_users, claim->path);
    }
    if (claim->target) {
        return hand_over(s, node);
    }
    if (g_hash_table_contains(needed, identity) ||
        external_users_reason(s->external_users, claim->path) ||
        halite_layer_is_open(claim->path) || unlink(claim->path) < 0) {
        return false;
    }
    halite_overlay_forget(s->history->root, claim->path);
    return true;
}

static bool delete_unneeded(const struct survey *s, struct halite_error *err)
{
    struct halite_catalogue *catalogue = s->history->catalogue;
    g_autoptr(GHashTable) needed = find_needed(s);
    guint before = catalogue->claims->len + catalogue->holds->len;

    for (guint i = catalogue->claims->len; i > 0; i--) {
        if (release(s, catalogue->claims->pdata[i - 1], needed)) {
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

static const char *why_kept(const struct survey *s, const struct halite_claim *claim)
{
    const struct node *node = graph_find(s->graph, claim->path);
    const char *reason = external_users_reason(s->external_users, claim->path);

    if (claim->is_original || (node && node->top_count)) {
        return NULL;
    }
    if (!node) {
        return reason ?: halite_layer_is_open(claim->path) ? "a QEMU still has it open" : NULL;
    }
    if (!node->target) {
        return node_is_spare(node) ? reason : NULL;
    }
    if (!node->backing || node->backing->is_listed) {
        return NULL;
    }
    if (can_return(s, node, node->backing) && !merge_down_is_allowed(s->history)) {
        return "AppArmor keeps a running guest from merging into the disk beneath; 'halite prune' "
               "does that while the domain is shut off";
    }
    return reason ?: external_users_reason(s->external_users, node->backing->path);
}

static void explain(const struct survey *s, GPtrArray *kept)
{
    const GPtrArray *claims = s->history->catalogue->claims;

    for (guint i = 0; i < claims->len; i++) {
        const struct halite_claim *claim = claims->pdata[i];
        const struct node *stranded = stranded_by(s, claim);
        const char *reason = why_kept(s, claim);

        if (stranded) {
            g_ptr_array_add(kept, g_strdup_printf("%s is not merged, because %s has been moved or "
                                                  "removed. Put that back and run 'halite prune', "
                                                  "or merge the overlays with 'virsh blockcommit'.",
                                                  stranded->path, claim->path));
        } else if (reason) {
            g_ptr_array_add(kept, g_strdup_printf("%s stays, because %s.", claim->path, reason));
        }
    }
}

bool cleanup_layers(struct history *h, GPtrArray *kept, struct halite_error *err)
{
    __attribute__((cleanup(survey_clear))) struct survey s = {
        .history = h, .tried = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL)
    };
    struct halite_error later;
    bool is_tidy = true;

    for (enum outcome outcome = DONE; outcome != NOTHING_TO_DO;) {
        struct halite_error *next = is_tidy ? err : &later;

        /* A step that could not be settled may have left anything in use. */
        if (h->catalogue->intent.kind) {
            return halite_fail(next, HALITE_IO, "an earlier step is not settled");
        }
        guint hold_count = h->catalogue->holds->len;

        if (!survey_take(&s, next) || !delete_unneeded(&s, next) || !interrupt_check(next)) {
            return false;
        }
        /* The survey may have counted a hold that has now lapsed. */
        outcome = h->catalogue->holds->len < hold_count ? DONE : take_step(&s, next);
        is_tidy &= outcome != FAILED;
    }
    if (kept) {
        explain(&s, kept);
    }
    return is_tidy;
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
        uint64_t bytes = halite_layer_size_bytes(base->path);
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
    for (guint i = 0; i < graph->nodes->len; i++) {
        struct node *head = graph->nodes->pdata[i];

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
    __attribute__((cleanup(survey_clear))) struct survey s = { h, .graph = history_graph(h) };
    guint depth = 0;
    const struct node *head = find_head(s.graph, target, &depth);

    if (depth < MAX_LAYERS || head->is_listed) {
        return true;
    }
    halite_catalogue_claim_top(h->catalogue, head->path, target);
    if (!(s.external_users = external_users_find(h, err))) {
        return false;
    }
    /* Then the checkpoint goes ahead, as long as this libvirt can handle the chain. */
    if (external_users_reason(s.external_users, head->path)) {
        return true;
    }
    return (merge_up(h, head, choose_base(head, depth - MAX_LAYERS), err) ||
            halite_fail_prefix(err, "cannot shorten the chain of disk %s", target)) &&
           history_refresh(h, err);
}

void cleanup_after_job(struct history *h, GPtrArray *kept)
{
    struct halite_error err;

    if (!cleanup_layers(h, kept, &err) && err.code != HALITE_CANCELLED) {
        progress_note("some disk layers are not yet merged, with nothing lost: %s; 'halite prune' "
                      "tries again",
                      err.message);
    }
}
