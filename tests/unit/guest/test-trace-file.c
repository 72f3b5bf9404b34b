/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Trace files, as restores write them and as editors leave them; and merging several. */
#include <criterion/criterion.h>

#include "halite/base/util.h"
#include "halite/convert/trace-merge.h"
#include "halite/guest/trace-file.h"
#include "tests/memory-file.h"

static struct halite_machine *machine;
static struct halite_trace trace;
static struct halite_error err;

static void set_up(void)
{
    machine = halite_machine_new("pc", &err);
    cr_assert(halite_machine_add_block(machine, "pc.ram", 2 * MIB, &err));
    cr_assert(halite_machine_add_block(machine, "#a b%\n\xff", 2 * MIB, &err));
}

static void tear_down(void)
{
    halite_machine_free(machine);
    halite_trace_clear(&trace);
}
TestSuite(trace_file, .init = set_up, .fini = tear_down);

static bool read_fd(int fd)
{
    struct halite_input input = halite_input_from_fd(&fd);

    trace.count = 0;
    return halite_trace_file_read(&input, machine, &trace, &err);
}

static bool read_text(const char *text)
{
    AUTO_CLOSE int fd = memory_file(text, strlen(text));

    return read_fd(fd);
}

Test(trace_file, reads_back_any_trace)
{
    for (unsigned seed = 1; seed <= 20; seed++) {
        struct halite_trace original = { 0 };
        AUTO_CLOSE int fd = memory_file(NULL, 0);

        srandom(seed);
        for (unsigned i = 0; i < seed * seed * 20; i++) {
            struct halite_touch touch = { random() % 1024, random() % 5 - 1 };

            halite_trace_add(&original, touch, &err);
        }
        cr_assert(halite_trace_file_write(fd, &original, machine, &err));
        cr_assert(lseek(fd, 0, SEEK_SET) == 0 && read_fd(fd), "%s", err.message);
        cr_assert_eq(trace.count, original.count);
        cr_assert_arr_eq(trace.touches, original.touches, trace.count * sizeof(*trace.touches));
        halite_trace_clear(&original);
    }
}

Test(trace_file, takes_what_editors_make)
{
    static const struct halite_touch expected[] = { { 2, 1 }, { 10, HALITE_UNKNOWN_CPU } };
    static const char *const texts[] = {
        "halite-trace 1\npc.ram 0x2000 1\npc.ram 0xa000 -\n",
        "\xef\xbb\xbfhalite-trace 1\r\npc.ram 0x2000 1\r\n\r\npc.ram 0XA000 -",
        "\n# Monday\rhalite-trace 1\r  pc.ram\t08192   1 # first\rpc.ram 0xafff - \r",
        "halite-trace 1\npc.ram 0x2000 1\nhalite-trace 1\npc%2Eram 40960 -\n",
    };

    for (size_t i = 0; i < ARRAY_COUNT(texts); i++) {
        cr_assert(read_text(texts[i]), "text %zu: %s", i, err.message);
        cr_assert_eq(trace.count, 2);
        cr_assert_arr_eq(trace.touches, expected, sizeof(expected));
    }
}

Test(trace_file, names_the_line_and_the_cause)
{
    static const char *const cases[][2] = {
        { "", "not a trace file" },
        { "pc.ram 0 0\n", "not a trace file" },
        { "halite-trace 2\n", "newer Halite" },
        { "halite-trace 1\r\n\r\npc.ram 0x20", "line 3: expected" },
        { "halite-trace 1\npc.ram 0 0 0\n", "line 2: expected" },
        { "halite-trace 1\nother 0 0\n", "no RAM block 'other'" },
        { "halite-trace 1\npc.ram%00 0 0\n", "escape" },
        { "halite-trace 1\npc.ram 0x200000 0\n", "past the end" },
        { "halite-trace 1\npc.ram -1 0\n", "not an offset" },
        { "halite-trace 1\npc.ram 8,192 0\n", "not an offset" },
        { "halite-trace 1\npc.ram 0x10000000000000000 0\n", "not an offset" },
        { "halite-trace 1\npc.ram 0 4096\n", "not a vCPU" },
    };

    for (size_t i = 0; i < ARRAY_COUNT(cases); i++) {
        cr_assert_not(read_text(cases[i][0]), "case %zu", i);
        cr_assert(strstr(err.message, cases[i][1]), "case %zu: %s", i, err.message);
    }
}

Test(trace_file, merging_puts_first_what_most_runs_touch)
{
    struct halite_touch first[] = { { 10, 0 }, { 20, 0 }, { 11, 0 }, { 30, 1 }, { 40, 0 } };
    struct halite_touch second[] = { { 50, 0 }, { 40, 1 }, { 31, 0 } };
    struct halite_touch third[] = { { 40, 1 } };
    struct halite_touch expected[] = { { 40, 0 }, { 30, 1 }, { 10, 0 }, { 20, 0 }, { 50, 0 } };
    struct halite_trace runs[] = { { first, 5, 5 }, { second, 3, 3 }, { third, 1, 1 } };

    cr_assert(halite_trace_merge(&trace, runs, ARRAY_COUNT(runs), 2, &err));
    cr_assert_eq(trace.count, ARRAY_COUNT(expected));
    cr_assert_arr_eq(trace.touches, expected, sizeof(expected));
}
