/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/nics.h"

#include "halite/job/interrupt.h"
#include "halite/net/bridge.h"
#include "halite/virt/events.h"
#include "halite/virt/monitor.h"

enum {
    BRIDGE_POLL_MS = 20,
};

G_DEFINE_AUTOPTR_CLEANUP_FUNC(virNetwork, virNetworkFree)

/* The element by itself, without the parts that `unwanted` finds. */
static char *format_nic(xmlNode *nic, const char *unwanted)
{
    g_autoptr(xmlDoc) doc = xml_copy_element(nic);

    xml_remove(xmlDocGetRootElement(doc), unwanted);
    return xml_format(doc);
}

static GHashTable *find_taken(virNetwork *network, xmlDoc *doc)
{
    GHashTable *taken = string_set_new();
    g_autofree virNetworkDHCPLease **leases = NULL;
    int count = virNetworkGetDHCPLeases(network, NULL, &leases, 0);

    for (int i = 0; i < count; i++) {
        g_hash_table_add(taken, g_strdup(leases[i]->ipaddr));
        virNetworkDHCPLeaseFree(leases[i]);
    }
    XML_FOR_EACH (address, doc, "/network/ip/@address | /network/ip/dhcp/host/@ip") {
        g_hash_table_add(taken, xml_text(address, "."));
    }
    return taken;
}

static struct reservation *probe_address(virNetwork *network, xmlDoc *doc, const char *bridge)
{
    xmlNode *range = xml_find(doc, "/network/ip/dhcp/range[contains(@start, '.')][@end]");

    if (!range) {
        return NULL;
    }
    g_autofree char *first = xml_text(range, "@start"), *last = xml_text(range, "@end");
    g_autoptr(GHashTable) taken = find_taken(network, doc);

    return reservation_probe(
        &(struct dhcp_range){ bridge, ip_parse(first), ip_parse(last), taken });
}

/* The interface of a network that only names a bridge of the host's has the type 'bridge'. */
struct reservation *nic_prepare(virDomain *domain, xmlNode *nic)
{
    g_autofree char *name = xml_text(nic, "self::*[@type = 'network']/source/@network");
    g_autofree char *bridge = xml_text(nic, "source/@bridge"), *tap = xml_text(nic, "target/@dev");
    g_autoptr(virNetwork) network =
        name && bridge && tap ? virNetworkLookupByName(virDomainGetConnect(domain), name) : NULL;
    g_autofree char *text = network ? virNetworkGetXMLDesc(network, 0) : NULL;
    g_autoptr(xmlDoc) doc = text ? xml_parse(text, IGNORE_ERROR) : NULL;

    if (!doc) {
        return NULL;
    }
    /* The kernel rounds a delay of 0 up to 2 s. A guest with one NIC can close no loop. */
    if (xml_find(doc, "/network/bridge[@delay = 0]") && !xml_find(nic, "../interface[2]")) {
        bridge_skip_forward_delay(tap);
    }
    return probe_address(network, doc, bridge);
}

bool nic_connect(virDomain *domain, xmlNode *nic, struct halite_error *err)
{
    g_autofree char *xml = format_nic(nic, "link"), *tap = xml_text(nic, "target/@dev");
    struct link link;

    while (tap && link_query(tap, &link, IGNORE_ERROR) && link.is_about_to_forward) {
        if (!interrupt_wait(-1, BRIDGE_POLL_MS, err)) {
            return false;
        }
    }
    return virDomainUpdateDeviceFlags(domain, xml, VIR_DOMAIN_AFFECT_LIVE) == 0 ||
           virt_fail(err, "cannot bring its link up");
}

/* Until then QEMU keeps the NIC, whatever the guest does, since its ROM is part of the image. */
static bool is_restored(virDomain *domain)
{
    g_autoptr(json_object) info = monitor_call(domain, "query-halite", NULL, -1, IGNORE_ERROR);

    json_object *restore = json_object_object_get(info, "restore");

    return !json_is(restore, "status", "active") &&
           !(json_count(restore, "packed-bytes") && json_flag(info, "collapsing"));
}

bool nic_unplug(virDomain *domain, xmlNode *nic, unsigned timeout_s, struct halite_error *err)
{
    int64_t since_us = g_get_monotonic_time();
    g_autofree char *xml = format_nic(nic, "link"), *mac = xml_text(nic, "mac/@address");
    /* libvirt has formatted the address, so it has no quotes. */
    g_autofree char *xpath = g_strdup_printf("/domain/devices/interface[mac/@address = '%s']", mac);
    AUTO(virt_watch) *watch =
        virt_watch_new(virDomainGetConnect(domain), domain, VIRT_DEVICE_REMOVED | VIRT_LIFECYCLE);

    /* This only asks the guest, and succeeds after a while whatever that does. */
    if (virDomainDetachDeviceFlags(domain, xml, VIR_DOMAIN_AFFECT_LIVE) < 0) {
        return virt_fail(err, "libvirt cannot unplug it");
    }
    do {
        g_autoptr(xmlDoc) live = xml_of_domain(domain, 0, err);

        if (!live || !xml_find(live, xpath)) {
            return live;
        }
        if (!is_restored(domain)) {
            since_us = g_get_monotonic_time();
        } else if (g_get_monotonic_time() - since_us > (int64_t)timeout_s * G_USEC_PER_SEC) {
            return halite_fail(err, HALITE_IO, "the guest did not let it be unplugged");
        }
    } while (virt_watch_wait(watch, err));
    return false;
}

bool nic_plug(virDomain *domain, xmlNode *nic, struct halite_error *err)
{
    g_autofree char *xml = format_nic(
        nic, "link | target/@dev | source/@portid | alias[not(starts-with(@name, 'ua-'))]");

    return virDomainAttachDeviceFlags(domain, xml, VIR_DOMAIN_AFFECT_LIVE) == 0 ||
           virt_fail(err, "cannot plug its NIC again");
}
