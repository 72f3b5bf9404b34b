/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/catalogue/rename.h"

#include "halite/ops/history/open.h"
#include "halite/ops/history/report.h"
#include "halite/ops/merge/deferred.h"

static const char *find_new_name(const struct rename_request *request, struct halite_error *err)
{
    const char *reference = request->checkpoint, *at = strrchr(reference, '@');

    if (strchr(reference, '/')) {
        return halite_fail_null(err, HALITE_INVALID,
                                "only a checkpoint in the catalogue can be renamed; rename it "
                                "there, push it again, and delete the old name from the remote");
    }
    if (!at) {
        return halite_fail_null(
            err, HALITE_INVALID,
            "name the checkpoint as %s@NAME; 'virsh domrename' renames a domain", reference);
    }
    size_t prefix_bytes = (size_t)(at - reference) + 1;

    return request->name + (strncmp(request->name, reference, prefix_bytes) ? 0 : prefix_bytes);
}

json_object *rename_checkpoint(const struct rename_request *request, struct halite_error *err)
{
    const char *name = find_new_name(request, err);
    AUTO(history) *h =
        name ? history_open(request->uri, request->checkpoint, HALITE_CHANGE, err) : NULL;

    if (!h) {
        return NULL;
    }
    g_autofree char *old_name = g_strdup(h->checkpoint->name);
    bool is_same = g_str_equal(name, old_name);
    bool replaces = !is_same && request->force && history_can_replace(h, name);

    if ((!is_same && !replaces && !history_check_name(h, name, "--force", err)) ||
        !deferred_replace(h, h->checkpoint, name, err)) {
        return NULL;
    }
    if (replaces) {
        deferred_collect(h);
    }
    json_object *report = report_start(h);

    report_checkpoint(report, h->catalogue, h->checkpoint);
    json_add_text(report, "old_name", old_name);
    json_add_flag(report, "replaced", replaces);
    return report;
}
