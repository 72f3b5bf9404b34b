/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A directory as a remote, and disks on their way through it. */
#include <errno.h>
#include <fcntl.h>

#include "halite/remote/cached-object.h"
#include "halite/remote/chunks.h"
#include "halite/remote/encryption.h"
#include "halite/remote/locks.h"
#include "halite/remote/read-order.h"
#include "halite/remote/storage/remote.h"
#include "tests/unit/disk/disk-fixture.h"

static struct halite_transfer transfer;

static void begin_push(uint64_t push_count)
{
    halite_reuse_free(transfer.reuse);
    transfer.reuse =
        halite_reuse_new(transfer.remote, (struct halite_reuse_policy){ .push_count = push_count });
}

static void open_remote(void)
{
    set_up();
    assert_ok(transfer.remote = halite_remote_open("remote", true, &err));
    transfer.journal = halite_journal_new(transfer.remote);
    begin_push(0);
}

static void close_remote(void)
{
    halite_reuse_free(transfer.reuse);
    halite_journal_free(transfer.journal);
    tear_down();
}

TestSuite(transfer, .init = open_remote, .fini = close_remote);

Test(transfer, a_remote_has_puts_gets_lists_and_removes)
{
    struct halite_remote *remote = transfer.remote;
    char range[8] = "";
    struct halite_stored stored;
    size_t done;

    cr_assert(!remote->has(remote, "a/b", &stored, &err) && err.os_errno == ENOENT);
    assert_ok(halite_remote_put_bytes(remote, "a/b", "halite", 6, &err));
    assert_ok(remote->has(remote, "a/b", &stored, &err) && stored.bytes == 6);
    assert_ok(remote->get(remote, "a/b", range, sizeof(range), 2, &done, &err) && done == 4);
    cr_assert_str_eq(range, "lite");
    assert_ok(remote->get(remote, "a/b", range, sizeof(range), 9, &done, &err) && done == 0);
    g_autoptr(GPtrArray) before = remote->list(remote, "a", &err);

    cr_assert(before->len == 1 &&
              g_str_equal(((struct halite_listed *)before->pdata[0])->name, "b"));
    assert_ok(remote->remove(remote, "a/b", &err) && remote->remove(remote, "a/b", &err));
    g_autoptr(GPtrArray) after = remote->list(remote, "a", &err);

    cr_assert_eq(after->len, 0);
}

Test(transfer, a_directory_follows_no_link)
{
    struct halite_remote *remote = transfer.remote;
    struct halite_stored stored;

    shell("mkdir outside; echo kept >outside/file; ln -s ../outside ../outside/file remote");
    cr_assert_not(remote->has(remote, "file", &stored, &err));
    cr_assert_not(halite_remote_put_bytes(remote, "outside/file", "new", 3, &err));
    assert_ok(halite_remote_put_bytes(remote, "file", "new", 3, &err));
    shell("grep kept outside/file; grep new remote/file");
}

/* Both return how many chunks of noise moved. */
static uint64_t send_disk(const char *names, unsigned depth, const struct halite_sent_disk *below,
                          struct halite_sent_disk *sent)
{
    begin_push(0);
    transfer.sent_bytes = 0;
    assert_ok(halite_disk_send(&transfer, chain(names), depth, below, sent, &err));
    return (transfer.sent_bytes + MIB) / HALITE_CHUNK_BYTES;
}

static uint64_t fetch_disk(const struct halite_sent_disk *sent, const char *names)
{
    transfer.fetched_bytes = 0;
    assert_ok(halite_disk_fetch(&transfer, sent, chain(names), &err));
    return (transfer.fetched_bytes + MIB) / HALITE_CHUNK_BYTES;
}

Test(transfer, only_the_chunks_that_differ_are_sent_fetched_and_stored)
{
    struct halite_sent_disk a, b, again;

    /* The overlay changes one chunk, empties another and grows the disk by part of a third. */
    shell("head -c 12M /dev/urandom >a.raw; qemu-img create -f qcow2 -b a.raw -F raw b.qcow2 "
          "5000001k;"
          "qemu-io -c 'write 1M 1' -c 'write -z 8M 4M' -c 'write 5000000k 1k' b.qcow2;"
          "qemu-img create -f qcow2 a2.qcow2 12M;"
          "qemu-img create -f qcow2 -b a2.qcow2 -F qcow2 b2.qcow2 5000001k");
    cr_assert_eq(send_disk("a.raw", 0, NULL, &a), 3);
    cr_assert_eq(send_disk("b.qcow2 a.raw", 1, &a, &b), 1);
    cr_assert_eq(send_disk("b.qcow2 a.raw", 0, NULL, &again), 0);
    cr_assert_arr_eq(again.map.hash, b.map.hash, HALITE_HASH_BYTES);
    g_autofree char *digest = halite_digest_of(chain("b.qcow2 a.raw"), 0, NULL, &err);
    g_autofree char *sent = halite_digest_format(&b.digest);

    cr_assert_str_eq(sent, digest);
    cr_assert_eq(fetch_disk(&a, "a2.qcow2"), 3);
    cr_assert_eq(fetch_disk(&b, "b2.qcow2 a2.qcow2"), 1);
    shell("qemu-img compare b.qcow2 b2.qcow2; test $(stat -c %%s b2.qcow2) -lt 1000000");

    /* An earlier map does not vouch for chunks that have gone. */
    shell("rm -r remote/chunks");
    cr_assert_eq(send_disk("b.qcow2 a.raw", 0, &b, &again), 2);
}

#define ORDER_FOLDER "remote/read-orders/c0/"
#define ORDER_FILE ORDER_FOLDER "c0c414d9350504de798ea3bbb31e7e9f8889c3f3557031ff0b635dd442df0249"

Test(transfer, the_golden_read_order_is_found_read_and_written)
{
    static const struct halite_chunk_map *map; /* It is never freed. */
    struct halite_sent_disk sent;

    shell("truncate -s 1100M a.raw; for n in 0 2 3 5 258; do printf x | dd of=a.raw bs=4M seek=$n "
          "conv=notrunc status=none; done; install -D " GOLDEN_DIR "/v1-read-order " ORDER_FILE);
    send_disk("a.raw", 0, NULL, &sent);
    assert_ok(map = halite_chunk_map_open(&transfer, &sent, &err));
    struct halite_ordered_disk disk = {
        &transfer,
        &(struct halite_manifest){ .uuid = (char *)"0b6f3c1e-5d2a-4c89-9f47-1a2b3c4d5e6f" },
        &(struct halite_part){ .name = (char *)"vda" }, map
    };
    g_autoptr(GArray) entries = halite_read_order_get(&disk);

    cr_assert_eq(entries->len, 4);
    cr_assert_arr_eq(entries->data, ((size_t[]){ 3, 0, 4, 1 }), 4 * sizeof(size_t));
    shell("rm " ORDER_FILE);
    halite_read_order_put(&disk, entries);
    shell("cmp " GOLDEN_DIR "/v1-read-order " ORDER_FILE);
}

Test(transfer, any_range_of_an_encrypted_value_reads_back)
{
    static const size_t sizes[] = { 0, 1, 64 * KIB, 64 * KIB + 1, 4 * MIB + 5 };
    static const size_t edges[] = { 0, 1, 64 * KIB - 1, 64 * KIB, 200 * KIB, 5 * MIB };
    AUTO(halite_remote) *remote =
        halite_encrypted_open(transfer.remote, &(struct halite_key){ .bytes = { 1 } }, &err);
    g_autofree uint32_t *value = g_malloc(5 * MIB), *read = g_malloc(5 * MIB + 1);

    for (size_t i = 0; i < 5 * MIB / sizeof(*value); i++) {
        value[i] = i;
    }
    for (size_t i = 0; i < ARRAY_COUNT(sizes); i++) {
        struct halite_stored stored;

        assert_ok(halite_remote_put_bytes(remote, "a/b", value, sizes[i], &err));
        assert_ok(remote->has(remote, "a/b", &stored, &err) && stored.bytes == sizes[i]);
        for (size_t j = 0; j < ARRAY_COUNT(edges) * ARRAY_COUNT(edges); j++) {
            size_t offset = edges[j / ARRAY_COUNT(edges)],
                   length = edges[j % ARRAY_COUNT(edges)] + 1;
            size_t done;

            assert_ok(remote->get(remote, "a/b", read, length, offset, &done, &err));
            cr_assert_eq(done, MIN(length, sizes[i] - MIN(offset, sizes[i])));
            cr_assert_eq(memcmp(read, (char *)value + offset, done), 0);
        }
    }
    /* The second segment, in the place of the first. */
    shell("f=$(echo remote/encrypted/*/a/b); dd if=$f of=$f bs=65576 skip=1 count=1 conv=notrunc "
          "status=none");
    cr_assert_not(remote->get(remote, "a/b", read, 1, 0, &(size_t){ 0 }, &err));
    cr_assert_eq(err.code, HALITE_CORRUPT);
}

static bool count_read(void *count)
{
    ++*(unsigned *)count;
    return true;
}

Test(transfer, what_is_too_much_to_read_at_once_is_read_once_in_a_rotation)
{
    unsigned reads[256] = { 0 };

    shell("mkdir remote/a; for n in $(seq 0 255); do echo >remote/a/$(printf %%02x $n); done");
    for (unsigned push_count = 7; push_count < 7 + HALITE_ROTATION_PUSHES; push_count++) {
        begin_push(push_count);
        for (unsigned i = 0; i < ARRAY_COUNT(reads); i++) {
            g_autofree char *key = g_strdup_printf("a/%02x", i);

            cr_assert(halite_reuse_allows(
                transfer.reuse,
                &(struct halite_reusable){ key, GIB, true, count_read, &reads[i] }));
        }
    }
    for (unsigned i = 0; i < ARRAY_COUNT(reads); i++) {
        cr_assert_eq(reads[i], 1);
    }
}

#define ELSEWHERE "remote/locks/push-0123456789abcdef-1-01234567"

static unsigned wait_count;

static void grow_old(G_GNUC_UNUSED const char *note)
{
    wait_count++;
    shell("touch -d '16 minutes ago' " ELSEWHERE);
}

Test(transfer, a_sweep_waits_for_a_push_until_its_lock_is_abandoned)
{
    static const struct progress_observer observer = { .note = grow_old };

    progress_observe(&observer);
    shell("mkdir remote/locks; touch -d '14 minutes ago' " ELSEWHERE
          "; touch -d yesterday remote/locks/push-notes");
    halite_lock_free(halite_lock_take(&transfer, HALITE_LOCK_PUSH, &err));
    cr_assert_eq(wait_count, 0);
    AUTO(halite_lock) *lock = halite_lock_take(&transfer, HALITE_LOCK_SWEEP, &err);

    assert_ok(lock && halite_lock_confirm(lock, &err));
    cr_assert_eq(wait_count, 1);
    shell("test ! -e " ELSEWHERE "; rm remote/locks/push-notes remote/locks/sweep-*");
    cr_assert(!halite_lock_confirm(lock, &err) && !halite_lock_check(lock, &err));
}

static struct halite_part send_noise(const char *name)
{
    struct halite_part part = { .kind = HALITE_PART_MEMORY };

    shell("head -c 3000000 /dev/urandom >%s", name);
    AUTO_CLOSE int fd = open(name, O_RDONLY);

    assert_ok(halite_object_send_file(&transfer, fd, 0, &part.object, &err) &&
              halite_pieces_send(&transfer, fd, 0, &part.pieces, &err));
    return part;
}

/* Returns how much that fetched, without the list. */
static uint64_t read_through(const struct halite_cache *cache, const struct halite_part *part,
                             const char *name)
{
    struct halite_source *cached = halite_cached_object_open(&transfer, part, cache, &err);
    AUTO_CLOSE int fd = open("copy", O_WRONLY | O_CREAT | O_TRUNC, 0600);

    assert_ok(cached && halite_cached_object_load(cached, &err));
    transfer.fetched_bytes = 0;
    assert_ok(halite_cached_object_copy(cached, 0, cached->bytes, fd, 0, &err));
    halite_source_free(cached);
    shell("cmp copy %s", name);
    return transfer.fetched_bytes;
}

Test(transfer, the_cache_mends_itself_and_evicts_what_is_old_and_idle)
{
    struct halite_part a = send_noise("a"), b = send_noise("b"), c = send_noise("c");
    struct halite_cache cache = { "cache", 6 * MIB, true };

    shell("mkdir -m 700 cache");
    cr_assert_eq(read_through(&cache, &a, "a"), 3000000);
    shell("echo spoiled | dd of=$(echo cache/*) conv=notrunc status=none");
    cr_assert_eq(read_through(&cache, &a, "a"), HALITE_PIECE_BYTES);
    struct halite_source *held = halite_cached_object_open(&transfer, &a, &cache, &err);

    shell("touch -d yesterday cache/*");
    read_through(&cache, &b, "b");
    read_through(&cache, &c, "c");
    halite_source_free(held);
    shell("test $(cat cache/* | wc -c) -le 6291456");
    cr_assert_eq(read_through(&cache, &c, "c"), 0);
    cr_assert_eq(read_through(&cache, &b, "b"), 3000000);
    cr_assert_eq(read_through(&cache, &c, "c"), 0);
    cr_assert_eq(read_through(&cache, &a, "a"), 3000000);
}

Test(transfer, the_cache_of_an_encrypted_remote_is_encrypted)
{
    struct halite_remote *plain = transfer.remote;
    G_GNUC_UNUSED AUTO(halite_remote) *remote = transfer.remote =
        halite_encrypted_open(plain, &(struct halite_key){ .bytes = { 1 } }, &err);
    struct halite_part a = send_noise("a");
    struct halite_cache cache = { "cache", 6 * MIB, true };
    uint8_t wanted[1000], found[sizeof(wanted)];

    shell("mkdir -m 700 cache");
    cr_assert_eq(read_through(&cache, &a, "a"), 3000000);
    shell("test $(cmp -l a cache/* 2>/dev/null | wc -l) -gt 2980000");
    cr_assert_eq(read_through(&cache, &a, "a"), 0);
    struct halite_source *cached = halite_cached_object_open(&transfer, &a, &cache, &err);
    AUTO_CLOSE int fd = open("a", O_RDONLY);

    assert_ok(halite_cached_object_load(cached, &err));
    for (uint64_t at = 1; at < 200; at += 7) {
        assert_ok(halite_source_read(cached, found, at, at, &err) &&
                  halite_read_at(fd, wanted, at, at, &err));
        cr_assert_arr_eq(found, wanted, at);
    }
    halite_source_free(cached);
    halite_cached_object_evict(&transfer, &a, &cache);
    shell("rmdir cache");
    transfer.remote = plain;
}

Test(transfer, nothing_is_cached_where_others_can_write)
{
    struct halite_part a = send_noise("a");

    shell("mkdir -m 1777 cache");
    read_through(&(struct halite_cache){ "cache", 6 * MIB, true }, &a, "a");
    shell("rmdir cache");
}
