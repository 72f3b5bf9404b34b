/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/domain/suitability.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "halite/cli/domain/definition.h"

struct obstacle {
    const char *xpath;
    const char *what;
    const char *remedy;
};

/* What scripts/build-qemu leaves out, and libvirt would notice only when the domain starts. */
static const struct obstacle not_built[] = {
    { "/domain/os/type[@arch != 'x86_64' and @arch != 'i686']", "a guest that is not x86",
      "keep it on the distribution's QEMU" },
    { "/domain/devices/disk//source[@protocol != 'nbd']", "network disks other than NBD",
      "attach the disk to the host as a block device" },
    { "/domain/devices/disk/driver[@type != 'raw' and @type != 'qcow2']"
      " | /domain/devices/disk//format[@type != 'raw' and @type != 'qcow2']",
      "disk formats other than raw and qcow2", "use 'qemu-img convert -O qcow2'" },
    { "/domain/devices/filesystem[not(driver/@type = 'virtiofs')]", "9p file systems",
      "use virtiofs" },
    { "/domain/devices/audio[@type != 'none' and @type != 'spice' and @type != 'file']",
      "the host's sound system", "use <audio type='spice'/>" },
    { "/domain/devices/graphics[@type != 'vnc' and @type != 'spice']"
      " | /domain/devices/graphics/gl[@enable = 'yes']"
      " | /domain/devices/video/model/acceleration[@accel3d = 'yes']",
      "OpenGL or a local display", "use plain SPICE or VNC" },
};

static const struct obstacle not_lazy[] = {
    { "/domain/devices/memory[@model = 'virtio-mem']", "virtio-mem", "use DIMMs instead" },
    { "/domain/memoryBacking/hugepages", "hugetlb memory",
      "remove <hugepages>; transparent huge pages work" },
    { "/domain/memoryBacking/locked", "locked memory", "remove <locked/>" },
    { "/domain/devices/filesystem[driver/@type = 'virtiofs'] | /domain/devices/*[@type = "
      "'vhostuser']",
      "a vhost-user device", "remove it, and the shared memory that it needs" },
    { "/domain/memoryBacking/access[@mode = 'shared'] | /domain/cpu/numa/cell[@memAccess = "
      "'shared']"
      " | /domain/memoryBacking/source[@type != 'anonymous']",
      "shared or file-backed memory", "remove <access> and <source> from <memoryBacking>" },
    { "/domain/devices/hostdev[@type = 'pci' or @type = 'mdev']"
      " | /domain/devices/interface[@type = 'hostdev' or @type = 'vdpa']",
      "a host device, which pins its memory", "detach the device" },
};

static const struct obstacle *find_obstacle(xmlDoc *doc, const struct obstacle *list, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (xml_find(doc, list[i].xpath)) {
            return &list[i];
        }
    }
    return NULL;
}

static char *emulator_beside(const char *program)
{
    if (!program || !strchr(program, '/')) {
        return NULL;
    }
    g_autofree char *directory = g_path_get_dirname(program);
    g_autofree char *path = g_build_filename(directory, HALITE_QEMU, NULL);

    return access(path, X_OK) == 0 ? g_canonicalize_filename(path, NULL) : NULL;
}

char *find_emulator(struct halite_error *err)
{
    g_autofree char *self = g_file_read_link("/proc/self/exe", NULL);
    char *path = emulator_beside(self);

    if (!path && !(path = emulator_beside(program_invocation_name)) &&
        !(path = g_find_program_in_path(HALITE_QEMU))) {
        halite_error_set(err, HALITE_INVALID,
                         "cannot find " HALITE_QEMU "; install it, or name it with --emulator");
    }
    return path;
}

/* Whether a user may search this directory or run this file. In doubt, as with an ACL, yes. */
static bool may_execute(const char *path, const struct passwd *user, gid_t group)
{
    gid_t groups[256];
    int count = G_N_ELEMENTS(groups) - 1;
    struct stat status;

    if (stat(path, &status) < 0 || getxattr(path, "system.posix_acl_access", NULL, 0) > 0 ||
        getgrouplist(user->pw_name, user->pw_gid, groups, &count) < 0) {
        return true;
    }
    if (status.st_uid == user->pw_uid) {
        return status.st_mode & S_IXUSR;
    }
    groups[count++] = group;
    for (int i = 0; i < count; i++) {
        if (groups[i] == status.st_gid) {
            return status.st_mode & S_IXGRP;
        }
    }
    return status.st_mode & S_IXOTH;
}

/* libvirt probes an emulator with CAP_DAC_OVERRIDE, so it learns this only when a domain starts. */
static bool check_reachable(virConnect *connection, const char *emulator, struct halite_error *err)
{
    g_autofree char *text =
        virt_is_local(connection) ? virConnectGetCapabilities(connection) : NULL;
    g_autoptr(xmlDoc) host = text ? xml_parse(text, err) : NULL;
    g_autofree char *label = host ? xml_text(host, "//secmodel[model = 'dac']/baselabel") : NULL;
    g_autofree char *path = realpath(emulator, NULL);
    char *rest = NULL;
    /* The label is "+UID:+GID". */
    const struct passwd *user = label ? getpwuid(strtoul(label, &rest, 10)) : NULL;

    if (!path || !user || user->pw_uid == 0 || *rest != ':') {
        return true;
    }
    for (; *path; *strrchr(path, '/') = '\0') {
        if (!may_execute(path, user, strtoul(rest + 1, NULL, 10))) {
            return halite_fail(err, HALITE_INVALID,
                               "%s is closed to QEMU's user, %s; install Halite with "
                               "scripts/install, or as a package",
                               path, user->pw_name);
        }
    }
    return true;
}

static bool check_machine(virConnect *connection, xmlDoc *doc, const char *emulator,
                          struct halite_error *err)
{
    g_autofree char *type = xml_text(doc, "/domain/@type");
    g_autofree char *machine = xml_text(doc, "/domain/os/type/@machine");
    g_autofree char *any =
        virConnectGetDomainCapabilities(connection, emulator, "x86_64", NULL, type, 0);

    if (!any) {
        return virt_fail(err, "libvirt cannot use %s", emulator);
    }
    g_autofree char *exact =
        virConnectGetDomainCapabilities(connection, emulator, "x86_64", machine, type, 0);

    return exact || halite_fail(err, HALITE_UNSUPPORTED,
                                "Halite's QEMU has no machine type '%s'; with 'virsh edit', choose "
                                "one that '" HALITE_QEMU " -machine help' lists",
                                machine);
}

bool check_runnable(virConnect *connection, xmlDoc *doc, const char *emulator,
                    struct halite_error *err)
{
    const struct obstacle *obstacle = find_obstacle(doc, not_built, G_N_ELEMENTS(not_built));

    if (obstacle) {
        return halite_fail(err, HALITE_UNSUPPORTED, "Halite's QEMU does not support %s; %s",
                           obstacle->what, obstacle->remedy);
    }
    return check_reachable(connection, emulator, err) &&
           check_machine(connection, doc, emulator, err);
}

bool check_lazy(xmlDoc *doc, struct halite_error *err)
{
    const struct obstacle *obstacle = find_obstacle(doc, not_lazy, G_N_ELEMENTS(not_lazy));

    return !obstacle || halite_fail(err, HALITE_UNSUPPORTED, "the domain has %s; %s",
                                    obstacle->what, obstacle->remedy);
}
