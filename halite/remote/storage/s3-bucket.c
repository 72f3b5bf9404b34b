/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* s3://BUCKET/PATH as a remote. As for the AWS CLI, PATH is taken as it is, not percent-decoded. */
#include "halite/remote/storage/remote-kind.h"

#include <errno.h>

#include "halite/remote/storage/s3-upload.h"

struct bucket {
    struct halite_remote remote;
    struct halite_s3 *s3;
    char *prefix; /* Empty, or it ends with a slash. */
};

static struct halite_s3 *s3_of(struct halite_remote *remote)
{
    return ((struct bucket *)remote)->s3;
}

static char *whole_key(struct halite_remote *remote, const char *key, const char *suffix)
{
    return g_strconcat(((struct bucket *)remote)->prefix, key, suffix, NULL);
}

static bool fail(struct halite_remote *remote, const char *verb, const char *key,
                 struct halite_error *err)
{
    return err->code != HALITE_CANCELLED &&
           halite_fail_prefix(err, "cannot %s %s/%s", verb, remote->url, key);
}

static bool call_on(struct halite_remote *remote, const char *verb, const char *key,
                    struct halite_s3_call *call, struct halite_error *err)
{
    g_autofree char *whole = whole_key(remote, key, NULL);

    call->key = whole;
    return halite_s3_call(s3_of(remote), call, err) || fail(remote, verb, key, err);
}

static bool bucket_has(struct halite_remote *remote, const char *key, struct halite_stored *stored,
                       struct halite_error *err)
{
    HALITE_AUTO_CALL call = { .method = "HEAD" };
    bool is_there = call_on(remote, "read", key, &call, err);

    *stored = call.stored;
    return is_there;
}

static bool bucket_renew(struct halite_remote *remote, const char *key, struct halite_error *err)
{
    HALITE_AUTO_CALL call = { "PUT", .body = "", .copies_itself = true,
                              .root = "CopyObjectResult" };

    return call_on(remote, "renew", key, &call, err);
}

static bool rule_archives(xmlNode *rule, const char *place)
{
    xmlNode *filter = halite_reply_first(rule, "Filter");
    const char *prefix =
        halite_reply_text(halite_reply_first(filter, "And") ?: filter ?: rule, "Prefix");
    xmlNode *step = halite_reply_first(rule, "Transition");

    while (step && !halite_s3_is_archive(halite_reply_text(step, "StorageClass"))) {
        step = halite_reply_next(step);
    }
    return step && g_str_equal(halite_reply_text(rule, "Status"), "Enabled") &&
           (g_str_has_prefix(place, prefix) || g_str_has_prefix(prefix, place));
}

static bool bucket_archives(struct halite_remote *remote)
{
    HALITE_AUTO_CALL call = { "GET", .query = "lifecycle=", .root = "LifecycleConfiguration" };
    struct halite_error ignored; /* It has no rules, or we may not see them. */

    halite_s3_call(s3_of(remote), &call, &ignored);
    xmlNode *rule = halite_reply_first(call.result, "Rule");

    while (rule && !rule_archives(rule, ((struct bucket *)remote)->prefix)) {
        rule = halite_reply_next(rule);
    }
    return rule;
}

static bool bucket_put(struct halite_remote *remote, const char *key,
                       const struct halite_body *body, struct halite_error *err)
{
    g_autofree char *whole = whole_key(remote, key, NULL);

    return halite_s3_upload(s3_of(remote), whole, body, err) || fail(remote, "write", key, err);
}

static bool bucket_get(struct halite_remote *remote, const char *key, void *buffer, size_t length,
                       uint64_t offset, size_t *done, struct halite_error *err)
{
    HALITE_AUTO_CALL call = { "GET", .buffer = buffer, .length = length, .offset = offset };
    bool is_read = call_on(remote, "read", key, &call, err);

    *done = call.bytes;
    return is_read;
}

static void add_contents(GPtrArray *keys, xmlNode *page, const char *prefix)
{
    REPLY_FOR_EACH (entry, page, "Contents") {
        const char *key = halite_reply_text(entry, "Key");
        g_autoptr(GTimeZone) utc = g_time_zone_new_utc();
        g_autoptr(GDateTime) time =
            g_date_time_new_from_iso8601(halite_reply_text(entry, "LastModified"), utc);

        if (g_str_has_prefix(key, prefix) && !g_str_has_suffix(key, "/")) {
            halite_listing_add(keys, key + strlen(prefix),
                               g_ascii_strtoull(halite_reply_text(entry, "Size"), NULL, 10),
                               time ? g_date_time_to_unix(time) : 0);
        }
    }
}

static GPtrArray *bucket_list(struct halite_remote *remote, const char *folder,
                              struct halite_error *err)
{
    g_autofree char *prefix = whole_key(remote, folder, "/"), *token = NULL;
    g_autoptr(GPtrArray) keys = g_ptr_array_new_with_free_func(g_free);

    for (;;) {
        g_autoptr(GString) query = g_string_new(NULL);

        halite_s3_query_add(query, "continuation-token", token);
        halite_s3_query_add(query, "list-type", "2");
        halite_s3_query_add(query, "prefix", prefix);
        HALITE_AUTO_CALL call = { "GET", .query = query->str, .root = "ListBucketResult" };

        if (!halite_s3_call(s3_of(remote), &call, err)) {
            break;
        }
        const char *next = halite_reply_text(call.result, "NextContinuationToken");

        add_contents(keys, call.result, prefix);
        if (!g_str_equal(halite_reply_text(call.result, "IsTruncated"), "true")) {
            return g_steal_pointer(&keys);
        }
        if (!*next || g_strcmp0(next, token) == 0) {
            halite_error_set(err, HALITE_UNSUPPORTED,
                             "the server cuts the listing short, and gives no way to continue it");
            break;
        }
        g_free(token);
        token = g_strdup(next);
    }
    fail(remote, "list", folder, err);
    return NULL;
}

static bool bucket_remove(struct halite_remote *remote, const char *key, struct halite_error *err)
{
    HALITE_AUTO_CALL call = { .method = "DELETE" };
    bool is_gone = call_on(remote, "remove", key, &call, err) || err->os_errno == ENOENT;

    if (call.was_given_up) {
        remote->has_unanswered_removal = true;
    }
    return is_gone;
}

static bool bucket_abort_puts(struct halite_remote *remote, const char *folder, GHashTable *keys,
                              struct halite_error *err)
{
    g_autofree char *prefix = whole_key(remote, folder, "/");

    return halite_s3_abort_uploads(s3_of(remote), prefix, strlen(((struct bucket *)remote)->prefix),
                                   keys, err) ||
           fail(remote, "end the unfinished uploads in", folder, err);
}

static void bucket_free(struct halite_remote *remote)
{
    halite_s3_free(s3_of(remote));
    g_free(((struct bucket *)remote)->prefix);
    g_free(remote->url);
    g_free(remote);
}

struct halite_remote *halite_bucket_open(const char *url, G_GNUC_UNUSED bool creates,
                                         struct halite_error *err)
{
    g_autofree char *place = g_strdup(url + strlen(HALITE_S3_SCHEME));

    while (g_str_has_suffix(place, "/")) {
        *strrchr(place, '/') = '\0';
    }
    /* It is not quoted, in case someone has put a password in it. */
    if (!g_utf8_validate(place, -1, NULL) ||
        !g_regex_match_simple("^[A-Za-z0-9][A-Za-z0-9._-]*(/(?!\\.\\.?(/|\\z))[^/[:cntrl:]]+)*\\z",
                              place, 0, 0)) {
        return halite_fail_null(
            err, HALITE_INVALID,
            "the URL must be s3://BUCKET/PATH, with no empty, '.' or '..' part; "
            "AWS_ENDPOINT_URL names the server");
    }
    const char *slash = strchrnul(place, '/');
    g_autofree char *name = g_strndup(place, (size_t)(slash - place));
    struct halite_s3 *s3 = halite_s3_new(name, err);

    if (!s3) {
        return NULL;
    }
    struct bucket bucket = {
        { g_strconcat(HALITE_S3_SCHEME, place, NULL), bucket_has, bucket_put, bucket_get,
          bucket_list, bucket_remove, bucket_free, .abort_puts = bucket_abort_puts,
          .width = HALITE_S3_WIDTH, .is_on_network = true, .archives = bucket_archives,
          .renew = bucket_renew },
        s3,
        *slash ? g_strconcat(slash + 1, "/", NULL) : g_strdup(""),
    };

    return g_memdup2(&bucket, sizeof(bucket));
}
