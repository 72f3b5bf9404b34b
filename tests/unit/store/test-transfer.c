/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A directory as a remote, and disks on their way through it. */
#include <errno.h>

#include "halite/store/transfer/chunks.h"
#include "tests/unit/store/disk-fixture.h"

static struct halite_transfer transfer = { .step = step };

static void open_remote(void)
{
    set_up();
    assert_ok(transfer.remote = halite_remote_open("remote", true, &err));
}

TestSuite(transfer, .init = open_remote, .fini = tear_down);

Test(transfer, a_remote_has_puts_gets_lists_and_removes)
{
    struct halite_remote *remote = transfer.remote;
    char range[8] = "";
    uint64_t bytes;
    size_t done;

    cr_assert(!remote->has(remote, "a/b", &bytes, &err) && err.os_errno == ENOENT);
    assert_ok(halite_remote_put_bytes(remote, "a/b", "halite", 6, &err));
    assert_ok(remote->has(remote, "a/b", &bytes, &err) && bytes == 6);
    assert_ok(remote->get(remote, "a/b", range, sizeof(range), 2, &done, &err) && done == 4);
    cr_assert_str_eq(range, "lite");
    assert_ok(remote->get(remote, "a/b", range, sizeof(range), 9, &done, &err) && done == 0);
    g_autoptr(GPtrArray) before = remote->list(remote, "a", &err);

    cr_assert(before->len == 1 && g_str_equal(before->pdata[0], "b"));
    assert_ok(remote->remove(remote, "a/b", &err) && remote->remove(remote, "a/b", &err));
    g_autoptr(GPtrArray) after = remote->list(remote, "a", &err);

    cr_assert_eq(after->len, 0);
}

Test(transfer, a_directory_follows_no_link)
{
    struct halite_remote *remote = transfer.remote;
    uint64_t bytes;

    shell("mkdir outside; echo kept >outside/file; ln -s ../outside ../outside/file remote");
    cr_assert_not(remote->has(remote, "file", &bytes, &err));
    cr_assert_not(halite_remote_put_bytes(remote, "outside/file", "new", 3, &err));
    assert_ok(halite_remote_put_bytes(remote, "file", "new", 3, &err));
    shell("grep kept outside/file; grep new remote/file");
}

/* Both return how many chunks of noise moved. */
static uint64_t send_disk(const char *names, unsigned depth, const struct halite_sent_disk *below,
                          struct halite_sent_disk *sent)
{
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
    g_autofree char *digest = halite_digest_of(chain("b.qcow2 a.raw"), 0, NULL, step, &err);
    g_autofree char *sent = halite_digest_format(&b.digest);

    cr_assert_str_eq(sent, digest);
    cr_assert_eq(fetch_disk(&a, "a2.qcow2"), 3);
    cr_assert_eq(fetch_disk(&b, "b2.qcow2 a2.qcow2"), 1);
    shell("qemu-img compare b.qcow2 b2.qcow2; test $(stat -c %%s b2.qcow2) -lt 1000000");

    /* An earlier map does not vouch for chunks that have gone. */
    shell("rm -r remote/chunks");
    cr_assert_eq(send_disk("b.qcow2 a.raw", 0, &b, &again), 2);
}
