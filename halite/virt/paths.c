/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/paths.h"

char *path_of_qemu_conf(virConnect *connection)
{
    return g_strdup_printf("%s/libvirt/qemu.conf",
                           virt_is_session(connection) ? g_get_user_config_dir() : "/etc");
}

char *path_of_log(virConnect *connection, const char *name)
{
    return virt_is_session(connection)
               ? g_strdup_printf("%s/libvirt/qemu/log/%s.log", g_get_user_cache_dir(), name)
               : g_strdup_printf("/var/log/libvirt/qemu/%s.log", name);
}

char *path_of_pid(virConnect *connection, const char *name)
{
    /* For this one file, libvirt escapes the name as it would in XML. */
    static const char *const escapes[][2] = {
        { "&", "&amp;" }, { "<", "&lt;" }, { ">", "&gt;" }, { "\"", "&quot;" }, { "'", "&apos;" },
    };
    g_autoptr(GString) stem = g_string_new(name);

    for (size_t i = 0; i < G_N_ELEMENTS(escapes); i++) {
        g_string_replace(stem, escapes[i][0], escapes[i][1], 0);
    }
    return virt_is_session(connection)
               ? g_strdup_printf("%s/libvirt/qemu/run/%s.pid", g_get_user_runtime_dir(), stem->str)
               : g_strdup_printf("/run/libvirt/qemu/%s.pid", stem->str);
}

static const char *state_directory(bool is_session)
{
    return is_session ? g_get_user_config_dir() : "/var/lib";
}

char *path_of_managed_saves(bool is_session)
{
    return g_strconcat(state_directory(is_session), "/libvirt/qemu/save", NULL);
}

char *path_of_managed_save(virConnect *connection, const char *name)
{
    g_autofree char *directory = path_of_managed_saves(virt_is_session(connection));

    return g_strconcat(directory, "/", name, MANAGED_SAVE_SUFFIX, NULL);
}

char *path_of_variables(virConnect *connection, const char *stem)
{
    return g_strdup_printf("%s/libvirt/qemu/nvram/%s_VARS.fd",
                           state_directory(virt_is_session(connection)), stem);
}

char *path_of_varstore(virConnect *connection, const char *stem)
{
    return g_strdup_printf("%s/libvirt/qemu/varstore/%s.json",
                           state_directory(virt_is_session(connection)), stem);
}

char *path_of_tpm_state(virConnect *connection, const char *uuid)
{
    return virt_is_session(connection)
               ? g_strdup_printf("%s/libvirt/qemu/swtpm/%s", g_get_user_config_dir(), uuid)
               : g_strdup_printf("/var/lib/libvirt/swtpm/%s", uuid);
}
