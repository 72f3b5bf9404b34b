/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A key that is large enough for parts names its content. So an unfinished upload of it can be
 * taken up by anyone, even while another host is at it: both send the same bytes. A part counts as
 * sent if its ETag is its MD5; where a server makes ETags otherwise, all are sent again.
 */
#include "halite/remote/storage/s3-upload.h"

#include <errno.h>
#include <inttypes.h>

#include "halite/job/parallel-for.h"

#define PART_BYTES (8 * MIB)

enum {
    MAX_PARTS = 10000
};

struct upload {
    struct halite_s3 *s3;
    const char *key;
    const struct halite_body *body;
    uint64_t part_bytes;
    char *id;
    GPtrArray *etags; /* By part; NULL until it is known. Each is its sender's. */
};

static char *query_of(const char *id, const char *name, uint64_t number)
{
    GString *query = g_string_new(NULL);

    if (name) {
        g_string_printf(query, "%s=%" PRIu64, name, number);
    }
    halite_s3_query_add(query, "uploadId", id);
    return g_string_free(query, false);
}

static bool list_uploads(struct halite_s3 *s3, const char *prefix, struct halite_s3_call *call,
                         struct halite_error *err)
{
    g_autoptr(GString) query = g_string_new(NULL);

    halite_s3_query_add(query, "prefix", prefix);
    halite_s3_query_add(query, "uploads", "");
    *call =
        (struct halite_s3_call){ "GET", .query = query->str, .root = "ListMultipartUploadsResult" };
    return halite_s3_call(s3, call, err);
}

/* What cannot be listed is sent again. */
static void list_parts(const struct upload *u)
{
    for (uint64_t after = 0, last = 0;; after = last) {
        g_autofree char *query = query_of(u->id, after ? "part-number-marker" : NULL, after);
        HALITE_AUTO_CALL call = { "GET", u->key, query, .root = "ListPartsResult" };

        halite_s3_call(u->s3, &call, IGNORE_ERROR);
        REPLY_FOR_EACH (part, call.result, "Part") {
            uint64_t number = g_ascii_strtoull(halite_reply_text(part, "PartNumber"), NULL, 10);

            if (number > last && number <= u->etags->len) {
                u->etags->pdata[number - 1] = g_strdup(halite_reply_text(part, "ETag"));
                last = number;
            }
        }
        if (last == after || !g_str_equal(halite_reply_text(call.result, "IsTruncated"), "true")) {
            return;
        }
    }
}

static bool resume(struct upload *u)
{
    HALITE_AUTO_CALL call = { 0 };
    struct halite_error ignored; /* It takes a permission of its own. */

    list_uploads(u->s3, u->key, &call, &ignored);
    REPLY_FOR_EACH (found, call.result, "Upload") {
        if (g_str_equal(halite_reply_text(found, "Key"), u->key)) {
            u->id = g_strdup(halite_reply_text(found, "UploadId"));
            list_parts(u);
            return true;
        }
    }
    return false;
}

static bool begin(struct upload *u, struct halite_error *err)
{
    HALITE_AUTO_CALL call = { "POST", u->key, "uploads=", "",
                              .root = "InitiateMultipartUploadResult" };

    if (!halite_s3_call(u->s3, &call, err)) {
        return false;
    }
    u->id = g_strdup(halite_reply_text(call.result, "UploadId"));
    return true;
}

static bool is_etag_of(const char *etag, const uint8_t *bytes, size_t length)
{
    g_autofree char *md5 = g_compute_checksum_for_data(G_CHECKSUM_MD5, bytes, length);

    return strstr(etag, md5);
}

static bool send_part(void *opaque, uint64_t index, struct halite_error *err)
{
    const struct upload *u = opaque;
    uint64_t offset = index * u->part_bytes, length = MIN(u->body->bytes - offset, u->part_bytes);
    g_autofree uint8_t *bytes = g_malloc(length);
    g_autofree char *query = query_of(u->id, "partNumber", index + 1);
    HALITE_AUTO_CALL call = { "PUT", u->key, query, bytes, .body_bytes = length };
    void **etag = &u->etags->pdata[index];

    if (!u->body->read(u->body->opaque, bytes, length, offset, err)) {
        return false;
    }
    if (*etag && is_etag_of(*etag, bytes, length)) {
        if (u->body->resumed_bytes) {
            *u->body->resumed_bytes += length;
        }
        return true;
    }
    if (!halite_s3_call(u->s3, &call, err)) {
        return false;
    }
    g_free(*etag);
    *etag = g_steal_pointer(&call.etag);
    return true;
}

static bool complete(const struct upload *u, struct halite_error *err)
{
    g_autoptr(GString) xml = g_string_new("<CompleteMultipartUpload>");
    g_autofree char *query = query_of(u->id, NULL, 0);

    for (guint i = 0; i < u->etags->len; i++) {
        g_autofree char *part =
            g_markup_printf_escaped("<Part><PartNumber>%u</PartNumber><ETag>%s</ETag></Part>",
                                    i + 1, (const char *)u->etags->pdata[i]);

        g_string_append(xml, part);
    }
    g_string_append(xml, "</CompleteMultipartUpload>");
    HALITE_AUTO_CALL call = { "POST",   u->key,   query,
                              xml->str, xml->len, .root = "CompleteMultipartUploadResult" };

    return halite_s3_call(u->s3, &call, err);
}

/* When a value of the right size was written, or 0 if there is none. */
static int64_t written_s(const struct upload *u)
{
    HALITE_AUTO_CALL call = { "HEAD", .key = u->key };

    return halite_s3_call(u->s3, &call, IGNORE_ERROR) && call.stored.bytes == u->body->bytes
               ? MAX(call.stored.written_s, 1)
               : 0;
}

static bool upload_parts(struct halite_s3 *s3, const char *key, const struct halite_body *body,
                         bool may_resume, struct halite_error *err)
{
    g_autoptr(GPtrArray) etags = g_ptr_array_new_with_free_func(g_free);
    uint64_t part_bytes = PART_BYTES * DIV_UP(body->bytes, MAX_PARTS * PART_BYTES);
    struct upload u = { s3, key, body, part_bytes, .etags = etags };

    g_ptr_array_set_size(etags, (int)DIV_UP(body->bytes, part_bytes));
    int64_t before_s = written_s(&u); /* What is there now may be damaged. */
    bool is_done = ((may_resume && resume(&u)) || begin(&u, err)) &&
                   halite_parallel_for(HALITE_S3_WIDTH, etags->len, send_part, &u, err) &&
                   complete(&u, err);

    g_free(u.id);
    /* Another host may have completed it, or we may have, in an attempt whose answer was lost. */
    return is_done || (err->os_errno == ENOENT && written_s(&u) > before_s);
}

bool halite_s3_upload(struct halite_s3 *s3, const char *key, const struct halite_body *body,
                      struct halite_error *err)
{
    if (body->bytes > PART_BYTES) {
        /* The bucket's own rules may end an old upload just as it is taken up. */
        return upload_parts(s3, key, body, true, err) ||
               (err->os_errno == ENOENT && upload_parts(s3, key, body, false, err));
    }
    g_autofree uint8_t *bytes = g_malloc(body->bytes + 1);
    HALITE_AUTO_CALL call = { "PUT", key, .body = bytes, .body_bytes = body->bytes };

    return (!body->bytes || body->read(body->opaque, bytes, body->bytes, 0, err)) &&
           halite_s3_call(s3, &call, err);
}

bool halite_s3_abort_uploads(struct halite_s3 *s3, const char *prefix, size_t skipped,
                             GHashTable *keys, struct halite_error *err)
{
    HALITE_AUTO_CALL listing = { 0 };

    if (!list_uploads(s3, prefix, &listing, err)) {
        return false;
    }
    /* Any beyond the first thousand wait for the next time. */
    REPLY_FOR_EACH (found, listing.result, "Upload") {
        g_autofree char *query = query_of(halite_reply_text(found, "UploadId"), NULL, 0);
        HALITE_AUTO_CALL call = { "DELETE", halite_reply_text(found, "Key"), .query = query };

        if (g_str_has_prefix(call.key, prefix) && g_hash_table_contains(keys, call.key + skipped) &&
            !halite_s3_call(s3, &call, err) && err->os_errno != ENOENT) {
            return false;
        }
    }
    return true;
}
