/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A value is cut into segments that are sealed one by one, so that it can be read by range. Each
 * is bound to its key and its place. Its nonce is a keyed hash of all that: sealing it again gives
 * the same bytes, which resuming an upload needs, and sealing anything else gives another nonce.
 */
#include "halite/remote/encryption.h"

#include <sodium.h>

#include "halite/base/bytes.h"

#define CONTEXT "halite01"
#define SEGMENT_BYTES (64 * KIB)
#define NONCE_BYTES crypto_aead_xchacha20poly1305_ietf_NPUBBYTES
#define EXTRA_BYTES (NONCE_BYTES + crypto_aead_xchacha20poly1305_ietf_ABYTES)
#define SEALED_BYTES (SEGMENT_BYTES + EXTRA_BYTES)

enum subkey {
    FOR_ID = 1,
    FOR_NAMES,
    FOR_NONCES,
    FOR_CIPHER,
    FOR_CACHE
};

enum {
    ID_BYTES = 16,
    STREAM_BLOCK_BYTES = 64
};

struct encrypted {
    struct halite_remote remote;
    char *prefix;
    struct halite_key names, nonces, cipher, cache;
};

struct sealing {
    const struct encrypted *self;
    const char *key;
    const struct halite_body *plain;
};

static struct halite_key derive(const struct halite_key *key, enum subkey purpose)
{
    struct halite_key derived = { 0 };

    crypto_kdf_derive_from_key(derived.bytes, sizeof(derived.bytes), purpose, CONTEXT, key->bytes);
    return derived;
}

char *halite_key_id(const struct halite_key *key)
{
    struct halite_key id = derive(key, FOR_ID);

    return sodium_bin2hex(g_malloc(2 * ID_BYTES + 1), 2 * ID_BYTES + 1, id.bytes, ID_BYTES);
}

static char *outer_key(struct halite_remote *remote, const char *key)
{
    return g_strconcat(((struct encrypted *)remote)->prefix, key, NULL);
}

/* The segment's number, then the key and a NUL. */
static GByteArray *binding_of(const char *key, uint64_t segment)
{
    GByteArray *binding = g_byte_array_set_size(g_byte_array_new(), sizeof(segment));

    store_le64(binding->data, segment);
    return g_byte_array_append(binding, (const guint8 *)key, strlen(key) + 1);
}

static void seal(const struct sealing *sealing, uint64_t segment, const uint8_t *plain,
                 size_t length, uint8_t *sealed)
{
    const struct encrypted *self = sealing->self;
    g_autoptr(GByteArray) binding = binding_of(sealing->key, segment);
    crypto_generichash_state state;

    crypto_generichash_init(&state, self->nonces.bytes, sizeof(self->nonces.bytes), NONCE_BYTES);
    crypto_generichash_update(&state, binding->data, binding->len);
    crypto_generichash_update(&state, plain, length);
    crypto_generichash_final(&state, sealed, NONCE_BYTES);
    crypto_aead_xchacha20poly1305_ietf_encrypt(sealed + NONCE_BYTES, NULL, plain, length,
                                               binding->data, binding->len, NULL, sealed,
                                               self->cipher.bytes);
}

static bool read_sealed(void *opaque, void *buffer, size_t length, uint64_t offset,
                        struct halite_error *err)
{
    const struct sealing *sealing = opaque;
    const struct halite_body *body = sealing->plain;
    g_autofree uint8_t *plain = g_malloc(SEGMENT_BYTES), *sealed = g_malloc(SEALED_BYTES);

    for (size_t done = 0, count; done < length; done += count) {
        uint64_t segment = (offset + done) / SEALED_BYTES, skipped = (offset + done) % SEALED_BYTES;
        size_t bytes = MIN(body->bytes - segment * SEGMENT_BYTES, SEGMENT_BYTES);

        if (bytes && !body->read(body->opaque, plain, bytes, segment * SEGMENT_BYTES, err)) {
            return false;
        }
        seal(sealing, segment, plain, bytes, sealed);
        count = MIN(length - done, bytes + EXTRA_BYTES - skipped);
        memcpy((uint8_t *)buffer + done, sealed + skipped, count);
    }
    return true;
}

static bool encrypted_put(struct halite_remote *remote, const char *key,
                          const struct halite_body *body, struct halite_error *err)
{
    struct sealing sealing = { (struct encrypted *)remote, key, body };
    uint64_t segments = MAX(DIV_UP(body->bytes, SEGMENT_BYTES), 1);
    struct halite_body sealed = { body->bytes + segments * EXTRA_BYTES, read_sealed, &sealing,
                                  body->resumed_bytes };
    g_autofree char *whole = outer_key(remote, key);

    return remote->outer->put(remote->outer, whole, &sealed, err);
}

static bool encrypted_has(struct halite_remote *remote, const char *key,
                          struct halite_stored *stored, struct halite_error *err)
{
    g_autofree char *whole = outer_key(remote, key);

    if (!remote->outer->has(remote->outer, whole, stored, err)) {
        return false;
    }
    stored->bytes -= MIN(stored->bytes, DIV_UP(stored->bytes, SEALED_BYTES) * EXTRA_BYTES);
    return true;
}

/* In place, after the nonce. */
static bool unseal(const struct encrypted *self, const char *key, uint64_t segment, uint8_t *sealed,
                   size_t bytes)
{
    g_autoptr(GByteArray) binding = binding_of(key, segment);

    return bytes >= EXTRA_BYTES &&
           crypto_aead_xchacha20poly1305_ietf_decrypt(
               sealed + NONCE_BYTES, NULL, NULL, sealed + NONCE_BYTES, bytes - NONCE_BYTES,
               binding->data, binding->len, sealed, self->cipher.bytes) == 0;
}

static bool encrypted_get(struct halite_remote *remote, const char *key, void *buffer,
                          size_t length, uint64_t offset, size_t *done, struct halite_error *err)
{
    uint64_t first = offset / SEGMENT_BYTES, skipped = offset % SEGMENT_BYTES;
    size_t wanted = DIV_UP(skipped + length, SEGMENT_BYTES) * SEALED_BYTES, got;
    g_autofree uint8_t *sealed = g_malloc(wanted);
    g_autofree char *whole = outer_key(remote, key);
    struct halite_remote *outer = remote->outer;

    if (!outer->get(outer, whole, sealed, wanted, first * SEALED_BYTES, &got, err)) {
        return false;
    }
    *done = 0;
    for (size_t at = 0; at < got; at += SEALED_BYTES, skipped = 0) {
        size_t bytes = MIN(got - at, SEALED_BYTES), plain_bytes = bytes - EXTRA_BYTES;

        if (!unseal((struct encrypted *)remote, key, first + at / SEALED_BYTES, sealed + at,
                    bytes)) {
            return halite_fail(err, HALITE_CORRUPT,
                               "%s/%s has been changed or damaged since it was encrypted; push "
                               "the checkpoint again with --force",
                               remote->url, whole);
        }
        size_t count = MIN(plain_bytes - MIN(skipped, plain_bytes), length - *done);

        memcpy((uint8_t *)buffer + *done, sealed + at + NONCE_BYTES + skipped, count);
        *done += count;
    }
    return true;
}

static GPtrArray *encrypted_list(struct halite_remote *remote, const char *folder,
                                 struct halite_error *err)
{
    g_autofree char *whole = outer_key(remote, folder);

    return remote->outer->list(remote->outer, whole, err);
}

static bool encrypted_remove(struct halite_remote *remote, const char *key,
                             struct halite_error *err)
{
    g_autofree char *whole = outer_key(remote, key);

    return remote->outer->remove(remote->outer, whole, err);
}

static bool encrypted_abort_puts(struct halite_remote *remote, const char *folder, GHashTable *keys,
                                 struct halite_error *err)
{
    g_autofree char *whole = outer_key(remote, folder);
    g_autoptr(GHashTable) outer_keys = string_set_new();

    FOR_EACH_KEY (key, keys) {
        g_hash_table_add(outer_keys, outer_key(remote, key));
    }
    return remote->outer->abort_puts(remote->outer, whole, outer_keys, err);
}

/* The reader checks hashes, so a stream cipher is enough. */
static void encrypted_crypt_file(struct halite_remote *remote, const char *name, uint8_t *bytes,
                                 size_t length, uint64_t offset)
{
    const uint8_t *key = ((struct encrypted *)remote)->cache.bytes;
    uint8_t nonce[crypto_stream_xchacha20_NONCEBYTES], first[STREAM_BLOCK_BYTES] = { 0 };
    size_t skipped = offset % STREAM_BLOCK_BYTES, head = MIN(length, STREAM_BLOCK_BYTES - skipped);
    uint64_t block = offset / STREAM_BLOCK_BYTES;

    crypto_generichash(nonce, sizeof(nonce), (const uint8_t *)name, strlen(name), NULL, 0);
    memcpy(first + skipped, bytes, head);
    crypto_stream_xchacha20_xor_ic(first, first, sizeof(first), nonce, block, key);
    memcpy(bytes, first + skipped, head);
    crypto_stream_xchacha20_xor_ic(bytes + head, bytes + head, length - head, nonce, block + 1,
                                   key);
}

static bool encrypted_renew(struct halite_remote *remote, const char *key, struct halite_error *err)
{
    g_autofree char *whole = outer_key(remote, key);

    return remote->outer->renew(remote->outer, whole, err);
}

static void encrypted_hash_name(struct halite_remote *remote, uint8_t hash[HALITE_HASH_BYTES])
{
    const struct halite_key *names = &((struct encrypted *)remote)->names;
    uint8_t keyed[HALITE_HASH_BYTES];

    crypto_generichash(keyed, sizeof(keyed), hash, sizeof(keyed), names->bytes,
                       sizeof(names->bytes));
    memcpy(hash, keyed, sizeof(keyed));
}

static void encrypted_free(struct halite_remote *remote)
{
    g_free(((struct encrypted *)remote)->prefix);
    sodium_memzero(remote, sizeof(struct encrypted));
    g_free(remote);
}

struct halite_remote *halite_encrypted_open(struct halite_remote *outer,
                                            const struct halite_key *key, struct halite_error *err)
{
    if (sodium_init() < 0) {
        return halite_fail_null(err, HALITE_IO, "libsodium cannot start");
    }
    g_autofree char *id = halite_key_id(key);
    struct encrypted *self = g_new(struct encrypted, 1);

    *self = (struct encrypted){
        { outer->url, encrypted_has, encrypted_put, encrypted_get, encrypted_list, encrypted_remove,
          encrypted_free, encrypted_abort_puts, encrypted_hash_name, outer->width,
          outer->is_on_network, .renew = outer->renew ? encrypted_renew : NULL, .outer = outer,
          .crypt_file = encrypted_crypt_file },
        g_strdup_printf("encrypted/%s/", id),
        derive(key, FOR_NAMES),
        derive(key, FOR_NONCES),
        derive(key, FOR_CIPHER),
        derive(key, FOR_CACHE),
    };
    return &self->remote;
}
