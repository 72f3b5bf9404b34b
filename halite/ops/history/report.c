/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/history/report.h"

#include "halite/text/times.h"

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
    g_autofree char *created = format_utc_time(checkpoint->created_us);

    json_add_text(object, "name", checkpoint->name);
    json_add_text(object, "description", checkpoint->description);
    json_add_text(object, "created", created);
    json_add_text(object, "parent", parent ? parent->name : NULL);
    json_add_text(object, "state",
                  !checkpoint->memory       ? (checkpoint->was_running ? "disks" : "shut off")
                  : checkpoint->was_running ? "running"
                                            : "paused");
}
