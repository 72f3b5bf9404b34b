/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/park-policy.h"

#include <libvirt/virterror.h>

#include "halite/text/times.h"

static bool is_word(const char *text, const char *word)
{
    g_autofree char *stripped = g_strstrip(g_strdup(text));

    return g_ascii_strcasecmp(stripped, word) == 0;
}

static bool take_after(struct park_policy *policy, const char *text, struct halite_error *err)
{
    policy->after_s = 0;
    return is_word(text, "never") || (parse_duration(text, &policy->after_s) && policy->after_s) ||
           halite_fail(err, HALITE_INVALID,
                       "--after takes a time with its unit, such as 90s, 10m or "
                       "2h, or 'never', not '%s'",
                       text);
}

static bool take_ports(struct park_policy *policy, const char *text, struct halite_error *err)
{
    g_autoptr(GString) list = g_string_new(NULL);
    struct port_set set;

    if (!port_set_parse(text, &set)) {
        return halite_fail(err, HALITE_INVALID,
                           "--port takes up to %d numbers or ranges from 1 to 65535, such as "
                           "22,8000-8099, or 'any', not '%s'",
                           MAX_PORT_RANGES, text);
    }
    for (unsigned i = 0; i < set.count; i++) {
        g_string_append_printf(list, "%s%u", i ? "," : "", set.ranges[i].first);
        if (set.ranges[i].last != set.ranges[i].first) {
            g_string_append_printf(list, "-%u", set.ranges[i].last);
        }
    }
    g_strlcpy(policy->ports, list->str, sizeof(policy->ports));
    return true;
}

static bool take_addresses(struct park_policy *policy, const char *text, struct halite_error *err)
{
    g_auto(GStrv) words = g_strsplit(is_word(text, "auto") ? "" : text, ",", -1);

    policy->addresses.count = 0;
    for (unsigned i = 0; words[i]; i++) {
        struct ip_address address = ip_parse(g_strstrip(words[i]));

        if (!ip_is_unicast(address) || i == MAX_ADDRESSES / 2) {
            return halite_fail(err, HALITE_INVALID,
                               "--address takes up to %d IPv4 or IPv6 addresses of the guest, "
                               "without a prefix length, or 'auto', not '%s'",
                               MAX_ADDRESSES / 2, words[i]);
        }
        ip_set_add(&policy->addresses, address);
    }
    return true;
}

bool park_policy_apply(struct park_policy *policy, const struct park_settings *settings,
                       struct halite_error *err)
{
    return (!settings->after || take_after(policy, settings->after, err)) &&
           (!settings->ports || take_ports(policy, settings->ports, err)) &&
           (!settings->addresses || take_addresses(policy, settings->addresses, err));
}

bool park_policy_read(virDomain *domain, struct park_policy *policy, struct halite_error *err)
{
    g_autofree char *text = virDomainGetMetadata(domain, VIR_DOMAIN_METADATA_ELEMENT, XML_NS_PARK,
                                                 VIR_DOMAIN_AFFECT_CONFIG);

    *policy = (struct park_policy){ 0 };
    if (!text) {
        return virGetLastErrorCode() == VIR_ERR_NO_DOMAIN_METADATA ||
               virt_fail(err, "cannot read the domain's metadata");
    }
    g_autoptr(xmlDoc) doc = xml_parse(text, err);

    if (!doc) {
        return false;
    }
    g_autofree char *after = xml_text(doc, "/*/@after"), *ports = xml_text(doc, "/*/@ports");
    g_autofree char *addresses = xml_text(doc, "/*/@addresses");

    if (!park_policy_apply(policy, &(struct park_settings){ after, ports, addresses }, err)) {
        *policy = (struct park_policy){ 0 };
        return halite_fail_prefix(err, "the parking policy in the domain's metadata is wrong");
    }
    return true;
}

bool park_policy_write(virDomain *domain, const struct park_policy *policy,
                       struct halite_error *err)
{
    /* Nothing that a policy holds needs escaping. */
    g_autoptr(GString) attributes = g_string_new(NULL);

    if (policy->after_s) {
        g_autofree char *after = format_duration(policy->after_s);

        g_string_append_printf(attributes, " after='%s'", after);
    }
    if (*policy->ports) {
        g_string_append_printf(attributes, " ports='%s'", policy->ports);
    }
    for (unsigned i = 0; i < policy->addresses.count; i++) {
        g_string_append_printf(attributes, "%s%s%s", i ? "," : " addresses='",
                               ip_format(policy->addresses.addresses[i]).text,
                               i + 1 == policy->addresses.count ? "'" : "");
    }
    g_autofree char *text =
        attributes->len ? g_strdup_printf("<policy%s/>", attributes->str) : NULL;

    /* A checkpoint, and so a clone, gets what the running domain has. */
    unsigned live = virt_is_active(domain) ? VIR_DOMAIN_AFFECT_LIVE : 0;

    return virDomainSetMetadata(domain, VIR_DOMAIN_METADATA_ELEMENT, text, "park", XML_NS_PARK,
                                VIR_DOMAIN_AFFECT_CONFIG | live) == 0 ||
           virt_fail(err, "cannot change the domain's metadata");
}
