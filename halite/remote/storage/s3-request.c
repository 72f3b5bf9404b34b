/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Each handle keeps its connection, and waits in a queue when it is idle. */
#include "halite/remote/storage/s3-request.h"

#include <curl/curl.h>
#include <errno.h>
#include <inttypes.h>
#include <libxml/parser.h>
#include <nettle/base16.h>
#include <nettle/md5.h>
#include <nettle/sha2.h>
#include <sys/mman.h>

#include "halite/job/interrupt.h"
#include "halite/remote/storage/bandwidth.h"
#include "halite/remote/storage/s3-credentials.h"
#include "halite/remote/storage/s3-signature.h"

#define MAX_REPLY_BYTES (16 * MIB)
#define ARCHIVED "InvalidObjectState"

enum {
    /* How long nothing may move. It doubles with each attempt, for a server that is just slow. */
    READ_STALL_MS = 5000,
    WRITE_STALL_MS = 15000,
    MAX_STALL_MS = 60000,
    FIRST_PAUSE_MS = 50,
    MAX_PAUSE_MS = 5000,
    /* No attempt starts later than this after the first has failed. Locks rely on that. */
    MAX_FAILING_MS = 120000,
    /* A command that has been told to stop may still make quick requests, to clear up. */
    GRACE_MS = 1000
};

enum outcome {
    DONE,
    AGAIN,
    FAILED
};

struct halite_s3 {
    struct halite_s3_settings *settings;
    struct halite_s3_credentials *credentials;
    int ca_copy; /* Or -1. */
    GAsyncQueue *idle;
};

/* Of a call's body, for all its attempts. */
struct sums {
    char sha256[2 * SHA256_DIGEST_SIZE + 1];
    uint8_t md5[MD5_DIGEST_SIZE];
};

struct attempt {
    const struct halite_s3 *s3;
    const struct halite_s3_settings *signer;
    struct halite_s3_call *call;
    CURL *curl;
    GByteArray *text; /* Whatever is not the range that was asked for. */
    uint64_t started_us, moved_us, stall_ms;
    curl_off_t moved_bytes, sent_bytes;
    bool is_cancelled;
    struct halite_error *err;
};

static const struct {
    const char *code, *remedy;
} remedies[] = {
    { "NoSuchBucket", "make the bucket first, or check its name and AWS_ENDPOINT_URL" },
    { "InvalidAccessKeyId", "check AWS_ACCESS_KEY_ID, or the profile" },
    { "SignatureDoesNotMatch", "check AWS_SECRET_ACCESS_KEY, or the profile" },
    { "ExpiredToken", "renew the credentials" },
    { "InvalidToken", "check AWS_SESSION_TOKEN" },
    { "AccessDenied", "check the credentials, and what the bucket's policy allows them" },
    { "RequestTimeTooSkewed", "set this host's clock" },
    { "AuthorizationHeaderMalformed", "set AWS_REGION to the bucket's region" },
    { ARCHIVED,
      "the object has been archived; push the checkpoint again, or have S3 restore the object" },
    { "PermanentRedirect", "set AWS_REGION to the bucket's region" },
};

/* Those that may pass, though their status does not say so. */
static const char *const passing_codes[] = {
    "InternalError",
    "SlowDown",
    "RequestTimeout",
    "IncompleteBody",
    "BadDigest",
    "OperationAborted",
    "XAmzContentSHA256Mismatch",
    NULL,
};

/* libcurl opens it for each connection, when a worker has lost the right to. With GnuTLS it takes
 * no copy in memory, so the setting is pointed at a file that anyone may open. */
static int copy_ca_bundle(struct halite_s3_settings *settings)
{
    g_autofree char *text = NULL;
    gsize length;
    AUTO_CLOSE int fd =
        settings->ca_bundle && g_file_get_contents(settings->ca_bundle, &text, &length, NULL)
            ? memfd_create("ca-bundle", MFD_CLOEXEC)
            : -1;

    if (fd < 0 || write(fd, text, length) != (ssize_t)length) {
        return -1;
    }
    g_free(settings->ca_bundle);
    settings->ca_bundle = g_strdup_printf("/proc/self/fd/%d", fd);
    return take_fd(&fd);
}

struct halite_s3 *halite_s3_new(const char *bucket, struct halite_error *err)
{
    struct halite_s3 s3 = { .settings = halite_s3_settings_new(bucket, err) };

    if (!s3.settings || !(s3.credentials = halite_s3_credentials_new(s3.settings, err))) {
        halite_s3_settings_free(s3.settings);
        return NULL;
    }
    s3.ca_copy = copy_ca_bundle(s3.settings);
    /* Before there are threads. */
    curl_global_init(CURL_GLOBAL_DEFAULT);
    xmlInitParser();
    s3.idle = g_async_queue_new_full(curl_easy_cleanup);
    return g_memdup2(&s3, sizeof(s3));
}

void halite_s3_free(struct halite_s3 *s3)
{
    if (s3) {
        g_async_queue_unref(s3->idle);
        close_fd(&s3->ca_copy);
        halite_s3_credentials_free(s3->credentials);
        halite_s3_settings_free(s3->settings);
        g_free(s3);
    }
}

void halite_s3_call_clear(struct halite_s3_call *call)
{
    g_clear_pointer(&call->etag, g_free);
    g_clear_pointer(&call->reply, xmlFreeDoc);
    call->result = NULL;
    call->bytes = 0;
}

void halite_s3_query_add(GString *query, const char *name, const char *value)
{
    if (value) {
        g_string_append_printf(query, "%s%s=", query->len ? "&" : "", name);
        g_string_append_uri_escaped(query, value, NULL, false);
    }
}

bool halite_s3_is_archive(const char *storage_class)
{
    return g_str_equal(storage_class, "GLACIER") || g_str_equal(storage_class, "DEEP_ARCHIVE");
}

static long status_of(const struct attempt *a)
{
    long status = 0;

    curl_easy_getinfo(a->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static const char *header_of(const struct attempt *a, const char *name)
{
    struct curl_header *header;

    return curl_easy_header(a->curl, name, 0, CURLH_HEADER, -1, &header) ? "" : header->value;
}

static size_t take_bytes(char *bytes, G_GNUC_UNUSED size_t one, size_t length, void *opaque)
{
    struct attempt *a = opaque;
    struct halite_s3_call *call = a->call;

    halite_bandwidth_spend(length);
    if (!call->buffer || status_of(a) / 100 != 2) {
        g_byte_array_append(a->text, (const guint8 *)bytes, length);
        return a->text->len <= MAX_REPLY_BYTES ? length : 0;
    }
    if (length > call->length - call->bytes) {
        return 0;
    }
    memcpy((char *)call->buffer + call->bytes, bytes, length);
    call->bytes += length;
    return length;
}

static int watch(void *opaque, G_GNUC_UNUSED curl_off_t to_get, curl_off_t got,
                 G_GNUC_UNUSED curl_off_t to_send, curl_off_t sent)
{
    struct attempt *a = opaque;

    halite_bandwidth_spend(MAX(sent - a->sent_bytes, 0));
    a->sent_bytes = sent;
    uint64_t now_us = halite_now_us();

    if (got + sent != a->moved_bytes) {
        a->moved_bytes = got + sent;
        a->moved_us = now_us;
    }
    a->is_cancelled = (now_us - a->started_us) / 1000 > GRACE_MS && !interrupt_check(a->err);
    return a->is_cancelled || (now_us - a->moved_us) / 1000 > a->stall_ms;
}

static struct sums sums_of(const struct halite_s3_call *call)
{
    struct sums sums = { 0 };
    uint8_t hash[SHA256_DIGEST_SIZE];
    struct sha256_ctx sha256;
    struct md5_ctx md5;

    sha256_init(&sha256);
    sha256_update(&sha256, call->body_bytes, call->body ?: "");
    sha256_digest(&sha256, sizeof(hash), hash);
    base16_encode_update(sums.sha256, sizeof(hash), hash);
    md5_init(&md5);
    md5_update(&md5, call->body_bytes, call->body ?: "");
    md5_digest(&md5, sizeof(sums.md5), sums.md5);
    return sums;
}

static struct curl_slist *headers_for(const struct attempt *a, const char *url,
                                      const struct sums *sums)
{
    const struct halite_s3_call *call = a->call;
    g_autoptr(GPtrArray) lines = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GDateTime) now = g_date_time_new_now_utc();
    struct curl_slist *headers = NULL;

    if (call->body) {
        g_ptr_array_add(lines, g_strdup("content-type:application/octet-stream"));
    }
    if (call->copies_itself) {
        g_autofree char *path = g_uri_escape_string(call->key, "/", false);

        lines_add(lines, "x-amz-copy-source:/%s/%s", a->s3->settings->bucket, path);
        g_ptr_array_add(lines, g_strdup("x-amz-metadata-directive:REPLACE"));
    } else if (g_str_equal(call->method, "PUT")) {
        /* A bucket with Object Lock takes nothing without it. */
        g_autofree char *md5 = g_base64_encode(sums->md5, sizeof(sums->md5));

        g_ptr_array_add(lines, g_strconcat("content-md5:", md5, NULL));
    }
    halite_s3_sign(&(struct halite_s3_request){ call->method, url, sums->sha256, lines }, a->signer,
                   now);
    FOR_EACH (const char, line, lines) {
        headers = curl_slist_append(headers, line);
    }
    return headers;
}

/* Returns the headers, which must outlast the attempt. */
static struct curl_slist *prepare(struct attempt *a, const struct sums *sums)
{
    const struct halite_s3_settings *settings = a->s3->settings;
    const struct halite_s3_call *call = a->call;
    g_autofree char *path = g_uri_escape_string(call->key ?: "", "/", false);
    g_autofree char *url =
        g_strconcat(settings->base, "/", path, call->query ? "?" : "", call->query, NULL);
    struct curl_slist *headers = headers_for(a, url, sums);
    g_autofree char *range =
        g_strdup_printf("%" PRIu64 "-%" PRIu64, call->offset, call->offset + call->length - 1);
    CURL *curl = a->curl;
    /* Under a limit, each connection waits after each buffer, and must not fall silent for long. */
    long buffer_bytes = (long)((halite_bandwidth_limit ? 16 : 256) * KIB);

    curl_easy_reset(curl);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, call->method);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)g_str_equal(call->method, "HEAD"));
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "halite/" HALITE_VERSION);
    curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, buffer_bytes);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_bytes);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, a);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, watch);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, a);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_RANGE, call->buffer ? range : NULL);
    if (call->body) {
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, call->body);
        curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)call->body_bytes);
        curl_easy_setopt(curl, CURLOPT_UPLOAD_BUFFERSIZE, buffer_bytes);
        /* Waiting for "100 Continue" would cost a round trip. */
        curl_easy_setopt(curl, CURLOPT_EXPECT_100_TIMEOUT_MS, 1L);
    }
    if (settings->ca_bundle) {
        curl_easy_setopt(curl, CURLOPT_CAINFO, settings->ca_bundle);
        curl_easy_setopt(curl, CURLOPT_CAPATH, NULL);
    }
    return headers;
}

static enum outcome judge_transport(const struct attempt *a, CURLcode code)
{
    const char *base = a->s3->settings->base;

    if (a->is_cancelled) {
        return FAILED;
    }
    halite_error_set(a->err, HALITE_IO, "%s: %s", base,
                     code == CURLE_ABORTED_BY_CALLBACK ? "the server has stopped answering"
                     : code == CURLE_WRITE_ERROR       ? "the server sends more than was asked for"
                                                       : curl_easy_strerror(code));
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
        halite_error_advise(a->err, "set AWS_CA_BUNDLE to the file of its certificate's authority");
        return FAILED;
    }
    return code == CURLE_URL_MALFORMAT ? FAILED : AGAIN;
}

static enum outcome judge_refusal(const struct attempt *a, long status, xmlNode *error)
{
    const char *code = halite_reply_text(error, "Code"), *remedy = NULL;
    const char *region = header_of(a, "x-amz-bucket-region");

    for (size_t i = 0; i < ARRAY_COUNT(remedies); i++) {
        remedy = g_str_equal(code, remedies[i].code) ? remedies[i].remedy : remedy;
    }
    /* The server's own message is left out, since it may quote the request's credentials. */
    halite_error_set(a->err, HALITE_IO, "the server answers %ld%s%.64s", status, *code ? " " : "",
                     code);
    if (*region && !g_str_equal(region, a->s3->settings->region)) {
        halite_error_prefix(a->err, "the bucket is in %.64s", region);
    }
    if (g_str_equal(code, ARCHIVED)) {
        a->err->code = HALITE_CORRUPT;
    }
    if (remedy) {
        halite_error_advise(a->err, remedy);
    } else if (status == 404 && a->call->key) {
        a->err->os_errno = ENOENT;
    }
    /* They may have been revoked early. The answer to a HEAD has no code that would tell. */
    if ((status == 403 || (status == 400 && (!*code || strstr(code, "Token")))) &&
        !a->call->has_new_credentials &&
        halite_s3_credentials_replace(a->s3->credentials, a->signer)) {
        a->call->has_new_credentials = true;
        return AGAIN;
    }
    return status == 408 || status == 429 || (status >= 500 && status != 501 && status != 507) ||
                   g_strv_contains(passing_codes, code)
               ? AGAIN
               : FAILED;
}

/* A body may have been cut on its way by something that then corrected its length. */
static bool is_whole_range(const struct attempt *a, long status)
{
    const struct halite_s3_call *call = a->call;
    const char *given = header_of(a, "Content-Range"), *slash = strchr(given, '/');
    g_autofree char *wanted = g_strdup_printf("bytes %" PRIu64 "-%" PRIu64 "/", call->offset,
                                              call->offset + call->bytes - 1);

    if (status != 206) {
        return call->offset == 0;
    }
    return slash && g_str_has_prefix(given, wanted) &&
           (call->bytes == call->length ||
            g_ascii_strtoull(slash + 1, NULL, 10) == call->offset + call->bytes);
}

static int64_t time_of(const char *text)
{
    return MAX(curl_getdate(text, NULL), 0);
}

static void describe(const struct attempt *a, struct halite_stored *stored)
{
    g_auto(GStrv) expiration = g_strsplit(header_of(a, "x-amz-expiration"), "\"", 3);

    stored->bytes = g_ascii_strtoull(header_of(a, "Content-Length"), NULL, 10);
    stored->written_s = time_of(header_of(a, "Last-Modified"));
    /* expiry-date="Fri, 23 Dec 2012 00:00:00 GMT", rule-id="..." */
    stored->expires_s = g_strv_length(expiration) > 1 ? time_of(expiration[1]) : 0;
    stored->is_archived = halite_s3_is_archive(header_of(a, "x-amz-storage-class")) ||
                          *header_of(a, "x-amz-archive-status");
}

static enum outcome judge(const struct attempt *a)
{
    struct halite_s3_call *call = a->call;
    long status = status_of(a);

    call->reply = halite_reply_parse(a->text);
    xmlNode *error = halite_reply_first(call->reply, "Error");

    if (call->buffer && status == 416) {
        return DONE;
    }
    /* Completing an upload can fail after its status has been sent. */
    if (status / 100 != 2 || error) {
        return judge_refusal(a, status, error);
    }
    call->etag = g_strdup(header_of(a, "ETag"));
    if (g_str_equal(call->method, "HEAD")) {
        describe(a, &call->stored);
    }
    if ((call->buffer && !is_whole_range(a, status)) ||
        (call->root && !(call->result = halite_reply_first(call->reply, call->root)))) {
        halite_error_set(
            a->err, HALITE_IO,
            "%s: the answer is cut short, or this is not an S3 server; check AWS_ENDPOINT_URL",
            a->s3->settings->base);
        return AGAIN;
    }
    return DONE;
}

static enum outcome try_once(struct halite_s3 *s3, struct halite_s3_call *call,
                             const struct sums *sums, unsigned doublings, struct halite_error *err)
{
    AUTO(halite_s3_settings) *signer = halite_s3_credentials_get(s3->credentials, err);

    if (!signer) {
        return err->code == HALITE_IO ? AGAIN : FAILED;
    }
    g_autoptr(GByteArray) text = g_byte_array_new();
    bool writes = call->body || g_str_equal(call->method, "DELETE");
    struct attempt a = {
        .s3 = s3,
        .signer = signer,
        .call = call,
        .curl = g_async_queue_try_pop(s3->idle) ?: curl_easy_init(),
        .text = text,
        .started_us = halite_now_us(),
        .moved_us = halite_now_us(),
        .stall_ms = MIN((writes ? WRITE_STALL_MS : READ_STALL_MS) << doublings, MAX_STALL_MS),
        .err = err,
    };

    if (!a.curl) {
        halite_error_set_errno(err, ENOMEM, "cannot make a request");
        return FAILED;
    }
    halite_s3_call_clear(call);
    struct curl_slist *headers = prepare(&a, sums);
    CURLcode code = curl_easy_perform(a.curl);
    enum outcome outcome = code == CURLE_OK ? judge(&a) : judge_transport(&a, code);

    curl_slist_free_all(headers);
    call->was_given_up |= code == CURLE_ABORTED_BY_CALLBACK;
    g_async_queue_push_front(s3->idle, a.curl);
    return outcome;
}

/* For a random part of the time, so that many hosts do not come back together. */
static bool back_off(unsigned doublings, struct halite_error *err)
{
    int most_ms = MIN(FIRST_PAUSE_MS << doublings, MAX_PAUSE_MS);

    return interrupt_wait(-1, g_random_int_range(most_ms / 2, most_ms), err);
}

bool halite_s3_call(struct halite_s3 *s3, struct halite_s3_call *call, struct halite_error *err)
{
    struct sums sums = sums_of(call);
    uint64_t failed_us = 0;
    enum outcome outcome;

    for (unsigned count = 0; (outcome = try_once(s3, call, &sums, MIN(count, 8), err)) == AGAIN;
         count++) {
        failed_us = failed_us ?: halite_now_us();
        if (count + 1 >= s3->settings->max_attempts ||
            (halite_now_us() - failed_us) / 1000 > MAX_FAILING_MS - MAX_PAUSE_MS ||
            !back_off(MIN(count, 8), err)) {
            break;
        }
    }
    return outcome == DONE;
}
