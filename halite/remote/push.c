/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/push.h"

#include "halite/remote/index.h"
#include "halite/remote/keys.h"

struct halite_push {
    struct halite_transfer *transfer;
    struct halite_manifest *manifest;
    const char *host;
    char *full_name;
    struct halite_lock *lock;
    GPtrArray *earlier;
};

/* Of two first pushes with different keys, the one that gets the index's lock decides. */
static bool prepare_remote(const struct halite_push *push, const struct halite_key *key,
                           struct halite_reuse_policy *policy, struct halite_error *err)
{
    struct halite_remote *remote = push->transfer->remote, *plain = halite_remote_outermost(remote);
    struct halite_error ignored; /* It comes again. */
    bool is_marked = halite_remote_has(remote, HALITE_INDEX, &ignored);
    AUTO(halite_index) *index = halite_index_open(push->transfer, !is_marked, err);

    if (!index || (!is_marked && !halite_key_check(plain, key, true, err)) ||
        !halite_key_record(plain, key, true, err) ||
        (!is_marked && !halite_index_save(index, err))) {
        return false;
    }
    policy->push_count = halite_index_push_count(index, push->manifest->domain, push->host);
    halite_spare_space_keep(remote);
    return true;
}

static bool fail_taken(const struct halite_push *push, struct halite_error *err)
{
    return halite_fail(err, HALITE_INVALID, "%s has another checkpoint %s; --force replaces it",
                       push->transfer->remote->url, push->full_name);
}

static bool is_ours(const struct halite_push *push, const struct halite_manifest *other)
{
    return g_str_equal(other->checkpoint->id, push->manifest->checkpoint->id);
}

static bool read_earlier_pushes(struct halite_push *push, struct halite_reuse_policy *policy,
                                struct halite_error *err)
{
    struct halite_manifest *manifest = push->manifest;
    g_autoptr(GPtrArray) names = halite_references_list(push->transfer, manifest->domain, err);
    const struct halite_manifest *latest = NULL;
    const char *host = push->host;

    if (!names) {
        return false;
    }
    push->earlier = halite_references_read(push->transfer, names, false);
    FOR_EACH (const struct halite_manifest, other, push->earlier) {
        if (is_ours(push, other)) {
            host = other->host;
        } else if (g_str_equal(other->checkpoint->name, manifest->checkpoint->name) &&
                   !push->transfer->resends) {
            return fail_taken(push, err);
        }
        latest = g_str_equal(other->uuid, manifest->uuid) ? other : latest;
    }
    g_autofree char *full_name = latest ? halite_manifest_full_name(latest) : NULL;

    manifest->host = g_strdup(host);
    policy->last_push_s =
        full_name ? halite_reference_stat(push->transfer, full_name).written_s : 0;
    return true;
}

struct halite_push *halite_push_begin(struct halite_transfer *transfer,
                                      const struct halite_key *key,
                                      struct halite_manifest *manifest, const char *host,
                                      struct halite_error *err)
{
    AUTO(halite_push) *push = g_new(struct halite_push, 1);
    struct halite_reuse_policy policy = { 0 };

    *push = (struct halite_push){ transfer, manifest, host,
                                  .full_name = halite_manifest_full_name(manifest) };
    if (!halite_key_check(halite_remote_outermost(transfer->remote), key, true, err) ||
        !(push->lock = halite_lock_take(transfer, HALITE_LOCK_PUSH, err)) ||
        !prepare_remote(push, key, &policy, err) || !read_earlier_pushes(push, &policy, err) ||
        !halite_lock_stat(push->lock, &policy.fresh, err)) {
        return NULL;
    }
    transfer->reuse = halite_reuse_new(transfer->remote, policy);
    transfer->journal = halite_journal_new(transfer->remote);
    return TAKE(push);
}

const GPtrArray *halite_push_earlier(const struct halite_push *push)
{
    return push->earlier;
}

/* Takes what has the name out of the index, unless that is this manifest. */
static bool free_name(const struct halite_push *push, struct halite_index *index,
                      const struct halite_object *object, struct halite_error *err)
{
    const struct halite_index_entry *entry = g_hash_table_lookup(index->entries, push->full_name);

    if (!entry || halite_object_equal(&entry->manifest, object)) {
        return true;
    }
    if (!push->transfer->resends) {
        bool is_referenced = g_hash_table_contains(index->referenced, push->full_name);
        AUTO(halite_manifest) *other =
            is_referenced ? halite_reference_read(push->transfer, push->full_name, err)
                          : halite_manifest_fetch(push->transfer, &entry->manifest, err);

        if (other ? !is_ours(push, other) : is_referenced || !halite_is_lost(err)) {
            return other && fail_taken(push, err);
        }
    }
    halite_index_mark_deleted(index, push->full_name);
    return halite_index_save(index, err);
}

static bool put_reference(const struct halite_push *push, const struct halite_index *index,
                          const struct halite_object *object, struct halite_error *err)
{
    struct halite_transfer *transfer = push->transfer;
    struct halite_reference there;
    bool was_there = halite_reference_get(transfer, push->full_name, &there, IGNORE_ERROR) &&
                     halite_object_equal(&there.manifest, object);

    if (was_there) {
        struct halite_stored stored = halite_reference_stat(transfer, push->full_name);

        if (!halite_reuse_is_aging(transfer->reuse, &stored)) {
            return true;
        }
    } else if (!transfer->resends && g_hash_table_contains(index->referenced, push->full_name)) {
        /* The index says that the name is ours, so this is damage, unless a copy has brought it. */
        AUTO(halite_manifest) *other = halite_reference_read(transfer, push->full_name, err);

        if (other || !halite_is_lost(err)) {
            return other && fail_taken(push, err);
        }
    }
    if (!halite_lock_confirm(push->lock, err) || !halite_lock_confirm(index->lock, err) ||
        !halite_reference_put(transfer, push->full_name, object, err)) {
        return false;
    }
    /* This process may have been stopped in between, for long enough to be swept. */
    if (!was_there && !halite_lock_check(push->lock, err)) {
        halite_reference_remove(transfer, push->full_name, IGNORE_ERROR);
        return false;
    }
    return true;
}

static bool publish(const struct halite_push *push, const struct halite_object *object,
                    struct halite_error *err)
{
    AUTO(halite_index) *index = halite_index_open(push->transfer, true, err);

    if (!index || !free_name(push, index, object, err) ||
        !put_reference(push, index, object, err)) {
        return false;
    }
    halite_index_add(
        index, push->full_name,
        (struct halite_index_entry){
            *object, halite_reference_stat(push->transfer, push->full_name).expires_s });
    halite_index_count_push(index, push->manifest->domain, push->host);
    return halite_index_save(index, err);
}

bool halite_push_commit(struct halite_push *push, struct halite_error *err)
{
    g_autofree char *text = halite_manifest_encode(push->manifest);
    /* What could not be pulled must not seem to have been pushed. */
    AUTO(halite_manifest) *decoded = halite_manifest_decode(text, err);
    struct halite_object object;

    if (!decoded || !halite_object_send(push->transfer, text, strlen(text), &object, err) ||
        !publish(push, &object, err)) {
        return false;
    }
    halite_journal_close(push->transfer->journal);
    return true;
}

void halite_push_free(struct halite_push *push)
{
    if (push) {
        halite_reuse_free(TAKE(push->transfer->reuse));
        halite_journal_free(TAKE(push->transfer->journal));
        halite_lock_free(push->lock);
        g_clear_pointer(&push->earlier, g_ptr_array_unref);
        g_free(push->full_name);
        g_free(push);
    }
}
