/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Disk images in a directory of the test's own, made with QEMU's tools. */
#ifndef HALITE_TESTS_DISK_FIXTURE_H
#define HALITE_TESTS_DISK_FIXTURE_H

#include <criterion/criterion.h>

#include "halite/disk/digest.h"

static char directory[] = "/var/tmp/halite-test-XXXXXX";
static struct halite_error err;

#define assert_ok(condition) cr_assert((condition), "%s", err.message)

G_GNUC_PRINTF(1, 2) static void shell(const char *format, ...)
{
    va_list args;
    int status;

    va_start(args, format);
    g_autofree char *line = g_strdup_vprintf(format, args);
    va_end(args);
    char *argv[] = { "/bin/sh", "-ec", line, NULL };

    cr_assert(g_spawn_sync(NULL, argv, NULL, G_SPAWN_STDOUT_TO_DEV_NULL, NULL, NULL, NULL, NULL,
                           &status, NULL));
    cr_assert_eq(status, 0, "%s", line);
}

static void set_up(void)
{
    cr_assert(mkdtemp(directory) && chdir(directory) == 0);
}

static void tear_down(void)
{
    shell("rm -r %s", directory);
}

/* From names such as "top.qcow2 base.raw". It lasts until the next call. */
static const GPtrArray *chain(const char *names)
{
    static GPtrArray *layers;
    g_auto(GStrv) paths = g_strsplit(names, " ", -1);

    g_clear_pointer(&layers, g_ptr_array_unref);
    layers = halite_chain_new();
    for (char **path = paths; *path; path++) {
        halite_chain_add(layers, *path, strrchr(*path, '.') + 1);
    }
    return layers;
}

#endif
