/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/remote/storage/s3-signature.h"

#define ALGORITHM "AWS4-HMAC-SHA256"

static int compare_names(const void *a, const void *b)
{
    g_autofree char *first = g_strdup(*(char *const *)a), *second = g_strdup(*(char *const *)b);

    *strchr(first, ':') = *strchr(second, ':') = '\0';
    return strcmp(first, second);
}

/* Each part of the scope is authenticated in turn, with the result of the last as the key. */
static char *authenticate(const char *secret, const char *scope, const char *text)
{
    g_autofree uint8_t *key = (uint8_t *)g_strconcat("AWS4", secret, NULL);
    g_auto(GStrv) parts = g_strsplit(scope, "/", -1);
    gsize length = strlen((char *)key);

    for (char **part = parts; *part; part++) {
        g_autoptr(GHmac) hmac = g_hmac_new(G_CHECKSUM_SHA256, key, length);

        g_hmac_update(hmac, (const guchar *)*part, -1);
        length = g_checksum_type_get_length(G_CHECKSUM_SHA256);
        key = g_realloc(key, length);
        g_hmac_get_digest(hmac, key, &length);
    }
    return g_compute_hmac_for_string(G_CHECKSUM_SHA256, key, length, text, -1);
}

void halite_s3_sign(const struct halite_s3_request *request,
                    const struct halite_s3_settings *settings, GDateTime *now_utc)
{
    const char *host = strstr(request->url, "//") + 2, *path = strchr(host, '/');
    const char *mark = strchrnul(path, '?');
    g_autofree char *time = g_date_time_format(now_utc, "%Y%m%dT%H%M%SZ");
    g_autoptr(GString) canonical = g_string_new(NULL), names = g_string_new(NULL);
    GPtrArray *headers = request->headers;

    lines_add(headers, "host:%.*s", (int)(path - host), host);
    g_ptr_array_add(headers, g_strconcat("x-amz-content-sha256:", request->body_sha256, NULL));
    g_ptr_array_add(headers, g_strconcat("x-amz-date:", time, NULL));
    if (settings->token && *settings->token) {
        g_ptr_array_add(headers, g_strconcat("x-amz-security-token:", settings->token, NULL));
    }
    g_ptr_array_sort(headers, compare_names);
    g_string_printf(canonical, "%s\n%.*s\n%s\n", request->method, (int)(mark - path), path,
                    *mark ? mark + 1 : "");
    for (guint i = 0; i < headers->len; i++) {
        const char *header = headers->pdata[i];

        g_string_append_printf(canonical, "%s\n", header);
        g_string_append_printf(names, "%s%.*s", i ? ";" : "", (int)strcspn(header, ":"), header);
    }
    g_string_append_printf(canonical, "\n%s\n%s", names->str, request->body_sha256);
    g_autofree char *hash = g_compute_checksum_for_string(G_CHECKSUM_SHA256, canonical->str, -1);
    g_autofree char *scope = g_strdup_printf("%.8s/%s/s3/aws4_request", time, settings->region);
    g_autofree char *text = g_strjoin("\n", ALGORITHM, time, scope, hash, NULL);
    g_autofree char *signature = authenticate(settings->secret, scope, text);

    lines_add(headers,
              "authorization:" ALGORITHM " Credential=%s/%s, "
              "SignedHeaders=%s, Signature=%s",
              settings->key_id, scope, names->str, signature);
}
