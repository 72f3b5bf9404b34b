/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/park/nics.h"

#include "halite/net/bridge.h"
#include "halite/virt/interfaces.h"

static bool describe_port(json_object *nic, const char *tap, struct halite_error *err)
{
    char bridge[IF_NAMESIZE];
    struct link link;

    if (!link_query(tap, &link, err)) {
        return false;
    }
    if (!link.bridge_index || !if_indextoname(link.bridge_index, bridge)) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "its interface %s is not on a Linux bridge; if its network has been "
                           "restarted, 'virsh managedsave' and 'virsh start' connect it again",
                           json_text(nic, "mac"));
    }
    g_autoptr(GArray) vlans = bridge_find_vlans(link.index, err);
    json_object *list = json_add_array(nic, "vlans");

    json_add_text(nic, "bridge", bridge);
    json_add_text(nic, "tap_mac", mac_format(link.mac).text);
    json_add_flag(nic, "isolated", link.is_isolated);
    for (guint i = 0; vlans && i < vlans->len; i++) {
        const struct bridge_vlan_info *vlan = &g_array_index(vlans, struct bridge_vlan_info, i);
        json_object *entry = json_append_object(list);

        json_add_number(entry, "id", vlan->vid);
        json_add_number(entry, "flags", vlan->flags);
    }
    return vlans;
}

json_object *park_nics_describe(virDomain *domain, xmlDoc *live, struct halite_error *err)
{
    g_autoptr(json_object) nics = json_object_new_array();

    if (!interfaces_check_bridged(live, err)) {
        return NULL;
    }
    XML_FOR_EACH (interface, live, CONNECTED_INTERFACES) {
        g_autofree char *mac = xml_text(interface, "mac/@address");
        g_autofree char *tap = xml_text(interface, "target/@dev");
        g_autofree char *key = g_strconcat(virt_uuid(domain).text, mac, NULL);
        g_autofree char *hash = g_compute_checksum_for_string(G_CHECKSUM_SHA256, key, -1);
        g_autofree char *port = g_strdup_printf("park%.10s", hash);
        json_object *nic = json_append_object(nics);

        json_add_text(nic, "mac", mac);
        json_add_text(nic, "port", port);
        json_add_flag(nic, "libvirt_keeps_table",
                      xml_find(interface, "source[@macTableManager = 'libvirt']"));
        if (!describe_port(nic, tap ?: "", err)) {
            return NULL;
        }
    }
    return g_steal_pointer(&nics);
}

static void add_addresses(json_object *nic, const char *key, const struct ip_set *set)
{
    json_object *list = json_add_array(nic, key);

    for (unsigned i = 0; i < set->count; i++) {
        json_object_array_add(list, json_object_new_string(ip_format(set->addresses[i]).text));
    }
}

static void take_addresses(json_object *nic, const char *key, struct ip_set *set)
{
    JSON_FOR_EACH (address, nic, key) {
        ip_set_add(set, ip_parse(json_object_get_string(address)));
    }
}

/* The first address goes into the filter, so those come first that the guest cannot make up. */
bool park_nic_resolve(json_object *nic, virDomain *domain, xmlDoc *live,
                      const struct ip_set *claimed)
{
    struct mac mac = park_nic_mac(nic);
    g_autofree char *xpath =
        g_strdup_printf(CONNECTED_INTERFACES "[mac/@address = '%s']", mac_format(mac).text);
    xmlNode *interface = xml_find(live, xpath);
    struct ip_set set = { 0 };
    struct dhcp_lease lease = interface_find_lease(virDomainGetConnect(domain), interface, &set);

    link_find_neighbour((int)if_nametoindex(json_text(nic, "bridge")), mac, &set);
    take_addresses(nic, "given_addresses", &set);
    ip_set_merge(&set, claimed);
    /* Whether another server has leased it cannot be told. */
    for (unsigned i = 0; i < set.count && !xml_find(interface, "self::*[@type = 'network']"); i++) {
        if (!lease.address.length && set.addresses[i].length == 4) {
            lease = (struct dhcp_lease){ set.addresses[i], .is_guess = true };
        }
    }
    g_autofree char *filter =
        interface_describe_filter(domain, interface, json_text(nic, "port"), &set);
    g_autofree char *client_id = g_base64_encode(lease.client_id, lease.client_id_bytes);

    add_addresses(nic, "addresses", &set);
    json_add_text(nic, "lease", lease.address.length ? ip_format(lease.address).text : NULL);
    json_add_flag(nic, "lease_is_guess", lease.is_guess);
    json_add_text(nic, "client_id", client_id);
    json_add_text(nic, "filter", filter);
    return set.count;
}

void park_nics_apply_policy(json_object *nics, const struct park_policy *policy)
{
    for (size_t i = 0; i < json_length(nics); i++) {
        json_add_text(json_item(nics, i), "ports", policy->ports);
    }
    if (json_length(nics)) {
        add_addresses(json_item(nics, 0), "given_addresses", &policy->addresses);
    }
}

struct mac park_nic_mac(json_object *nic)
{
    return mac_parse(json_text(nic, "mac"));
}

struct stand_in_config park_nic_config(json_object *nic, enum stand_in_mode mode)
{
    struct stand_in_config config = { mode, .mac = park_nic_mac(nic) };
    gsize id_bytes;
    g_autofree guchar *id = g_base64_decode(json_text(nic, "client_id"), &id_bytes);
    struct link bridge;

    take_addresses(nic, "given_addresses", &config.addresses);
    take_addresses(nic, "addresses", &config.addresses);
    port_set_parse(json_text(nic, "ports"), &config.ports);
    config.lease.address = ip_parse(json_text(nic, "lease"));
    config.lease.is_guess = json_flag(nic, "lease_is_guess");
    config.lease.client_id_bytes = MIN(id_bytes, MAX_CLIENT_ID_BYTES);
    memcpy(config.lease.client_id, id, config.lease.client_id_bytes);
    if (mode == STAND_IN_PROBE && link_query(json_text(nic, "bridge"), &bridge, IGNORE_ERROR)) {
        config.host_mac = bridge.mac;
        link_find_addresses(bridge.index, &config.host_addresses);
    }
    return config;
}

GArray *park_nic_vlans(json_object *nic)
{
    GArray *vlans = g_array_new(false, false, sizeof(struct bridge_vlan_info));

    JSON_FOR_EACH (entry, nic, "vlans") {
        struct bridge_vlan_info vlan = { json_count(entry, "flags"), json_count(entry, "id") };

        g_array_append_val(vlans, vlan);
    }
    return vlans;
}
