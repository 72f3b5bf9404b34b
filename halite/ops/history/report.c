/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/report.h"

json_object *report_start(const struct history *h)
{
    json_object *object = json_object_new_object();

    json_add_text(object, "domain", h->catalogue->domain);
    json_add_text(object, "uuid", h->catalogue->uuid);
    return object;
}

void report_checkpoint(json_object *object, const struct halite_catalogue *catalogue,
                       const struct halite_checkpoint *checkpoint)
{
    const struct halite_checkpoint *parent = halite_catalogue_find(catalogue, checkpoint->parent);
    g_autoptr(GDateTime) time =
        g_date_time_new_from_unix_utc((gint64)(checkpoint->created_us / G_USEC_PER_SEC));
    g_autofree char *created = time ? g_date_time_format_iso8601(time) : NULL;

    json_add_text(object, "name", checkpoint->name);
    json_add_text(object, "description", checkpoint->description);
    json_add_text(object, "created", created);
    json_add_text(object, "parent", parent ? parent->name : NULL);
    json_add_text(object, "state",
                  !checkpoint->memory       ? "shut off"
                  : checkpoint->was_running ? "running"
                                            : "paused");
}
