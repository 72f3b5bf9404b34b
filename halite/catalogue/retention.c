/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/catalogue/retention.h"

const char *const halite_retention_names[] = {
    "last", "hourly", "daily", "weekly", "monthly", "yearly",
};

/* The offset tells apart the two hours of one name when the clocks go back. */
static const char *const period_formats[HALITE_RETENTION_RULES] = {
    NULL, "%F %H %z", "%F", "%G %V", "%Y %m", "%Y",
};

/* A checkpoint that was renamed may be on a remote under both names. */
static char *period_of(const struct halite_checkpoint *checkpoint, const char *format,
                       GTimeZone *zone)
{
    g_autoptr(GDateTime) utc =
        g_date_time_new_from_unix_utc((gint64)(checkpoint->created_us / G_USEC_PER_SEC));
    g_autoptr(GDateTime) local = utc ? g_date_time_to_timezone(utc, zone) : NULL;

    return format && local ? g_date_time_format(local, format)
                           : g_strconcat(checkpoint->id, checkpoint->name, NULL);
}

static void keep_by_rule(const GPtrArray *checkpoints, const char *format, uint32_t count,
                         GTimeZone *zone, bool *is_kept)
{
    g_autoptr(GHashTable) seen = string_set_new();

    for (guint i = checkpoints->len; i > 0 && g_hash_table_size(seen) < count; i--) {
        if (g_hash_table_add(seen, period_of(checkpoints->pdata[i - 1], format, zone))) {
            is_kept[i - 1] = true;
        }
    }
}

bool halite_retention_has_rule(const uint32_t counts[static HALITE_RETENTION_RULES])
{
    static const uint32_t none[HALITE_RETENTION_RULES];

    return memcmp(counts, none, sizeof(none)) != 0;
}

GPtrArray *halite_retention_expired(const GPtrArray *checkpoints,
                                    const uint32_t counts[static HALITE_RETENTION_RULES],
                                    GTimeZone *zone)
{
    g_autofree bool *is_kept = g_new0(bool, checkpoints->len + 1);
    GPtrArray *expired = g_ptr_array_new();

    for (size_t rule = 0; rule < HALITE_RETENTION_RULES; rule++) {
        keep_by_rule(checkpoints, period_formats[rule], counts[rule], zone, is_kept);
    }
    for (guint i = 0; i < checkpoints->len; i++) {
        if (!is_kept[i]) {
            g_ptr_array_add(expired, checkpoints->pdata[i]);
        }
    }
    return expired;
}
