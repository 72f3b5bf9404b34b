/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include <fcntl.h>

#include "disk-fixture.h"
#include "halite/base/io.h"
#include "halite/disk/chain.h"
#include "halite/disk/stamp.h"
#include "halite/disk/stub.h"

#define DISK_BYTES (9 * MIB + 512)

TestSuite(stub, .init = set_up, .fini = tear_down);

static char *stub;
static int base_fd;

/* With the golden trailer. The base begins as an image would that names a file of the host. */
static GPtrArray *make_stub(void)
{
    stub = g_build_filename(directory, "disk.qcow2", NULL);
    assert_ok(halite_stub_create(stub, DISK_BYTES, 3, &err));
    shell("qemu-img create -u -f qcow2 -b /etc/passwd -F raw evil 1M; dd if=evil of=disk.raw "
          "conv=notrunc status=none; dd if=" GOLDEN_DIR "/v1-trailer of=disk.raw bs=512 seek=%d "
          "status=none",
          (int)(DISK_BYTES / 512));
    base_fd = open("disk.raw", O_RDWR);
    return halite_chain_probe(stub);
}

Test(stub, reads_the_golden_trailer_and_no_header_in_the_base)
{
    g_autoptr(GPtrArray) layers = make_stub();
    struct halite_trailer trailer;

    cr_assert_eq(layers->len, 2);
    assert_ok(halite_stub_query(stub, &trailer, &err));
    cr_assert(trailer.chunk_count == 3 && trailer.present_count == 2 && !trailer.has_map);
    cr_assert_str_eq(trailer.failure, "the server answers 503");
    cr_assert_not(halite_base_is_filled(base_fd, DISK_BYTES));

    assert_ok(halite_write_at(base_fd, "\xff", 1, DISK_BYTES + HALITE_TRAILER_AT_COUNT + 5, &err));
    cr_assert_not(halite_stub_query(stub, &trailer, &err));
    cr_assert_not(halite_base_is_filled(base_fd, DISK_BYTES));
}

Test(stub, becomes_an_ordinary_layer_with_the_stamps_that_were_foretold)
{
    g_autoptr(GPtrArray) layers = make_stub();

    halite_chain_stamp(layers);
    shell("! qemu-img info disk.qcow2 2>/dev/null");
    assert_ok(halite_write_at(base_fd, "\1", 1, DISK_BYTES + HALITE_TRAILER_AT_FLAGS + 1, &err));
    /* The second time is as after a crash just when the bit had been cleared. */
    for (int i = 0; i < 2; i++) {
        if (i) {
            shell("touch -d tomorrow disk.qcow2");
        }
        cr_assert(halite_base_is_filled(base_fd, DISK_BYTES));
        assert_ok(halite_stub_finish(stub, base_fd, DISK_BYTES, &err));
    }
    cr_assert_null(halite_chain_find_stub(layers));
    FOR_EACH (const struct halite_layer, layer, layers) {
        assert_ok(stamp_check(layer, STAMP_EXACT, &err));
    }
    shell("qemu-img check disk.qcow2; qemu-img compare -F raw disk.qcow2 disk.raw");
    g_autofree char *digest = halite_digest_of(chain("disk.qcow2 disk.raw"), 0, NULL, &err);

    assert_ok(digest);
}

Test(stub, stays_a_stub_but_chooses_no_path_when_its_socket_is_changed)
{
    g_autoptr(GPtrArray) layers = make_stub();
    g_autofree char *own = halite_stub_socket(stub);
    const char *sockets[] = { "name", HALITE_STUB_SOCKETS "/.worker", HALITE_STUB_SOCKETS "/..",
                              "/elsewhere/0123456789abcdef0123456789abcdef" };
    AUTO_CLOSE int fd = open(stub, O_RDWR);

    cr_assert_eq(strlen(own), strlen(HALITE_STUB_SOCKETS "/") + 32);
    for (size_t i = 0; i < ARRAY_COUNT(sockets); i++) {
        assert_ok(halite_layer_make_stub(fd, "disk.raw", sockets[i], "", &err));
        g_autofree char *socket = halite_stub_socket(stub);

        cr_assert_not_null(halite_chain_find_stub(layers));
        cr_assert_str_eq(socket, HALITE_STUB_SOCKETS "/");
    }
}
