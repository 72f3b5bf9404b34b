/*
 * What a clone's NICs must not inherit from its template
 *
 * Loading a NIC gives it the link that the template had.  Most models also
 * migrate their EEPROM, so the template's MAC would outlast a reset, and some
 * refuse to load because their PCIe serial number is made from the MAC.  A
 * clone keeps all these as the command line made them.  The address that the
 * driver has programmed is loaded as ever, and lasts until the next reset.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/pci/pci_device.h"
#include "hw/pci/pcie.h"
#include "migration/vmstate.h"
#include "net/net.h"
#include "qapi/qapi-commands-net.h"
#include "nics.h"

#define DSN_HEADER_BYTES 4
#define DSN_BYTES 8

typedef struct HaliteKept {
    void *place;
    void *bytes;
    size_t length;
} HaliteKept;

struct HaliteNics {
    GArray *kept;
    GPtrArray *cut_links;           /* Their names */
};

/* By the names in the migration stream, which cannot change */
static const struct {
    const char *vmsd, *field;
} permanent_macs[] = {
    { "e1000", "eeprom_data" },
    { "e1000e", "core.eeprom" },
    { "e1000e", "core.permanent_mac" },
    { "igb", "core.eeprom" },
    { "igb", "core.permanent_mac" },
    { "pcnet", "prom" },
    { "rtl8139", "eeprom.contents" },
};

static void keep(HaliteNics *nics, void *place, size_t length)
{
    HaliteKept kept = { place, g_memdup2(place, length), length };

    g_array_append_val(nics->kept, kept);
}

static void keep_fields(HaliteNics *nics, const VMStateDescription *vmsd,
                        uint8_t *state)
{
    for (const VMStateField *f = vmsd->fields; f && f->name; f++) {
        if (f->flags == VMS_STRUCT) {
            keep_fields(nics, f->vmsd, state + f->offset);
        }
        for (size_t i = 0; i < ARRAY_SIZE(permanent_macs); i++) {
            if (g_str_equal(vmsd->name, permanent_macs[i].vmsd) &&
                g_str_equal(f->name, permanent_macs[i].field)) {
                keep(nics, state + f->offset,
                     f->size * (f->flags & VMS_ARRAY ? f->num : 1));
            }
        }
    }
}

static void keep_serial_number(HaliteNics *nics, PCIDevice *pci)
{
    uint16_t at = pci_is_express(pci)
                  ? pcie_find_capability(pci, PCI_EXT_CAP_ID_DSN) : 0;

    if (at) {
        at += DSN_HEADER_BYTES;
        keep(nics, pci->config + at, DSN_BYTES);
        keep(nics, pci->cmask + at, DSN_BYTES);
        memset(pci->cmask + at, 0, DSN_BYTES);
    }
}

static int visit_device(Object *object, void *nics)
{
    PCIDevice *pci = (PCIDevice *)object_dynamic_cast(object, TYPE_PCI_DEVICE);
    const VMStateDescription *vmsd = pci ? qdev_get_vmsd(DEVICE(pci)) : NULL;

    if (vmsd && DEVICE(pci)->realized &&
        pci_get_word(pci->config + PCI_CLASS_DEVICE) ==
        PCI_CLASS_NETWORK_ETHERNET) {
        keep_fields(nics, vmsd, (uint8_t *)pci);
        keep_serial_number(nics, pci);
    }
    return 0;
}

static void visit_nic(NICState *nic, void *opaque)
{
    HaliteNics *nics = opaque;
    NetClientState *nc = qemu_get_queue(nic);

    /* Some models filter by it, so a NIC that is in use needs the old one */
    if (nc->link_down) {
        keep(nics, &nic->conf->macaddr, sizeof(nic->conf->macaddr));
        g_ptr_array_add(nics->cut_links, g_strdup(nc->name));
    }
}

HaliteNics *qemu_halite_nics_set_aside(void)
{
    HaliteNics *nics = g_new0(HaliteNics, 1);

    nics->kept = g_array_new(false, false, sizeof(HaliteKept));
    nics->cut_links = g_ptr_array_new_with_free_func(g_free);
    object_child_foreach_recursive(object_get_root(), visit_device, nics);
    qemu_foreach_nic(visit_nic, nics);
    return nics;
}

void qemu_halite_nics_put_back(HaliteNics *nics)
{
    for (unsigned i = 0; i < nics->kept->len; i++) {
        HaliteKept *kept = &g_array_index(nics->kept, HaliteKept, i);

        memcpy(kept->place, kept->bytes, kept->length);
        g_free(kept->bytes);
    }
    for (unsigned i = 0; i < nics->cut_links->len; i++) {
        /* This fails only if the NIC has gone */
        qmp_set_link(nics->cut_links->pdata[i], false, NULL);
    }
    g_array_unref(nics->kept);
    g_ptr_array_unref(nics->cut_links);
    g_free(nics);
}
