/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/checkpoint/destination.h"

#include <errno.h>
#include <sys/stat.h>

#include "halite/catalogue/image-file.h"
#include "halite/virt/disks.h"

static GPtrArray *files_of_domain(virDomain *domain, xmlDoc *live)
{
    GPtrArray *paths = g_ptr_array_new_with_free_func(g_free);

    XML_FOR_EACH (layer, live, "//disk | //backingStore") {
        char *path = disk_element_path(virDomainGetConnect(domain), layer);

        if (path) {
            g_ptr_array_add(paths, path);
        }
    }
    XML_FOR_EACH (file, live, "//nvram | //varstore/@path | //loader | //kernel | //initrd") {
        g_ptr_array_add(paths, xml_text(file, "."));
    }
    return paths;
}

static bool check_is_file(const char *path, struct halite_error *err)
{
    g_autofree char *directory = g_path_get_dirname(path);
    struct stat status;

    if (stat(directory, &status) < 0) {
        return halite_fail(err, HALITE_IO, "cannot write in %s: %s; %s", directory,
                           g_strerror(errno), errno == EACCES ? "use sudo" : "make that directory");
    }
    if (stat(path, &status) < 0) {
        /* libvirt might be able to replace a file that we cannot see. */
        return errno == ENOENT ||
               halite_fail(err, HALITE_IO, "cannot write %s: %s%s", path, g_strerror(errno),
                           errno == EACCES ? "; use sudo" : "");
    }
    return S_ISREG(status.st_mode) ||
           halite_fail(err, HALITE_INVALID, "%s is not a regular file; name one", path);
}

char *destination_check(virDomain *domain, const char *path, bool force, struct halite_error *err)
{
    if (is_standard_stream(path)) {
        return halite_fail_null(err, HALITE_INVALID,
                                "libvirt cannot restore from a stream; name a file");
    }
    if (!virt_require_local(virDomainGetConnect(domain), err) || !check_is_file(path, err)) {
        return NULL;
    }
    g_autoptr(xmlDoc) live = xml_of_domain(domain, 0, err);
    g_autoptr(GPtrArray) used = live ? files_of_domain(domain, live) : NULL;

    if (!used || !output_check(path, force, (const char *const *)used->pdata, used->len, err)) {
        return NULL;
    }
    g_autofree char *directory = g_get_current_dir();
    char *real = realpath(path, NULL);

    if (real) {
        return real;
    }
    return g_path_is_absolute(path) ? g_strdup(path) : g_build_filename(directory, path, NULL);
}
