/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/convert/trace-merge.h"

#include "halite/base/glib.h"

struct entry {
    struct halite_touch touch; /* The first of its memory block. */
    size_t votes, last_trace;
};

static int by_votes(const void *left, const void *right)
{
    const struct entry *a = left, *b = right;

    return (a->votes < b->votes) - (a->votes > b->votes);
}

bool halite_trace_merge(struct halite_trace *merged, const struct halite_trace *traces,
                        size_t count, uint32_t memory_block_pages, struct halite_error *err)
{
    g_autoptr(GArray) entries = g_array_new(false, false, sizeof(struct entry));
    g_autoptr(GHashTable) places = g_hash_table_new(NULL, NULL); /* By memory block; from 1. */

    for (size_t i = 0; i < count; i++) {
        for (size_t j = 0; j < traces[i].count; j++) {
            struct entry fresh = { traces[i].touches[j], 1, i };
            void *block = GUINT_TO_POINTER(fresh.touch.page / memory_block_pages);
            guint place = GPOINTER_TO_UINT(g_hash_table_lookup(places, block));

            if (place) {
                struct entry *entry = &g_array_index(entries, struct entry, place - 1);

                entry->votes += entry->last_trace != i;
                entry->last_trace = i;
            } else {
                g_array_append_val(entries, fresh);
                g_hash_table_insert(places, block, GUINT_TO_POINTER(entries->len));
            }
        }
    }
    /* This sort is stable. */
    g_array_sort(entries, by_votes);
    for (guint i = 0; i < entries->len; i++) {
        if (!halite_trace_add(merged, g_array_index(entries, struct entry, i).touch, err)) {
            return false;
        }
    }
    return true;
}
