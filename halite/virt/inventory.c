/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/inventory.h"
#include <libvirt/virterror.h>

struct walk {
    const char *skipped;
    virt_xml_fn *visit;
    void *opaque;
};

/* Takes over one of libvirt's lists of handles. */
static GPtrArray *take_list(void *list, int count, GDestroyNotify release)
{
    g_autofree void **handles = list;
    GPtrArray *array = g_ptr_array_new_with_free_func(release);

    for (int i = 0; i < count; i++) {
        g_ptr_array_add(array, handles[i]);
    }
    return array;
}

GPtrArray *virt_list_domains(virConnect *connection, struct halite_error *err)
{
    virDomain **domains = NULL;
    int count = virConnectListAllDomains(connection, &domains, 0);

    if (count < 0) {
        return virt_fail_null(err, "cannot list the domains");
    }
    return take_list(domains, count, (void *)virDomainFree);
}

static GPtrArray *list_snapshots(virDomain *domain, unsigned flags)
{
    virDomainSnapshot **snapshots = NULL;
    int count = virDomainListAllSnapshots(domain, &snapshots, flags);

    return count < 0 ? NULL : take_list(snapshots, count, (void *)virDomainSnapshotFree);
}

static bool has_vanished(void)
{
    return virGetLastErrorCode() == VIR_ERR_NO_DOMAIN ||
           virGetLastErrorCode() == VIR_ERR_NO_DOMAIN_SNAPSHOT;
}

/* Consumes `text`, which libvirt has just returned. */
static bool visit_text(const struct walk *w, char *text, const char *reason,
                       struct halite_error *err)
{
    g_autofree char *owned = text;

    return owned ? w->visit(w->opaque, owned, reason, err)
                 : has_vanished() || virt_fail(err, "cannot tell whether %s", reason);
}

static bool visit_domain(const struct walk *w, virDomain *domain, struct halite_error *err)
{
    const char *name = virDomainGetName(domain);
    g_autofree char *reason = g_strdup_printf("the domain '%s' uses it", name);
    g_autoptr(GPtrArray) snapshots = list_snapshots(domain, 0);

    if (!snapshots && !has_vanished()) {
        return virt_fail(err, "cannot list the snapshots of '%s'", name);
    }
    FOR_EACH (virDomainSnapshot, snapshot, snapshots) {
        g_autofree char *need = g_strdup_printf("the snapshot '%s' of '%s' needs it",
                                                virDomainSnapshotGetName(snapshot), name);

        if (!visit_text(w, virDomainSnapshotGetXMLDesc(snapshot, 0), need, err)) {
            return false;
        }
    }
    if (g_strcmp0(virt_uuid(domain).text, w->skipped) == 0) {
        return true;
    }
    return visit_text(w, virDomainGetXMLDesc(domain, 0), reason, err) &&
           visit_text(w, virDomainGetXMLDesc(domain, VIR_DOMAIN_XML_INACTIVE), reason, err) &&
           (virt_has_managed_save(domain) == 0 ||
            visit_text(w, virDomainManagedSaveGetXMLDesc(domain, 0), reason, err));
}

bool virt_for_each_xml(virConnect *connection, const char *skipped, virt_xml_fn *visit,
                       void *opaque, struct halite_error *err)
{
    g_autoptr(GPtrArray) domains = virt_list_domains(connection, err);

    FOR_EACH (virDomain, domain, domains) {
        if (!visit_domain(&(struct walk){ skipped, visit, opaque }, domain, err)) {
            return false;
        }
    }
    return domains;
}

GPtrArray *virt_list_pools(virConnect *connection, struct halite_error *err)
{
    g_autofree virStoragePool **pools = NULL;
    int count = virConnectListAllStoragePools(connection, &pools, 0);

    /* libvirt's storage driver is optional, as a module or as a daemon. */
    if (count < 0 && virGetLastErrorCode() != VIR_ERR_NO_SUPPORT &&
        virGetLastErrorCode() != VIR_ERR_SYSTEM_ERROR) {
        return virt_fail_null(err, "cannot list the storage pools");
    }
    GPtrArray *docs = g_ptr_array_new_with_free_func((GDestroyNotify)xmlFreeDoc);

    for (int i = 0; i < count; i++) {
        g_autofree char *text = virStoragePoolGetXMLDesc(pools[i], 0);
        struct halite_error ignored; /* It has just been undefined. */
        xmlDoc *doc = text ? xml_parse(text, &ignored) : NULL;

        if (doc) {
            g_ptr_array_add(docs, doc);
        }
        virStoragePoolFree(pools[i]);
    }
    return docs;
}

bool check_no_internal_snapshot(virDomain *domain, struct halite_error *err)
{
    g_autoptr(GPtrArray) snapshots = list_snapshots(domain, VIR_DOMAIN_SNAPSHOT_LIST_INTERNAL);

    return !snapshots || !snapshots->len ||
           halite_fail(err, HALITE_INVALID,
                       "'%s' has the internal snapshot '%s', which cannot be reached once the "
                       "domain is on a new overlay, and a revert to which would write to a "
                       "frozen disk; use 'virsh snapshot-delete' first",
                       virDomainGetName(domain), virDomainSnapshotGetName(snapshots->pdata[0]));
}
