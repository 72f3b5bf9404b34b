/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A disk's digest depends on what the guest reads, and on nothing else. */
#include "halite/disk/layer-file.h"
#include "halite/disk/scrub.h"
#include "halite/job/progress.h"
#include "tests/unit/disk/disk-fixture.h"

static uint64_t step_total_bytes; /* What the last job said it had to do. */

static void remember_total(G_GNUC_UNUSED const char *stage, G_GNUC_UNUSED uint64_t done_bytes,
                           uint64_t total_bytes)
{
    step_total_bytes = total_bytes;
}

static void set_up_observed(void)
{
    static const struct progress_observer observer = { .report = remember_total };

    progress_observe(&observer);
    set_up();
}

TestSuite(digest, .init = set_up_observed, .fini = tear_down);

static char *digest_of(const char *names, unsigned depth, const char *known)
{
    char *digest = halite_digest_of(chain(names), depth, known, &err);

    assert_ok(digest);
    return digest;
}

static bool is_same(const char *a, const char *b)
{
    g_autofree char *first = digest_of(a, 0, NULL), *second = digest_of(b, 0, NULL);

    return g_str_equal(first, second);
}

Test(digest, never_changes_for_a_known_disk)
{
    shell("printf halite | dd of=a.raw bs=64k seek=2 status=none; truncate -s 1M a.raw");
    g_autofree char *digest = digest_of("a.raw", 0, NULL);

    cr_assert_str_eq(digest, "xxh128:1048576:3c1eb637af5341c091181c765bbe1b8d");
}

Test(digest, tells_a_bit_a_place_and_a_size_apart)
{
    shell("make() { qemu-img create -f qcow2 $1.qcow2 $2; qemu-io -c \"write $3 1\" $1.qcow2; };"
          "make a 8M '-P 2 64k'; make bit 8M '-P 3 64k'; make place 8M '-P 2 128k';"
          "make size 9M '-P 2 64k'; qemu-img convert -S 0 a.qcow2 a.raw");
    cr_assert(is_same("a.qcow2", "a.raw"));
    cr_assert_not(is_same("a.qcow2", "bit.qcow2"));
    cr_assert_not(is_same("a.qcow2", "place.qcow2"));
    cr_assert_not(is_same("a.qcow2", "size.qcow2"));
}

Test(digest, of_each_overlay_follows_from_that_of_its_backing_image)
{
    static const char *const verbs[] = { "write -P 7", "write -P 0", "write -z", "discard" };
    static const unsigned sizes_kib[] = { 9000, 9000, 12001, 7000, 7000, 13000 };
    g_autoptr(GRand) random = g_rand_new_with_seed(1);
    g_autoptr(GString) names = g_string_new("0.qcow2");

    shell("head -c 9000k /dev/urandom >flat.raw; qemu-img convert -O qcow2 flat.raw 0.qcow2");
    g_autofree char *known = digest_of(names->str, 0, NULL);

    for (unsigned i = 1; i < G_N_ELEMENTS(sizes_kib); i++) {
        g_autoptr(GString) writes = g_string_new(NULL);
        g_autofree char *name = g_strdup_printf("%u.qcow2 ", i);

        for (unsigned j = 0; j < 12; j++) {
            g_string_append_printf(writes, "-c '%s %d %dk' ", verbs[j % G_N_ELEMENTS(verbs)],
                                   512 * g_rand_int_range(random, 0, 2 * ((int)sizes_kib[i] - 300)),
                                   g_rand_int_range(random, 1, 300));
        }
        shell("qemu-img create -f qcow2 -o cluster_size=%s -b %u.qcow2 -F qcow2 %s %uk;"
              "qemu-io %s %s; qemu-img convert %s flat.raw",
              i % 2 ? "4k" : "256k,extended_l2=on", i - 1, name, sizes_kib[i], writes->str, name,
              name);
        g_string_prepend(names, name);
        g_autofree char *flat = digest_of("flat.raw", 0, NULL), *below = known;

        known = digest_of(names->str, 1, below);
        cr_assert_str_eq(known, flat, "layer %u", i);
    }
}

Test(digest, reads_only_the_layers_above_a_known_one)
{
    shell(
        "qemu-img create -f qcow2 a.qcow2 5G; qemu-io -c 'write 4G 8M' a.qcow2;"
        "qemu-img create -f qcow2 -b a.qcow2 -F qcow2 b.qcow2; qemu-io -c 'write 1G 1' b.qcow2;"
        "qemu-img create -f qcow2 -b b.qcow2 -F qcow2 c.qcow2; qemu-io -c 'write -z 4G 1' c.qcow2");
    g_autofree char *base = digest_of("a.qcow2", 0, NULL);

    cr_assert_eq(step_total_bytes, 8 * MIB);
    g_autofree char *top = digest_of("c.qcow2 b.qcow2 a.qcow2", 2, base);

    cr_assert_eq(step_total_bytes, 2 * HALITE_DISK_BLOCK_BYTES);
    g_autofree char *whole = digest_of("c.qcow2 b.qcow2 a.qcow2", 0, NULL);

    cr_assert_str_eq(top, whole);
}

Test(digest, follows_no_header_and_says_why_an_image_is_bad)
{
    shell("head -c 1M /dev/urandom >other.raw; truncate -s 1M empty.raw; cp other.raw bad.qcow2;"
          "qemu-img create -f qcow2 -b other.raw -F raw top.qcow2");
    cr_assert(is_same("top.qcow2", "empty.raw"));
    cr_assert_null(halite_digest_of(chain("bad.qcow2"), 0, NULL, &err));
    cr_assert(strstr(err.message, "not in qcow2 format"), "%s", err.message);
}

Test(digest, misses_nothing_that_is_scattered_over_a_huge_disk)
{
    shell("truncate -s 1T a.raw; qemu-io -f raw -c 'write 0 1' -c 'write 700G 1' a.raw;"
          "qemu-img create -f qcow2 -o cluster_size=4k -b a.raw -F raw b.qcow2 600G;"
          "qemu-io -c 'write 300G 1' -c 'write 307202M 1' b.qcow2;"
          "qemu-img create -f qcow2 -b b.qcow2 -F qcow2 c.qcow2 1T;"
          "qemu-io -c 'write 1023G 1' c.qcow2; qemu-img create -f qcow2 flat.qcow2 1T;"
          "for at in 0 300G 307202M 1023G; do qemu-io -c \"write $at 1\" flat.qcow2; done");
    cr_assert(is_same("c.qcow2 b.qcow2 a.raw", "flat.qcow2"));
    cr_assert_eq(step_total_bytes, 4 * HALITE_DISK_BLOCK_BYTES);
}

Test(digest, passes_over_what_is_only_preallocated)
{
    static const char *const kinds[] = { "", ",extended_l2=on", ",data_file=$PWD/data" };

    shell("truncate -s 8G flat.raw; qemu-io -f raw -c 'write 0 1' -c 'write 5000M 1' flat.raw");
    for (size_t i = 0; i < G_N_ELEMENTS(kinds); i++) {
        g_autoptr(GArray) ranges = g_array_new(false, false, sizeof(struct halite_disk_range));

        shell("qemu-img create -f qcow2 -o preallocation=metadata%s a.qcow2 8G;"
              "qemu-io -c 'write 0 1' -c 'write 5000M 1' a.qcow2",
              kinds[i]);
        cr_assert(is_same("a.qcow2", "flat.raw"), "%s", kinds[i]);
        halite_layer_add_ranges(chain("a.qcow2")->pdata[0], true, ranges);
        cr_assert_lt(ranges->len, 4, "%s", kinds[i]);
    }
}

Test(digest, sees_what_a_shorter_layer_cuts_off)
{
    shell("qemu-img create -f qcow2 a.qcow2 1100M; qemu-io -c 'write 1099M 1' a.qcow2;"
          "qemu-img create -f qcow2 -b a.qcow2 -F qcow2 b.qcow2 1090M;"
          "qemu-img create -f qcow2 -b b.qcow2 -F qcow2 c.qcow2 1100M; truncate -s 1100M zero.raw");
    g_autofree char *base = digest_of("a.qcow2", 0, NULL), *zero = digest_of("zero.raw", 0, NULL);
    g_autofree char *top = digest_of("c.qcow2 b.qcow2 a.qcow2", 2, base);

    cr_assert_str_eq(top, zero);
}

static void make_striped_disk(void)
{
    shell("for at in 0 4 124 132; do printf halite | dd of=a.raw bs=1M seek=$at status=none; done;"
          "truncate -s 140M a.raw");
}

Test(digest, scrub_has_the_golden_text)
{
    struct halite_scrub scrub = { .next = 7 };
    g_autofree char *golden = NULL;

    make_striped_disk();
    assert_ok(halite_sums_read(chain("a.raw"), HALITE_ALL_PARTS, &scrub.sums, &err));
    g_autofree char *text = halite_scrub_encode(&scrub), *digest = digest_of("a.raw", 0, NULL);

    cr_assert(g_file_get_contents(GOLDEN_DIR "/v1-scrub", &golden, NULL, NULL));
    cr_assert_str_eq(text, golden);
    scrub = halite_scrub_decode(golden);
    cr_assert(halite_scrub_is_of(&scrub, digest) && scrub.next == 7);
    golden[strlen(golden) / 2] = '\0';
    scrub = halite_scrub_decode(golden);
    cr_assert_not(halite_scrub_is_of(&scrub, digest));
}

Test(digest, scrub_finds_damage_in_its_turn_and_follows_an_overlay)
{
    struct halite_scrub scrub = { .next = 30 };

    make_striped_disk();
    shell("qemu-img create -f qcow2 -b a.raw -F raw b.qcow2; qemu-io -c 'write 3M 2M' b.qcow2");
    assert_ok(halite_sums_read(chain("a.raw"), HALITE_ALL_PARTS, &scrub.sums, &err));
    assert_ok(halite_sums_advance(chain("b.qcow2 a.raw"), 1, &scrub.sums, &err));
    assert_ok(halite_scrub_run(&scrub, chain("b.qcow2 a.raw"), HALITE_PART_COUNT, &err));
    shell("qemu-io -f raw -c 'write 133M 1' a.raw");
    assert_ok(halite_scrub_run(&scrub, chain("b.qcow2 a.raw"), 3, &err));
    cr_assert_not(halite_scrub_run(&scrub, chain("b.qcow2 a.raw"), 1, &err));
    cr_assert_eq(err.code, HALITE_CORRUPT);
}

Test(digest, layers_of_any_cluster_size_tell_what_they_hold_and_hide)
{
    static const char *const kinds[] = { "cluster_size=4k", "cluster_size=64k", "cluster_size=2M",
                                         "cluster_size=128k,extended_l2=on" };
    static const unsigned units_kib[] = { 4, 64, 2048, 4 };

    for (size_t i = 0; i < G_N_ELEMENTS(kinds) * G_N_ELEMENTS(kinds); i++) {
        size_t low = i / G_N_ELEMENTS(kinds), high = i % G_N_ELEMENTS(kinds);

        shell("qemu-img create -f qcow2 -o %s a.qcow2 8G;"
              "qemu-io -c 'write 0 2M' -c 'write 5G 4k' -c 'write 7G 4k' a.qcow2;"
              "qemu-img create -f qcow2 -o %s -b a.qcow2 -F qcow2 b.qcow2",
              kinds[low], kinds[high]);
        cr_assert_not(halite_layer_has_data("b.qcow2"));
        shell("qemu-io -c 'write -z 0 2M' -c 'write 5G 4k' -c 'write 6G 4k' b.qcow2");
        cr_assert(halite_layer_has_data("b.qcow2"));
        cr_assert_eq(halite_layer_hidden_bytes("a.qcow2", "b.qcow2"),
                     2 * MIB + MIN(units_kib[low], units_kib[high]) * KIB, "%s under %s",
                     kinds[low], kinds[high]);
    }
}
