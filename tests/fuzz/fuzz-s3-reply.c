/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The first byte chooses an operation on a bucket. The rest is the HTTP replies, with NULs between
 * them, that a server on loopback gives to its requests. No reply makes it write past a buffer, or
 * send a request about another key.
 */
#include <arpa/inet.h>
#include <sys/socket.h>

#include "halite/remote/storage/remote-kind.h"
#include "tests/fuzz/fuzz.h"

#define KEY "objects/key"
#define MULTIPART_BYTES (8 * MIB + 1)

static GAsyncQueue *replies; /* Of strings. */
static int listener;

static void answer(int client)
{
    char request[64 * KIB] = "";

    if (recv(client, request, sizeof(request) - 1, 0) <= 0) {
        return;
    }
    require(g_regex_match_simple("^(GET /bucket/\\?|[A-Z]+ /bucket/place/" KEY "[? ])", request,
                                 G_REGEX_RAW, 0));
    g_autofree char *reply = g_async_queue_try_pop(replies) ?: g_strdup("");
    g_autoptr(GString) text = g_string_new(reply);

    /* So that each request takes exactly one reply. */
    g_string_replace(text, "\r\n", "\r\nConnection: close\r\n", 1);
    send(client, text->str, text->len, MSG_NOSIGNAL);
    shutdown(client, SHUT_WR);
    while (recv(client, request, sizeof(request), 0) > 0) {
    }
}

static void *serve(G_GNUC_UNUSED void *opaque)
{
    for (;;) {
        AUTO_CLOSE int client = accept4(listener, NULL, NULL, SOCK_CLOEXEC);

        answer(client);
    }
    return NULL;
}

static struct halite_remote *start(void)
{
    struct sockaddr_in address = { AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
    socklen_t length = sizeof(address);
    struct halite_error err;
    pthread_t thread;

    listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(bind(listener, (struct sockaddr *)&address, length) == 0 && listen(listener, 8) == 0 &&
            getsockname(listener, (struct sockaddr *)&address, &length) == 0);
    g_autofree char *url = g_strdup_printf("http://127.0.0.1:%u", ntohs(address.sin_port));

    /* No proxy, profile or credentials of the user's. */
    clearenv();
    g_setenv("AWS_CONFIG_FILE", "/dev/null", true);
    g_setenv("AWS_SHARED_CREDENTIALS_FILE", "/dev/null", true);
    g_setenv("AWS_ENDPOINT_URL", url, true);
    g_setenv("AWS_ACCESS_KEY_ID", "fuzz", true);
    g_setenv("AWS_SECRET_ACCESS_KEY", "fuzz", true);
    g_setenv("AWS_MAX_ATTEMPTS", "1", true);
    replies = g_async_queue_new();
    require(halite_thread_start(&thread, "s3", serve, NULL, &err));
    return halite_bucket_open("s3://bucket/place", false, &err);
}

static void operate(struct halite_remote *remote, char operation)
{
    static uint8_t zeros[MULTIPART_BYTES];
    g_autoptr(GHashTable) keys = string_set_new();
    g_autoptr(GPtrArray) listing = NULL;
    struct halite_stored stored;
    struct halite_error err;
    char buffer[16];
    size_t done;

    switch (operation) {
    case 'h':
        remote->has(remote, KEY, &stored, &err);
        break;
    case 'g':
    case 'o':
        if (remote->get(remote, KEY, buffer, sizeof(buffer), operation == 'o', &done, &err)) {
            require(done <= sizeof(buffer));
        }
        break;
    case 'l':
        listing = halite_remote_list_matching(remote, "objects", "[a-z]+", &err);
        break;
    case 'p':
    case 'm':
        halite_remote_put_bytes(remote, KEY, zeros, operation == 'm' ? sizeof(zeros) : 1, &err);
        break;
    case 'd':
        remote->remove(remote, KEY, &err);
        break;
    case 'u':
        g_hash_table_add(keys, g_strdup(KEY));
        remote->abort_puts(remote, "objects", keys, &err);
        break;
    case 'a':
        remote->archives(remote);
        break;
    default:
        remote->renew(remote, KEY, &err);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct halite_remote *remote;
    g_autofree char *text = memcpy(g_malloc0(size + 1), data, size);

    require((remote = remote ?: start()));
    for (size_t at = 1; at < size; at += strlen(text + at) + 1) {
        g_async_queue_push(replies, g_strdup(text + at));
    }
    operate(remote, *text);
    for (char *unused; (unused = g_async_queue_try_pop(replies));) {
        g_free(unused);
    }
    return 0;
}
