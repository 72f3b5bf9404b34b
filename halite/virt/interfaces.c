/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/interfaces.h"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(virNetwork, virNetworkFree)
G_DEFINE_AUTOPTR_CLEANUP_FUNC(virNWFilterBinding, virNWFilterBindingFree)

bool interfaces_check_bridged(xmlDoc *doc, struct halite_error *err)
{
    XML_FOR_EACH (interface, doc, CONNECTED_INTERFACES) {
        g_autofree char *mac = xml_text(interface, "mac/@address");
        g_autofree char *type =
            xml_text(interface, "virtualport/@type") ?: xml_text(interface, "@type");

        if (!g_strv_contains((const char *[]){ "bridge", "network", "ethernet", NULL }, type)) {
            return halite_fail(err, HALITE_UNSUPPORTED,
                               "its interface %s is of the type '%s'%s, whose packets cannot be "
                               "held for it; connect it to a Linux bridge or a libvirt network",
                               mac, type, g_str_equal(type, "direct") ? " (macvtap)" : "");
        }
    }
    return xml_find(doc, CONNECTED_INTERFACES) ||
           halite_fail(err, HALITE_UNSUPPORTED,
                       "it has no network interface whose link is up, so no packet could wake it; "
                       "use 'virsh managedsave'");
}

static struct dhcp_lease decode_lease(const virNetworkDHCPLease *found)
{
    struct dhcp_lease lease = { .address = ip_parse(found->ipaddr) };
    g_auto(GStrv) bytes = g_strsplit(found->clientid ?: "", ":", MAX_CLIENT_ID_BYTES);

    for (char **byte = bytes; *byte; byte++) {
        lease.client_id[lease.client_id_bytes++] = g_ascii_strtoull(*byte, NULL, 16);
    }
    return lease;
}

struct dhcp_lease interface_find_lease(virConnect *connection, xmlNode *interface,
                                       struct ip_set *addresses)
{
    g_autofree char *name = xml_text(interface, "source/@network");
    g_autofree char *mac = xml_text(interface, "mac/@address");
    g_autoptr(virNetwork) network = name ? virNetworkLookupByName(connection, name) : NULL;
    g_autofree virNetworkDHCPLease **leases = NULL;
    int count = network ? virNetworkGetDHCPLeases(network, mac, &leases, 0) : 0;
    struct dhcp_lease latest = { 0 };
    long long expiry = -1;

    for (int i = 0; i < count; i++) {
        if (leases[i]->type != VIR_IP_ADDR_TYPE_IPV4) {
            ip_set_add(addresses, ip_parse(leases[i]->ipaddr));
        } else if (leases[i]->expirytime > expiry) {
            expiry = leases[i]->expirytime;
            latest = decode_lease(leases[i]);
        }
        virNetworkDHCPLeaseFree(leases[i]);
    }
    ip_set_add(addresses, latest.address);
    return latest;
}

char *interface_describe_filter(virDomain *domain, xmlNode *interface, const char *port,
                                const struct ip_set *addresses)
{
    if (!xml_find(interface, "filterref")) {
        return NULL;
    }
    g_autoptr(xmlDoc) doc = xml_copy_element(interface);
    xmlNode *binding = xmlDocGetRootElement(doc), *filter = xml_find(binding, "filterref");

    xml_remove(binding, "@* | *[not(self::mac or self::filterref)]");
    xmlNodeSetName(binding, BAD_CAST "filterbinding");
    xml_add(binding, "portdev", "name", port, NULL);
    xmlNode *owner = xml_add(binding, "owner", NULL);

    xml_set_text(xml_add(owner, "name", NULL), virDomainGetName(domain));
    xml_set_text(xml_add(owner, "uuid", NULL), virt_uuid(domain).text);
    /* While libvirt learns, it lets everything in. */
    for (unsigned i = 0; i < addresses->count && !xml_find(filter, "*[@name = 'IP']"); i++) {
        if (addresses->addresses[i].length == 4) {
            xml_add(filter, "parameter", "name", "IP", "value",
                    ip_format(addresses->addresses[i]).text, NULL);
        }
    }
    if (!xml_find(filter, "*[@name = 'IP']")) {
        xml_remove(filter, "*[@name = 'CTRL_IP_LEARNING']");
        xml_add(filter, "parameter", "name", "CTRL_IP_LEARNING", "value", "none", NULL);
    }
    return xml_format(doc);
}

void filter_unbind(virConnect *connection, const char *port)
{
    g_autoptr(virNWFilterBinding) binding = virNWFilterBindingLookupByPortDev(connection, port);

    if (binding) {
        virNWFilterBindingDelete(binding);
    }
}

bool filter_bind(virConnect *connection, const char *port, const char *xml,
                 struct halite_error *err)
{
    filter_unbind(connection, port);
    g_autoptr(virNWFilterBinding) binding = virNWFilterBindingCreateXML(connection, xml, 0);

    return binding || virt_fail(err, "cannot apply its network filter to the port %s", port);
}
