/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include <criterion/criterion.h>

#include "halite/catalogue/catalogue.h"
#include "halite/catalogue/overlays.h"
#include "halite/catalogue/record.h"
#include "halite/catalogue/retention.h"

static char *golden_text(void)
{
    char *text;

    cr_assert(g_file_get_contents(GOLDEN_DIR "/v1-catalogue.json", &text, NULL, NULL));
    return text;
}

static struct halite_catalogue *empty_catalogue(void)
{
    struct halite_catalogue *catalogue = g_new0(struct halite_catalogue, 1);

    catalogue->lock_fd = -1;
    halite_catalogue_reset(catalogue);
    return catalogue;
}

Test(catalogue, reads_the_golden_record_and_writes_it_again)
{
    AUTO(halite_catalogue) *catalogue = empty_catalogue();
    g_autofree char *text = golden_text();
    struct halite_error err;

    cr_assert(halite_catalogue_decode(catalogue, text, &err), "%s", err.message);
    const struct halite_checkpoint *first = halite_catalogue_named(catalogue, "before-upgrade");
    const struct halite_checkpoint *second = halite_catalogue_find(catalogue, catalogue->current);
    const struct halite_disk *disk = second->disks->pdata[0];
    g_autofree char *again = halite_catalogue_encode(catalogue);

    cr_assert_str_eq(second->parent, first->id);
    cr_assert_str_eq(second->ancestors->pdata[0], first->memory);
    cr_assert_eq(disk->capacity_bytes, 10 * GIB);
    cr_assert(
        halite_catalogue_claim_of(catalogue, "/var/lib/libvirt/images/db.qcow2")->is_original);
    cr_assert_str_eq(again, text);
}

Test(catalogue, reads_the_golden_overlay_whose_file_system_is_not_mounted)
{
    const char *root = GOLDEN_DIR "/v1-overlays", *path = "/mnt/halite-golden/web-1.qcow2";
    struct halite_error err;
    g_autoptr(GPtrArray) overlays = halite_overlays_list(root, &err);

    cr_assert(overlays && overlays->len == 1);
    const struct halite_overlay *overlay = overlays->pdata[0];

    cr_assert_str_eq(overlay->path, path);
    cr_assert_str_eq(overlay->backing, "/var/lib/libvirt/images/web.qcow2");
    cr_assert(halite_overlay_is_recorded(root, path));
}

Test(catalogue, keeps_the_golden_overlay_of_a_clone_on_another_host)
{
    struct halite_error err;
    g_autoptr(GPtrArray) overlays = halite_overlays_list(GOLDEN_DIR "/v1-overlays-template", &err);

    cr_assert(overlays && overlays->len == 1);
    const struct halite_overlay *overlay = overlays->pdata[0];

    cr_assert_str_eq(overlay->backing, "/var/lib/libvirt/images/web.qcow2");
    cr_assert_str_eq(overlay->template, "16ab4478-0816-4f7c-935f-f39f4279a368");
}

Test(catalogue, refuses_a_record_that_would_lead_to_other_files)
{
    static const char *const edits[][2] = {
        { "\"memory\":\"", "\"memory\":\"../" },
        { "\"id\":\"", "\"id\":\"/" },
        { "\"path\":\"/", "\"path\":\"" },
        { "\"layers\":", "\"others\":" },
        { "\"capacity_bytes\":", "\"capacity_bytes\":-" },
        { "\"is_original\":true", "\"is_original\":\"no\"" },
        { "\"version\":1", "\"version\":2" },
    };
    g_autofree char *text = golden_text();

    for (size_t i = 0; i < G_N_ELEMENTS(edits); i++) {
        AUTO(halite_catalogue) *catalogue = empty_catalogue();
        g_autoptr(GString) edited = g_string_new(text);
        struct halite_error err;

        cr_assert_eq(g_string_replace(edited, edits[i][0], edits[i][1], 1), 1);
        cr_assert_not(halite_catalogue_decode(catalogue, edited->str, &err), "%s", edits[i][1]);
    }
}

/* The places, from 0, of those of the times that the rules do not keep. */
static void assert_expired(const char *times, const char *zone_name,
                           const uint32_t counts[static HALITE_RETENTION_RULES], const char *wanted)
{
    AUTO(halite_catalogue) *catalogue = empty_catalogue();
    g_auto(GStrv) texts = g_strsplit(times, " ", -1);
    g_autoptr(GTimeZone) zone = g_time_zone_new_identifier(zone_name);
    g_autoptr(GString) found = g_string_new(NULL);

    for (int i = 0; texts[i]; i++) {
        g_autoptr(GDateTime) time = g_date_time_new_from_iso8601(texts[i], NULL);
        struct halite_checkpoint *checkpoint =
            halite_checkpoint_new((char[]){ (char)('0' + i), 0 });

        checkpoint->created_us = g_date_time_to_unix(time) * G_USEC_PER_SEC;
        halite_catalogue_add(catalogue, checkpoint);
    }
    g_autoptr(GPtrArray) expired = halite_retention_expired(catalogue->checkpoints, counts, zone);

    for (guint i = 0; i < expired->len; i++) {
        g_string_append(found, ((struct halite_checkpoint *)expired->pdata[i])->name);
    }
    cr_assert_str_eq(found->str, wanted);
}

#define RULES(...) ((uint32_t[HALITE_RETENTION_RULES]){ __VA_ARGS__ })

Test(retention, keeps_the_newest_of_each_period_that_has_one)
{
    /* The first two share an ISO week across the new year. The third is on a Sunday. */
    const char *times = "2025-12-31T12:00:00Z 2026-01-01T12:00:00Z 2026-03-01T23:30:00Z "
                        "2026-03-02T09:10:00Z 2026-03-02T09:50:00Z 2026-03-02T10:00:00Z";

    assert_expired(times, "UTC", RULES(2), "0123");
    assert_expired(times, "UTC", RULES(0, 3), "013");
    assert_expired(times, "UTC", RULES(0, 0, 3), "034");
    assert_expired(times, "+01:00", RULES(0, 0, 3), "234");
    assert_expired(times, "UTC", RULES(0, 0, 0, 9), "034");
    assert_expired(times, "UTC", RULES(0, 0, 0, 0, 2), "0234");
    assert_expired(times, "UTC", RULES(2, 0, 0, 0, 0, 2), "123");
}

Test(retention, keeps_both_hours_of_one_name_when_the_clocks_go_back)
{
    assert_expired("2026-10-24T23:30:00Z 2026-10-25T00:30:00Z 2026-10-25T01:30:00Z",
                   "CET-1CEST,M3.5.0,M10.5.0/3", RULES(0, 2), "0");
}
