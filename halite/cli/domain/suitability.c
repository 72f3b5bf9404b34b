/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/cli/domain/suitability.h"

#include <string.h>

#include "halite/cli/domain/chain.h"
#include "halite/cli/domain/emulator.h"
#include "halite/cli/domain/program.h"

#define VIRTIOFS "/domain/devices/filesystem[driver/@type = 'virtiofs']"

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

bool check_lazy(xmlDoc *doc, struct halite_error *err)
{
    const struct obstacle *obstacle = find_obstacle(doc, not_lazy, G_N_ELEMENTS(not_lazy));

    return !obstacle || halite_fail(err, HALITE_UNSUPPORTED, "the domain has %s; %s",
                                    obstacle->what, obstacle->remedy);
}

/* Where the XML does not name the virtiofsd, it gets the benefit of the doubt. */
static bool can_save_virtiofs(virConnect *connection, xmlDoc *doc)
{
    g_autofree char *program = xml_text(doc, VIRTIOFS "/binary/@path"), *features = NULL;
    const char *argv[] = { program, "--print-capabilities", NULL };
    struct halite_error ignored;

    return virt_version(connection) >= VERSION(10, 5) &&
           (!program || !virt_is_local(connection) || !program_run(argv, &features, &ignored) ||
            strstr(features, "migrate-precopy"));
}

bool check_savable(virConnect *connection, xmlDoc *doc, struct halite_error *err)
{
    const struct obstacle *obstacle = find_obstacle(doc, not_savable, G_N_ELEMENTS(not_savable));

    if (obstacle) {
        return halite_fail(err, HALITE_UNSUPPORTED, "libvirt cannot save a domain with %s; %s",
                           obstacle->what, obstacle->remedy);
    }
    if (xml_find(doc, VIRTIOFS) && !can_save_virtiofs(connection, doc)) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "this host's libvirt or virtiofsd cannot save a virtiofs file system; "
                           "detach it, and share the files over the network");
    }
    return emulator_check_saves(connection, doc, err) &&
           chain_check_all_depths(connection, doc, err);
}
