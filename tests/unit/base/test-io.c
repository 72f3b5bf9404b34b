/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Output files appear whole or not at all. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "halite/base/io.h"
#include "halite/base/output.h"
#include "tests/unit/fixture.h"

static char directory[] = "/var/tmp/halite-test-XXXXXX";

static void set_up(void)
{
    cr_assert(mkdtemp(directory) && chdir(directory) == 0);
}

static void tear_down(void)
{
    unlink("file");
    unlink("link");
    cr_assert_eq(rmdir(directory), 0, "something was left behind");
}

TestSuite(output, .init = set_up, .fini = tear_down);

static void put(const char *path, const char *text, bool commit)
{
    struct halite_output *output = halite_output_open(path, &err);

    cr_assert_ok(output && halite_write_all(halite_output_fd(output), text, strlen(text), &err));
    cr_assert_ok(!commit || halite_output_commit(output, &err));
    halite_output_free(output);
}

static void assert_holds(const char *text)
{
    AUTO_CLOSE int fd = open("file", O_RDONLY | O_CLOEXEC);
    char found[16] = { 0 };
    struct stat status;

    cr_assert(read(fd, found, sizeof(found) - 1) > 0 && fstat(fd, &status) == 0);
    cr_assert_str_eq(found, text);
    cr_assert_eq(status.st_mode & 0777, 0600);
}

Test(output, replaces_the_old_file_only_when_committed)
{
    put("file", "first", true);
    put("file", "second", false);
    assert_holds("first");
    put("file", "third", true);
    assert_holds("third");
}

Test(output, writes_through_a_symbolic_link)
{
    put("file", "first", true);
    cr_assert_eq(symlink("file", "link"), 0);
    put("link", "second", true);
    assert_holds("second");
}

Test(output, names_a_path_that_cannot_be_made)
{
    cr_assert_null(halite_output_open("missing/file", &err));
    cr_assert(strstr(err.message, "missing/file"));
    cr_assert_null(halite_output_open(".", &err));
    cr_assert_null(halite_output_open("", &err));
}
