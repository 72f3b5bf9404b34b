/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/suitability.h"

#include <string.h>

#include "halite/job/program.h"
#include "halite/virt/chain.h"
#include "halite/virt/emulator.h"

#define VIRTIOFS "/domain/devices/filesystem[driver/@type = 'virtiofs']"
#define SMALL_PAGES "/domain[not(memoryBacking/hugepages)]"
#define MEMFD "memoryBacking/source/@type = 'memfd'"

struct obstacle {
    const char *xpath;
    const char *what;
    const char *remedy;
};

static const struct obstacle not_savable[] = {
    { "/domain/devices/disk/transient", "a <transient/> disk", "remove that element" },
    { "/domain/devices/disk[@type = 'dir']", "a directory as a disk", "detach it" },
    { "/domain/devices/shmem[not(@role = 'master')]", "a <shmem> device",
      "give it role='master', or detach it" },
    { "/domain[not(clock/timer[@name = 'tsc']/@frequency)]/cpu/feature[@name = 'invtsc']"
      "[@policy = 'require' or @policy = 'force']",
      "the CPU feature invtsc", "give the tsc timer a frequency" },
};

static const struct obstacle not_lazy[] = {
    { "/domain/devices/memory[@model = 'virtio-mem']", "virtio-mem", "use DIMMs instead" },
    { "/domain/memoryBacking/hugepages/page[@size != 2048]"
      " | /domain/devices/memory/source/pagesize[. > 2048]",
      "hugetlb pages of another size than 2 MiB", "use pages of 2 MiB" },
    { "/domain/memoryBacking/locked", "locked memory", "remove <locked/>" },
    { SMALL_PAGES "[not(" MEMFD ")][memoryBacking/source/@type = 'file' or memoryBacking/access"
                  " or cpu/numa/cell/@memAccess]",
      "memory in a file, which libvirt keeps on disk unless memory_backing_dir is a tmpfs",
      "put <source type='memfd'/> and <access mode='shared'/> in <memoryBacking>" },
    { SMALL_PAGES "[" MEMFD "][memoryBacking/access/@mode = 'private'"
                  " or cpu/numa/cell/@memAccess = 'private']",
      "a private memfd", "make its access 'shared', or remove <source> and <access>" },
    { "/domain/devices/shmem", "a <shmem> device, whose memory other processes share",
      "detach it" },
    { "/domain[" MEMFD "]/devices/video/model[@blob = 'on']",
      "a display that shares its memory as blobs", "set blob='off'" },
    { "/domain/devices/hostdev[@type = 'pci' or @type = 'mdev']"
      " | /domain/devices/interface[@type = 'hostdev' or @type = 'vdpa']",
      "a host device, which pins its memory", "detach the device" },
};

static bool check_obstacles(xmlDoc *doc, const struct obstacle *list, size_t count,
                            const char *opening, struct halite_error *err)
{
    for (size_t i = 0; i < count; i++) {
        if (xml_find(doc, list[i].xpath)) {
            return halite_fail(err, HALITE_UNSUPPORTED, "%s %s; %s", opening, list[i].what,
                               list[i].remedy);
        }
    }
    return true;
}

bool check_lazy(xmlDoc *doc, struct halite_error *err)
{
    return check_obstacles(doc, not_lazy, G_N_ELEMENTS(not_lazy), "the domain has", err);
}

bool check_lazy_saves(xmlDoc *doc, struct halite_error *err)
{
    return !xml_find(doc, VIRTIOFS " | /domain/devices/*[@type = 'vhostuser']"
                                   " | /domain/devices/video[driver/@name = 'vhostuser']") ||
           halite_fail(
               err, HALITE_UNSUPPORTED,
               "the domain has virtiofs or another vhost-user device, which writes to guest memory "
               "from another process, so the guest stays paused until it is saved");
}

/* The XML names it at the latest once the domain runs. Until then it is the distribution's. */
static char *virtiofsd_of(xmlDoc *doc)
{
    static const char *const usual[] = { "/usr/libexec/virtiofsd", "/usr/lib/qemu/virtiofsd" };
    char *program = xml_text(doc, VIRTIOFS "/binary/@path");
    bool is_started_by_libvirt = xml_find(doc, VIRTIOFS "[not(source/@socket)]");

    for (size_t i = 0; !program && is_started_by_libvirt && i < G_N_ELEMENTS(usual); i++) {
        program = access(usual[i], X_OK) == 0 ? g_strdup(usual[i]) : NULL;
    }
    return program;
}

/* A virtiofsd that cannot be asked gets the benefit of the doubt. */
static bool check_virtiofs(virConnect *connection, xmlDoc *doc, struct halite_error *err)
{
    g_autofree char *program = virt_is_local(connection) ? virtiofsd_of(doc) : NULL;
    g_autofree char *features = NULL;
    const char *argv[] = { program, "--print-capabilities", NULL };

    if (virt_version(connection) < VERSION(10, 5)) {
        halite_error_set(err, HALITE_UNSUPPORTED,
                         "libvirt before 10.5 cannot save a virtiofs file system");
    } else if (program && program_run(argv, &features, IGNORE_ERROR) &&
               !strstr(features, "migrate-precopy")) {
        halite_error_set(
            err, HALITE_UNSUPPORTED,
            "%s cannot save a virtiofs file system, because it does not support migration",
            program);
    } else {
        return true;
    }
    return halite_fail_advise(err, "use the libvirt and virtiofsd of Debian 13 or later, or share "
                                   "the files over the network");
}

bool check_savable(virConnect *connection, xmlDoc *doc, struct halite_error *err)
{
    return check_obstacles(doc, not_savable, G_N_ELEMENTS(not_savable),
                           "libvirt cannot save a domain with", err) &&
           (!xml_find(doc, VIRTIOFS) || check_virtiofs(connection, doc, err)) &&
           emulator_check_saves(connection, doc, err) &&
           chain_check_all_depths(connection, doc, err);
}
