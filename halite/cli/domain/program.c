/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/domain/program.h"

bool program_run(const char *const *argv, char **output, struct halite_error *err)
{
    g_autofree char *said = NULL, *complaint = NULL;
    g_autoptr(GError) error = NULL;
    int status;

    if (!g_spawn_sync(NULL, (char **)argv, NULL, G_SPAWN_SEARCH_PATH, NULL, NULL, &said, &complaint,
                      &status, &error)) {
        return halite_fail(err, HALITE_IO, "%s%s", error->message,
                           g_str_equal(argv[0], "qemu-img") ? "; install qemu-utils" : "");
    }
    if (status != 0) {
        return halite_fail(err, HALITE_UNSUPPORTED, "%s",
                           g_strdelimit(g_strstrip(complaint), "\n", ' '));
    }
    if (output) {
        *output = g_steal_pointer(&said);
    }
    return true;
}
